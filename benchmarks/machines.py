"""State machines on AMQP_URL and PG_URL, and what tokens leave behind. Exits with 1 if a target is missed."""

import argparse
import asyncio
import concurrent.futures
import gc
import os
import signal
import statistics
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from datetime import timedelta
from functools import partial

import uvloop

import durabbit
from benchmarks.database import scratch_database, unique_name
from benchmarks.verdicts import Row, at_most, conclude, timed
from benchmarks.workloads import positive

WINDOW = 200
COLD_WORKERS = 25  # One for each place in a history, which starts anew after that many commands.
LINKS_PER_COMMAND = 10
STRAY_OBJECTS = 100

app = durabbit.App(unique_name())
Worker = Callable[[], AbstractAsyncContextManager[durabbit.Client]]


@app.activity
async def add_one(x: int) -> int:
    return x + 1


@app.workflow
async def add_once(x: int) -> int:
    return await add_one(x)


counter = app.machine("counter", data=int)
counter.state("counting", initial=True, actions=[add_one])
counter.transition("counting", "counting", command="add")


def compare(title: str, seconds: list[float], baseline: list[float], bound: float) -> Row:
    return at_most(title, 1000 * statistics.median(seconds), 1000 * statistics.median(baseline), bound, "ms")


async def new_process(client: durabbit.Client) -> durabbit.Process[int]:
    """It rests, and its data is the number of commands that it has had."""
    process = await client.start(counter, -1)
    await process.proceed()
    return process


async def check(process: durabbit.Process[int], commands: int) -> None:
    if (counted := (await process.snapshot()).data) != commands:
        raise AssertionError(f"the process counted {counted} of {commands} commands")


async def against_a_workflow(client: durabbit.Client, count: int) -> Row:
    process, commands, workflows = await new_process(client), [], []
    for number in range(2 * count):
        commands.append(await timed(process.command("add")))
        workflows.append(await timed(client.run(add_once, number)))
    await check(process, 2 * count)
    # The first half is the warm-up.
    return compare("a command, against a workflow", commands[count:], workflows[count:], 2)


async def over_time(process: durabbit.Process[int], count: int) -> Row:
    seconds, window = [await timed(process.command("add")) for _ in range(count)], min(WINDOW, count)
    await check(process, count)
    title = f"the last {window} of {count:,} commands, against the first"
    return compare(title, seconds[-window:], seconds[:window], 1.5)


async def on_cold_workers(worker: Worker, old: str, young: str, count: int) -> Row:
    seconds: dict[str, list[float]] = {old: [], young: []}
    for id in [old, young] * count:
        async with worker() as client:
            seconds[id].append(await timed(client.get(id, counter).command("add")))
    return compare("a cold worker's first command, old against young", seconds[old], seconds[young], 1.5)


async def census() -> list[int]:
    await asyncio.sleep(0.1)  # The thread that watches events ends by itself.
    gc.collect()
    return [threading.active_count(), len(asyncio.all_tasks()), len(gc.get_objects())]


async def left_behind(name: str, source: object, count: int) -> list[str]:
    async def link_and_unlink(times: int) -> None:
        for _ in range(times):
            with durabbit.CancelScope(source):
                await asyncio.sleep(0)

    await link_and_unlink(1)  # The first link imports the adapter.
    before = await census()
    await link_and_unlink(count)
    threads, tasks, objects = (max(0, now - then) for now, then in zip(await census(), before, strict=True))
    figures = f"{threads} threads, {tasks} tasks, {objects} objects"
    met = not threads and not tasks and objects < STRAY_OBJECTS
    return Row(f"{count:,} links to {name}", "nothing left", figures, met)


async def main(count: int) -> int:
    sources = {
        "a token": durabbit.CancellationToken(),
        "an asyncio.Event": asyncio.Event(),
        "an asyncio.Future": asyncio.get_running_loop().create_future(),
        "a threading.Event": threading.Event(),
        "a concurrent Future": concurrent.futures.Future[None](),
        "a signal": signal.SIGUSR1,
        "a deadline": timedelta(hours=1),
    }
    async with scratch_database() as store:
        worker = partial(app.worker, store=store, broker=os.environ["AMQP_URL"])
        async with worker() as client:
            old, young = await new_process(client), await new_process(client)
            rows = [await against_a_workflow(client, min(WINDOW, count)), await over_time(old, count)]
        rows.append(await on_cold_workers(worker, old.id, young.id, min(COLD_WORKERS, count)))
    rows += [await left_behind(name, source, count * LINKS_PER_COMMAND) for name, source in sources.items()]
    return conclude(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--count", type=positive, default=10_000, help="commands to one process")
    sys.exit(uvloop.run(main(parser.parse_args().count)))
