"""The bad neighbours of the suite `isolation`, and the work beside them. Daemons and children import it."""

import asyncio
import os

import durabbit
from benchmarks.database import unique_name
from benchmarks.probe import block_remotely

MEGABYTE = 10**6

app = durabbit.App(os.environ.setdefault("BENCH_APP_NAME", unique_name()))
poke = durabbit.Signal("poke")


@app.activity
async def add_one(x: int) -> int:
    return x + 1


@app.workflow
async def three_steps() -> int:
    return await add_one(await add_one(await add_one(0)))


@app.activity(queue="bulk")
async def slow() -> None:
    await asyncio.sleep(0.5)


@app.workflow(queue="bulk")
async def bulk() -> None:
    await slow()


@app.workflow
async def ticking() -> None:
    while not poke.pending:
        await asyncio.sleep(1)
    await poke.receive()


@app.workflow
async def child() -> None:
    await asyncio.sleep(3600)


@app.workflow
async def parent(count: int) -> None:
    await asyncio.gather(*(child() for _ in range(count)))


@app.activity
async def document() -> str:
    return "x" * MEGABYTE


@app.workflow
async def heavy(megabytes: int) -> int:
    size = sum([len(await document()) for _ in range(megabytes)])
    await poke.receive()
    return size


@app.activity(local=True)
def in_thread(x: int) -> int:
    return x + 1


@app.activity(local=True, process=True)
def in_child(x: int) -> int:
    return x + 1


@app.workflow
async def count_to(steps: int, process: bool) -> None:
    x = 0
    while x < steps:
        x = await (in_child if process else in_thread)(x)


@app.activity
async def block(port: int) -> None:
    await block_remotely(port)


@app.activity(process=True)
async def block_in_child(port: int) -> None:
    await block_remotely(port)


@app.workflow
async def blocked(port: int, process: bool) -> None:
    await (block_in_child if process else block)(port)


@app.activity(process=True)
def crunch(count: int) -> int:
    return sum(n * n % 7 for n in range(count))


@app.workflow
async def crunch_together(activities: int, count: int) -> None:
    await asyncio.gather(*(crunch(count) for _ in range(activities)))
