"""DBOS on PG_URL in its fastest mode, `direct`: a workflow is a plain call, and no queue is involved."""

import argparse
import asyncio

import uvloop
from dbos import DBOS

from benchmarks import workloads
from benchmarks.database import scratch_database
from benchmarks.probe import Probe

SETTINGS = {"name": "bench", "log_level": "CRITICAL", "sys_db_pool_size": 20, "max_executor_threads": 4}
CANCEL_POLL_SECONDS = 1.0

probe = Probe()


@DBOS.step()
async def add_one(x: int) -> int:
    return x + 1


@DBOS.workflow()
async def add_three(x: int) -> int:
    return await add_one(await add_one(await add_one(x)))


@DBOS.workflow()
async def add_to_each(count: int) -> list[int]:
    """Steps behind a semaphore, which are faster than a DBOS queue with a concurrency."""
    slots = asyncio.Semaphore(workloads.FAN_OUT_LIMIT)

    async def in_turn(x: int) -> int:
        async with slots:
            return await add_one(x)

    return list(await asyncio.gather(*map(in_turn, range(count))))


@DBOS.step(preemptible=True)  # without it, a running step is never interrupted
async def block() -> None:
    await probe.block()


@DBOS.workflow()
async def blocked() -> None:
    await block()


async def cancel_once() -> float:
    probe.arm()
    handle = await DBOS.start_workflow_async(blocked)
    return await probe.time(
        lambda: DBOS.cancel_workflow_async(handle.workflow_id), period=CANCEL_POLL_SECONDS
    )


async def main(arguments: argparse.Namespace) -> None:
    async with scratch_database() as url:
        DBOS(config=SETTINGS | {"system_database_url": url})
        DBOS.launch()
        try:
            await workloads.measure(arguments, add_three, cancel_once, add_to_each)
        finally:
            await asyncio.to_thread(DBOS.destroy)


if __name__ == "__main__":
    uvloop.run(main(workloads.parse_arguments(__doc__, ["direct"], w1=1000, w3=10)))
