import asyncio
import json
import os
import signal
import sys

import aio_pika
import pytest
from durabbit_adapters.amqp.topology import Topology

from scripts.processes import ServerProcess
from scripts.redis import Redis
from tests.engine import harness
from tests.support import servers
from tests.support.stacks import ROOT
from tests.support.waiting import eventually
from tests.telemetry.conftest import measured, tracing  # noqa: F401


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


class Team:
    """The other programs' side of RabbitMQ, with a queue of their own that has arguments of its own."""

    def __init__(self, channel, app):
        self.channel, self.queue, self._topology = channel, servers.unique("team"), Topology(app)
        self.replies, self.parked = self._topology.queue("replies"), self._topology.queue("parked")

    async def declare(self, name=None):
        return await self.channel.declare_queue(
            name or self.queue, durable=True, arguments={"x-expires": 600_000}
        )

    async def publish(self, body, queue=None, **properties):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        await self.channel.default_exchange.publish(aio_pika.Message(body, **properties), queue or self.queue)

    async def reply(self, request, body, **properties):
        await self.publish(body, request.reply_to, correlation_id=request.correlation_id, **properties)

    async def take(self, name=None):
        queue = await self.channel.get_queue(name or self.queue)
        return await eventually(lambda: queue.get(no_ack=True, fail=False))

    async def depth(self, name=None):
        return (await self.channel.get_queue(name or self.queue)).declaration_result.message_count

    async def cancellations(self):
        """A list that gets each cancellation for the queue's requests."""
        seen = []

        async def keep(message):
            seen.append((message.correlation_id, json.loads(message.body)["reason"]))

        queue = await self.channel.declare_queue(exclusive=True)
        await queue.bind(
            await self.channel.declare_exchange(f"{self.queue}.cancel", "fanout", auto_delete=True)
        )
        await queue.consume(keep, no_ack=True)
        return seen


@pytest.fixture(scope="session")
def gateway_queues(shared_names):
    async def delete():
        async with harness.channel() as channel:
            for key in ("replies", "parked"):
                await channel.queue_delete(Topology(shared_names[0]).queue(key))

    yield
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(delete())


@pytest.fixture
async def team(rabbitmq, gateway_queues):
    async with harness.channel() as channel:
        await (team := Team(channel, rabbitmq.name)).declare()
        yield team
        await channel.queue_delete(team.queue)


class CeleryWorker:
    """`celery worker`, with its prefork pool, on the guide's tasks and those of the tests."""

    def __init__(self, directory):
        self.queue, self._log = servers.unique("celery"), directory / "celery.log"
        self.environment = {"CELERY_BROKER_URL": servers.broker_url(), "SHOP_QUEUE": self.queue}
        command = [sys.executable, "-m", "celery", "-A", "examples.from_celery.tasks", "worker", "-l", "INFO"]
        command += [
            "-I",
            "tests.stacks.celery_tasks",
            "-P",
            "prefork",
            "-c",
            "2",
            "-n",
            f"{self.queue}@localhost",
        ]
        self.process = ServerProcess(
            [*command, "--without-mingle", "--without-gossip"],
            log=self._log,
            stop_signal=signal.SIGQUIT,
            cwd=ROOT,
            env=os.environ | self.environment,
        )
        self.process.wait_until(lambda: " ready." in self.log())

    def log(self):
        return self._log.read_text()


@pytest.fixture(scope="session")
def celery_worker(tmp_path_factory, gateway_queues):
    async def delete():
        async with harness.channel() as channel:
            await channel.queue_delete(worker.queue)

    yield (worker := CeleryWorker(tmp_path_factory.mktemp("celery")))
    worker.process.kill()
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(delete())
