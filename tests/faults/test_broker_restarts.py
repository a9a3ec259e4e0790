"""A private RabbitMQ that really stops. Each start takes seconds, so there are few."""

import asyncio
import shutil

import aio_pika
import pytest

import durabbit
from scripts.servers import RabbitMQ
from tests.faults.shop import Shop, logs, warnings
from tests.support import servers
from tests.support.waiting import reaches

pytestmark = [pytest.mark.xdist_group("private broker"), pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with RabbitMQ(tmp_path_factory.mktemp("rabbitmq")) as broker:
        yield broker
        broker.kill()


@pytest.fixture
def shop(broker, store_url):
    broker.start()
    return Shop(servers.unique("shop"), store_url, broker.url)


async def test_a_cancel_with_no_worker_outlives_a_restart_of_the_broker(shop, broker):
    async with shop.worker(queues=["default"]) as client:
        await reaches(await shop.order(client, "a"), "activity_scheduled")
    async with shop.app.connect() as client:
        await client.get("a").cancel()
    await asyncio.to_thread(broker.stop)
    await asyncio.to_thread(broker.start)
    async with shop.worker() as client:
        with pytest.raises(durabbit.WorkflowCancelled):
            await client.get("a").result()
    assert shop.calls == {("refund", "a"): 1}


async def test_a_broker_replaced_by_an_empty_one_loses_no_run(shop, broker, caplog):
    async with shop.worker(queues=["default"]) as client:
        await reaches(queued := await shop.order(client, "queued"), "activity_scheduled")
        await asyncio.to_thread(broker.kill)
        await logs(caplog, "waiting for the broker")
        meanwhile = await shop.order(client, "meanwhile")
        shutil.rmtree(broker.directory / "data")
        await asyncio.to_thread(broker.start)
        await logs(caplog, "the broker is back")
        async with shop.worker(queues=["payments"]), await aio_pika.connect(broker.url) as connection:
            await shop.ships_once(queued)
            await shop.ships_once(meanwhile)
            channel = await connection.channel()
            for key in ("default.runs", "default.activities", "payments.activities"):
                queue = await channel.get_queue(f"durabbit.{shop.app.name}/{key}")
                assert queue.declaration_result.consumer_count == 1
    assert set(warnings(caplog)) == {"waiting for the broker", "the broker is back"}
    assert len(caplog.messages) <= 6
