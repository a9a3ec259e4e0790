"""The limit of the design: its I/O and nothing else, on stock aio-pika and asyncpg, in one process.

Every step is committed under an expected sequence number, published with a confirm to a quorum queue,
claimed with a lease, and acknowledged. There is no replay, retry, sweeper, lease renewal or tracing.
A cancellation is one commit and then one message to the worker's own queue.

packed: whatever is ready shares one statement and one message.
local: the worker claims an activity in the commit that schedules it, so no task crosses the broker.
"""

import argparse
import asyncio
import os
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine

import aio_pika
import asyncpg
import uvloop
from aio_pika.abc import AbstractIncomingMessage
from msgspec.json import decode, encode

from benchmarks import workloads
from benchmarks.database import scratch_database, unique_name
from benchmarks.probe import Probe

SCHEMA = """
CREATE TABLE runs (id text PRIMARY KEY, seq int, status text, at timestamptz DEFAULT now());
CREATE INDEX ON runs (at);
CREATE TABLE events (run text, seq int, body bytea, PRIMARY KEY (run, seq));
CREATE TABLE tasks (run text, seq int, body bytea, fence int, due timestamptz, PRIMARY KEY (run, seq));
CREATE INDEX ON tasks (due);
"""
APPEND = """
WITH step AS (
    SELECT * FROM unnest($1::text[], $2::int[], $3::bytea[], $4::bool[]) AS s(run, seq, body, last)),
moved AS (
    INSERT INTO runs (id, seq, status) SELECT run, seq, CASE WHEN last THEN 'done' ELSE 'running' END
    FROM step
    ON CONFLICT (id) DO UPDATE SET seq = excluded.seq, status = excluded.status
    WHERE runs.seq = excluded.seq - 1 RETURNING id),
won AS (SELECT step.* FROM step JOIN moved ON id = run),
logged AS (INSERT INTO events SELECT run, 2 * seq + half, body FROM won, generate_series(0, 1) half),
ended AS (DELETE FROM tasks USING won WHERE tasks.run = won.run AND tasks.seq = won.seq - 1),
owed AS (INSERT INTO tasks SELECT run, seq, body, 0, now() + interval '30 s' FROM won WHERE NOT last)
SELECT count(*) FROM won
"""
CLAIM = """
UPDATE tasks SET fence = fence + 1, due = now() + interval '30 s'
FROM unnest($1::text[], $2::int[]) AS c(run, seq) WHERE tasks.run = c.run AND tasks.seq = c.seq AND fence = 0
RETURNING tasks.run, tasks.seq, body
"""
PLANNER = {"enable_seqscan": "off", "plan_cache_mode": "force_generic_plan"}
LAST_STEP = 4  # step 0 starts the workflow, and 1 to 3 are its activities


class Batcher:
    """Hands `flush` everything that was submitted while the last flush ran."""

    def __init__(self, flush: Callable[[list], Awaitable[None]]) -> None:
        self._flush = flush
        self._items: list = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: object) -> None:
        self._items.append(item)
        self._task = self._task or asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        while self._items:
            items, self._items = self._items, []
            await self._flush(items)
        self._task = None


