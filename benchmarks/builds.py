"""What builds cost: one, two, and the judging of sleeping runs. It runs on AMQP_URL and PG_URL."""

import argparse
import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import uvloop

import durabbit
from benchmarks import scale, workloads
from benchmarks.database import scratch_database, unique_name
from benchmarks.durabbit_app import add_three, app
from benchmarks.released import BURSTS, subject
from benchmarks.verdicts import Row, at_least, at_most, conclude, timed
from benchmarks.worker_processes import worker
from scripts import released

WITHOUT_BUILDS = "a71737b"
"""The last commit whose workers knew nothing of each other's builds."""
ROUNDS = 3
STEPS = 100


async def per_second(client: durabbit.Client, count: int) -> float:
    work = workloads.drive(lambda x: client.run(add_three, x, False), count, workloads.IN_FLIGHT)
    return count / await timed(work)


def one_build(count: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        names = {"BENCH_APP_NAME": unique_name()}, {"BENCH_APP_NAME": unique_name()}
        before = names[0] | {"PYTHONPATH": released.export(Path(folder), WITHOUT_BUILDS)}
        with subject("queue", count, names[1]) as new, subject("queue", count, before) as old:
            news, olds = zip(*[(new(), old()) for _ in range(ROUNDS * BURSTS)], strict=True)
    title = f"CPU time of W1 with one build, against {WITHOUT_BUILDS}"
    return at_most(title, statistics.median(news), statistics.median(olds), 1.02, "µs")


async def on_fleet(builds: list[str], count: int) -> float:
    async with scratch_database() as store, contextlib.AsyncExitStack() as stack:
        for build in builds:
            await stack.enter_async_context(worker(store, build=build))
        client = await stack.enter_async_context(app.connect(store=store, broker=os.environ["AMQP_URL"]))
        await per_second(client, min(count, 500))
        return await per_second(client, 3 * count)


async def two_builds(count: int) -> Row:
    rounds = [(await on_fleet(["a", "b"], count), await on_fleet(["a", "a"], count)) for _ in range(ROUNDS)]
    two, one = map(statistics.median, zip(*rounds, strict=True))
    return at_least("W1 on two workers of two builds, against one build", two, one, 0.85, "a second")


async def tries_of_a_run_that_stays() -> Row:
    name, tries = unique_name(), []
    old, new = durabbit.App(name), durabbit.App(name)
    go = durabbit.Signal("go")

    @old.workflow(name="stays")
    async def before() -> None:
        await go.receive()
        for _ in range(STEPS):
            await asyncio.sleep(0.001)

    @new.workflow(name="stays")
    async def after() -> None:
        tries.append(None)
        await asyncio.sleep(1)

    async with scratch_database() as store:
        servers = {"store": store, "broker": os.environ["AMQP_URL"]}
        async with old.worker(build="old", **servers) as client:
            run = await client.start(before)
            while not (await run.describe()).build:
                await asyncio.sleep(0.01)
            async with new.worker(build="new", **servers):
                await run.signal(go)
                await run.result()
    return Row(
        f"tries on the new build of a run that stays for {STEPS} steps", "1", str(len(tries)), len(tries) == 1
    )


class Judged(NamedTuple):
    microseconds: float
    """For each run."""
    megabytes: float


@contextlib.asynccontextmanager
async def judging(store: str) -> AsyncIterator[tuple[durabbit.Client, Callable[[], Awaitable[bool]]]]:
    """A worker of a new build, and a function that says whether it has runs left to judge."""
    async with app.worker(store=store, broker=os.environ["AMQP_URL"], build="new") as client:

        async def is_judging() -> bool:
            return any(each.needed_by for each in await client.builds() if each.name != "new")

        yield client, is_judging


async def judge_alone(store: str, count: int) -> Judged:
    async with judging(store) as (_, is_judging):
        began = time.monotonic()
        while await is_judging():
            await asyncio.sleep(count / 100_000)
        return Judged(1e6 * (time.monotonic() - began) / count, scale.peak_megabytes())


async def judge_beside_w1(store: str, count: int) -> Row:
    async with judging(store) as (client, is_judging):
        await per_second(client, min(count, 500))
        during = statistics.median([await per_second(client, count) for _ in range(BURSTS)])
        outlasted = await is_judging()
        while await is_judging():
            await asyncio.sleep(1)
        after = statistics.median([await per_second(client, count) for _ in range(BURSTS)])
    row = at_least("W1 while sleeping runs are judged, against afterwards", during, after, 0.8, "a second")
    return row if outlasted else row._replace(measured="the judging ended too soon", met=False)


async def judge(count: int) -> list[Row]:
    figures = []
    for runs in (count // 10, count):
        async with scale.sleeping_runs(runs) as store:
            figures.append(await scale.in_new_process(judge_alone, store, runs))
    few, many = figures
    against = f"{count:,} sleeping runs, against {count // 10:,}"
    async with scale.sleeping_runs(count) as store:
        beside = await scale.in_new_process(judge_beside_w1, store, count // 100)
    return [
        at_most(f"judging one of {against}", many.microseconds, few.microseconds, 1.5, "µs"),
        at_most(f"peak memory in judging {against}", many.megabytes, few.megabytes, 1.25, "MiB"),
        beside,
    ]


async def main(count: int) -> int:
    rows = [await asyncio.to_thread(one_build, count // 100), await two_builds(count // 100)]
    return conclude([*rows, await tries_of_a_run_that_stays(), *await judge(count)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--count", type=workloads.positive, default=100_000, help="sleeping runs")
    sys.exit(uvloop.run(main(max(parser.parse_args().count, 100))))
