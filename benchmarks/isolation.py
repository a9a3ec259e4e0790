"""A small run beside bad neighbours, and activities in processes, on AMQP_URL and PG_URL."""

import argparse
import asyncio
import contextlib
import os
import re
import statistics
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import asyncpg
import uvloop

import durabbit
from benchmarks import isolation_app as flows
from benchmarks.daemon import worker_daemon
from benchmarks.database import scratch_database
from benchmarks.delay import delayed
from benchmarks.isolation_app import app
from benchmarks.probe import Probe
from benchmarks.verdicts import Row, at_most, conclude, fresh_worker, timed
from benchmarks.workloads import positive

TARGET = f"{flows.__name__}:app"
ROUND_TRIP = 0.02
MEGABYTES = 10
_PAUSE = 0.1


class Bench:
    """A client, and a connection of its own to the store."""

    def __init__(self, store: str, client: durabbit.Client, database: asyncpg.Connection) -> None:
        self.store, self.client, self.database = store, client, database
        self.idle = 0.0

    async def time_idle(self) -> None:
        self.idle = statistics.median([await timed(self.client.run(flows.three_steps)) for _ in range(9)])

    async def beside(self, title: str, neighbour: Awaitable[object]) -> Row:
        """Run one small run after another for as long as the neighbour lasts, and judge the slowest."""
        lasting, seconds = asyncio.ensure_future(neighbour), []
        while not lasting.done():
            seconds.append(await timed(self.client.run(flows.three_steps)))
            await asyncio.sleep(_PAUSE)
        await lasting
        bound = 3 * self.idle + 1
        measured = (
            f"{max(seconds):.3g} s, the slowest of {len(seconds)} "
            f"(median {statistics.median(seconds):.3g}, idle {self.idle:.3g})"
        )
        return Row(f"three steps beside {title}", f"at most {bound:.3g} s", measured, max(seconds) <= bound)

    async def until_none(self, rows: str) -> None:
        while await self.database.fetchval(f"SELECT EXISTS (SELECT FROM durabbit.{rows})"):
            await asyncio.sleep(2 * _PAUSE)


@contextlib.asynccontextmanager
async def new_bench() -> AsyncIterator[Bench]:
    async with scratch_database() as store, app.connect(store=store, broker=os.environ["AMQP_URL"]) as client:
        database = await asyncpg.connect(store)
        try:
            yield Bench(store, client, database)
        finally:
            await database.close()


async def in_waves(count: int, call: Callable[[], Awaitable[durabbit.Run]]) -> list[durabbit.Run]:
    runs = []
    while len(runs) < count:
        runs += await asyncio.gather(*(call() for _ in range(min(500, count - len(runs)))))
    return runs


async def backlog(count: int) -> Row:
    async with new_bench() as bench, worker_daemon(TARGET, bench.store):
        await bench.time_idle()

        async def start_and_stay() -> None:
            await in_waves(count, lambda: bench.client.start(flows.bulk))
            await asyncio.sleep(count / 1000)

        return await bench.beside(f"a backlog of {count:,} on another queue", start_and_stay())


async def locked(count: int) -> Row:
    async with new_bench() as bench, worker_daemon(TARGET, bench.store):
        await bench.time_idle()
        runs = await in_waves(count, lambda: bench.client.start(flows.ticking))

        async def lock_and_stay() -> None:
            async with bench.database.transaction():
                for run in runs:
                    await bench.client.within(bench.database).signal(run.id, flows.poke)
                await asyncio.sleep(count / 20)
            await asyncio.gather(*(run.result() for run in runs))

        return await bench.beside(f"{count} locked runs", lock_and_stay())


async def children(count: int) -> list[Row]:
    async with new_bench() as bench, delayed(bench.store, ROUND_TRIP) as far, worker_daemon(TARGET, far):
        await bench.time_idle()
        run = await bench.client.start(flows.parent, count)

        async def started() -> None:
            await bench.until_none("runs WHERE workflow = 'parent' AND seq = 1")
            await bench.until_none("tasks")

        async def cancel() -> None:
            await run.cancel()
            await bench.until_none("runs WHERE status = 'running' AND workflow <> 'three_steps'")

        starting, cancelling = await timed(started()), asyncio.create_task(timed(cancel()))
        return [
            await bench.beside(f"the cancel of {count:,} children, 20 ms from the store", cancelling),
            at_most("that cancel, against their start", cancelling.result(), starting, 3, "s"),
        ]


async def peak_mebibytes(count: int) -> float:
    """Of a worker that starts when these heavy runs are all due."""
    async with new_bench() as bench:
        async with worker_daemon(TARGET, bench.store):
            runs = await in_waves(count, lambda: bench.client.start(flows.heavy, MEGABYTES))
            await bench.until_none(f"runs WHERE seq < {2 * MEGABYTES + 2}")
        await asyncio.gather(*(run.signal(flows.poke) for run in runs))
        async with worker_daemon(TARGET, bench.store) as pid:
            if {*await asyncio.gather(*(run.result() for run in runs))} != {MEGABYTES * flows.MEGABYTE}:
                raise AssertionError("the results are wrong")
            return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


async def memory(count: int) -> Row:
    few, many = await peak_mebibytes(count // 10), await peak_mebibytes(count)
    title = f"peak memory as {count} histories of {MEGABYTES} MB wake, against {count // 10}"
    return at_most(title, many, few, 1.5, "MiB")


async def in_turns(rounds: int, measure: Callable[[bool], Awaitable[float]]) -> tuple[float, float]:
    """The median milliseconds without a child and with one, after a round that warms both up."""
    samples = [(await measure(False), await measure(True)) for _ in range(rounds + 1)][1:]
    without, with_child = (1e3 * statistics.median(each) for each in zip(*samples, strict=True))
    return without, with_child


async def processes(count: int) -> list[Row]:
    probe = Probe()
    async with fresh_worker(app) as client, probe.listen() as port:

        async def attempt(process: bool) -> float:
            return await timed(client.run(flows.count_to, count, process)) / count

        async def cancel(process: bool) -> float:
            probe.arm()
            run = await client.start(flows.blocked, port, process)
            seconds = await probe.time(run.cancel)
            with contextlib.suppress(durabbit.WorkflowCancelled):
                await run.result()
            return seconds

        async def crunch(two: bool) -> float:
            return await timed(client.run(flows.crunch_together, 1 + two, 50_000 * count))

        thread, child = await in_turns(5, attempt)
        w3, cancelled = await in_turns(max(count // 4, 1), cancel)
        one, two = await in_turns(5, crunch)
    more = f"{child:.3g} - {thread:.3g} ms = {child - thread:.2g} ms"
    return [
        Row("an attempt in a warm child, over one in a thread", "at most 2 ms", more, child - thread <= 2),
        at_most("a cancel that reaches a child, against W3", cancelled, w3, 2, "ms"),
        at_most("two CPU-bound activities in children, against one", two, one, 1.3, "ms"),
    ]


async def main(count: int) -> int:
    rows = [await backlog(count), await locked(max(count // 100, 1)), *await children(count * 3 // 4)]
    rows += [await memory(max(count // 200, 10)), *await processes(max(count // 100, 1))]
    return conclude(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--count", type=positive, default=20_000, help="runs of the backlog")
    sys.exit(uvloop.run(main(max(parser.parse_args().count, 2))))