class Limit:
    """Client and worker in one. A step is (run id, sequence number, value)."""

    def __init__(self, *, local: bool) -> None:
        self._local = local
        self._appends, self._claims = Batcher(self._append), Batcher(self._claim)
        self._results: dict[str, asyncio.Future[int]] = {}
        self._blocked: dict[str, asyncio.Task[None]] = {}
        self._background: set[asyncio.Task[object]] = set()
        self._probe = Probe()

    async def open(self, store: str, broker: str) -> None:
        self._writer = await asyncpg.connect(store, server_settings=PLANNER)
        self._claimer = await asyncpg.connect(store, server_settings=PLANNER)
        await self._writer.execute(SCHEMA)
        self._outbound, self._inbound = await aio_pika.connect(broker), await aio_pika.connect(broker)
        self._exchange = (await self._outbound.channel()).default_exchange
        channel = await self._inbound.channel()
        await channel.set_qos(200)
        quorum = {"x-queue-type": "quorum"}
        self._tasks = await channel.declare_queue(unique_name(), durable=True, arguments=quorum)
        self._replies = await channel.declare_queue(exclusive=True)
        self._cancels = await channel.declare_queue(exclusive=True)
        self._consumer = await self._tasks.consume(self._on_task)
        await self._replies.consume(self._on_reply, no_ack=True)
        await self._cancels.consume(self._on_cancel, no_ack=True)

    async def close(self) -> None:
        await asyncio.gather(*self._background)
        await self._tasks.cancel(self._consumer)
        await self._tasks.delete(if_unused=False, if_empty=False)
        for connection in (self._outbound, self._inbound, self._writer, self._claimer):
            await connection.close()

    async def run_once(self, value: int) -> int:
        run = uuid.uuid4().hex
        self._results[run] = result = asyncio.get_running_loop().create_future()
        self._appends.submit((run, 1 if self._local else 0, value))
        return await result

    async def cancel_once(self) -> float:
        self._probe.arm()
        run = uuid.uuid4().hex
        self._blocked[run] = asyncio.create_task(self._probe.block())

        async def cancel() -> None:
            await self._writer.execute("INSERT INTO events VALUES ($1, 0, 'cancel')", run)
            await self._exchange.publish(aio_pika.Message(run.encode()), self._cancels.name)

        return await self._probe.time(cancel)

    async def _append(self, steps: list[tuple[str, int, int]]) -> None:
        runs, seqs, values = zip(*steps, strict=True)
        bodies = [encode({"value": value, "at": time.time(), "pad": "x" * 120}) for value in values]
        won = await self._writer.fetchval(APPEND, runs, seqs, bodies, [seq == LAST_STEP for seq in seqs])
        assert won == len(steps)
        if self._local:
            for run, seq, value in steps:
                if seq == LAST_STEP:
                    self._results.pop(run).set_result(value)
                else:
                    self._spawn(self._work(run, seq, value))
        else:
            self._publish(self._tasks.name, [(run, seq) for run, seq, _ in steps if seq < LAST_STEP])
            self._publish(self._replies.name, [(run, value) for run, seq, value in steps if seq == LAST_STEP])

    async def _claim(self, messages: list[AbstractIncomingMessage]) -> None:
        wanted = [task for message in messages for task in decode(message.body)]
        for run, seq, body in await self._claimer.fetch(CLAIM, *zip(*wanted, strict=True)):
            self._spawn(self._work(run, seq, decode(body)["value"]))
        await messages[-1].ack(multiple=True)

    async def _work(self, run: str, seq: int, value: int) -> None:
        self._appends.submit((run, seq + 1, value + 1 if seq else value))

    async def _on_task(self, message: AbstractIncomingMessage) -> None:
        self._claims.submit(message)

    async def _on_reply(self, message: AbstractIncomingMessage) -> None:
        for run, value in decode(message.body):
            self._results.pop(run).set_result(value)

    async def _on_cancel(self, message: AbstractIncomingMessage) -> None:
        self._blocked.pop(message.body.decode()).cancel()

    def _publish(self, queue: str, items: list[tuple[str, int]]) -> None:
        if items:
            self._spawn(self._exchange.publish(aio_pika.Message(encode(items), delivery_mode=2), queue))

    def _spawn(self, work: Coroutine[object, object, object]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


async def main(arguments: argparse.Namespace) -> None:
    async with scratch_database() as store:
        limit = Limit(local=arguments.mode == "local")
        await limit.open(store, os.environ["AMQP_URL"])
        try:
            await workloads.measure(arguments, limit.run_once, limit.cancel_once)
        finally:
            await limit.close()


if __name__ == "__main__":
    uvloop.run(main(workloads.parse_arguments(__doc__, ["packed", "local"], w1=5000)))
