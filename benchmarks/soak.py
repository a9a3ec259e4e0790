"""One worker under a steady, mixed load, on AMQP_URL and PG_URL. Nothing that it holds may keep growing."""

import argparse
import asyncio
import contextlib
import logging
import os
import statistics
import subprocess
import sys
import threading
import time
from typing import Any

import asyncpg
import tenacity
import uvloop

import durabbit
from benchmarks import verdicts
from benchmarks.database import scratch_database, unique_name
from benchmarks.workloads import positive

SECONDS = 30 * 60
RETENTIONS = 30
"""How many times the retention fits into the soak."""
EACH_A_SECOND = 10
PATIENCE = 60
BOUNDS = {
    "MiB of memory": 1.1,
    "blocks that Python has allocated": 1.1,
    "asyncio tasks": 1.2,
    "threads": 1.2,
    "open files and sockets": 1.2,
    "connections to PostgreSQL": 1.2,
    "rows": 1.2,
    "MiB of tables and indexes": 1.5,
}

flows = durabbit.App("flows")
number = durabbit.Signal("number", int)
latest = durabbit.Query("latest", int)
ask = durabbit.Update("ask", int, int)


@flows.activity
async def add_one(x: int) -> int:
    return x + 1


@flows.activity(retry=tenacity.Retrying(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_fixed(0.01)))
async def add_one_at_second_try(x: int) -> int:
    if durabbit.activity_info().attempt == 1:
        raise ConnectionError
    return x + 1


@flows.activity
async def block() -> None:
    await durabbit.activity_info().client.get(durabbit.activity_info().id).cancel()
    await asyncio.Future()


@flows.workflow
async def child(x: int) -> int:
    await asyncio.sleep(0.01)
    return await add_one_at_second_try(x)


@flows.workflow
async def parent(x: int) -> int:
    return await child(sum(await durabbit.batch(add_one, [x, 0, 0], chunk=2)))


@flows.workflow
async def cancelled(x: int) -> int:
    with contextlib.suppress(asyncio.CancelledError):
        await block()
    return await durabbit.detached(add_one(x))


@flows.workflow
async def endless(last: int = 0) -> None:
    latest.handle(lambda: last)
    ask.handle(lambda x: x + last)
    endless.continue_as_new(await number.receive())


async def one_round(client: durabbit.Client, x: int) -> None:
    calls = [client.run(flow, x) for flow in (parent, cancelled) for _ in range(EACH_A_SECOND)]
    entity = client.get("endless")
    await entity.signal(number, x, key=str(x))
    results = [*await asyncio.gather(*calls), await entity.query(latest), await entity.update(ask, 1)]
    if results != [x + 4] * EACH_A_SECOND + [x + 1] * EACH_A_SECOND + [x, x + 1]:
        raise AssertionError(f"round {x} gave {results}")


async def sample(connection: Any) -> list[float]:
    """In the order of BOUNDS."""
    tables = [
        row[0] for row in await connection.fetch("SELECT relid::regclass::text FROM pg_stat_user_tables")
    ]
    return [
        int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 2**10,
        sys.getallocatedblocks(),
        len(asyncio.all_tasks()),
        threading.active_count(),
        len(os.listdir("/dev/fd")),
        await connection.fetchval("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"),
        sum([await connection.fetchval(f"SELECT count(*) FROM {table}") for table in tables]),
        await connection.fetchval("SELECT sum(pg_total_relation_size(relid))::int8 FROM pg_stat_user_tables")
        / 2**20,
    ]


async def soak(store: str, seconds: int) -> list[list[float]]:
    """A round begins each second, and a sample is taken when it has ended."""
    app, samples = durabbit.App(unique_name(), retention=seconds / RETENTIONS), []
    app.include(flows)
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(app.worker(store=store, broker=os.environ["AMQP_URL"]))
        connection = await asyncpg.connect(store)
        stack.push_async_callback(connection.close)
        await client.start(endless.options(id="endless"))
        await client.schedule("ticking", child.bind(0), every=1)
        for second in range(1, seconds + 1):
            began = time.monotonic()  # A late round is not made up for, which would raise the load.
            await asyncio.wait_for(one_round(client, second), PATIENCE)
            samples.append(await sample(connection))
            await asyncio.sleep(began + 1 - time.monotonic())
    return samples


async def main(seconds: int) -> int:
    logging.getLogger("durabbit").setLevel(logging.ERROR)  # The retries are meant.
    async with scratch_database() as store:
        samples = await soak(store, seconds)
    quarter = seconds // 4
    early, late = (
        map(statistics.median, zip(*part, strict=True))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    return verdicts.conclude(
        [
            verdicts.at_most(f"{what}: last quarter, against second", figure, baseline, bound, "")
            for (what, bound), figure, baseline in zip(BOUNDS.items(), late, early, strict=True)
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--count", type=positive, default=SECONDS, help="seconds, at least 4")
    sys.exit(uvloop.run(main(max(parser.parse_args().count, 4))))
