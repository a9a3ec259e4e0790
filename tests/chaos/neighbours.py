"""Bad neighbours: runs that kill, block or flood workers. Each is a fault, and deletes its runs after."""

import asyncio
import contextlib
import os
import time

import durabbit
from tests.simulation.ledger import Disturbed
from tests.support.harness import attempts
from tests.support.waiting import eventually

definitions = durabbit.App("neighbours")

_KILLED_BY_POISON = 70
_PATIENCE = 240


@definitions.activity
async def poison() -> None:
    os._exit(_KILLED_BY_POISON)


@definitions.workflow
async def calls_poison() -> None:
    await poison.options(retry=attempts(2))()


@definitions.workflow
async def is_poison() -> None:
    os._exit(_KILLED_BY_POISON)


@definitions.activity(local=True)
async def block() -> None:
    time.sleep(0.45)


@definitions.workflow
async def blocks_add_up() -> None:
    await asyncio.gather(*(block() for _ in range(30)))


@definitions.activity
async def measure(document: str) -> int:
    return len(document)


@definitions.workflow
async def is_huge() -> int:
    document = "x" * 1_900_000
    return sum(await asyncio.gather(*(measure(document) for _ in range(100))))


@definitions.workflow
async def loops() -> None:
    while True:
        pass


@contextlib.asynccontextmanager
async def _replacing_the_poisoned(trial):
    """Stands in for a supervisor."""

    async def replace(worker):
        while not is_over or worker.process.poll() == _KILLED_BY_POISON:
            if worker.process.poll() == _KILLED_BY_POISON:
                trial.ledger.write(Disturbed(worker.name))
                worker.process.stdin.close()
                await worker.start()
            await asyncio.sleep(0.02)

    is_over = False
    async with asyncio.TaskGroup() as group:
        for worker in trial.workers:
            group.create_task(replace(worker))
        try:
            yield
        finally:
            is_over = True


async def _move_in(trial, workflow, status, words="", count=1):
    """Its runs must come to this status, and the operator must be told the cause in these words."""
    runs = [await trial.client.start(workflow) for _ in range(count)]
    for run in runs:

        async def has_settled(run=run):
            return info if (info := await run.describe()).status != "running" else None

        info = await eventually(has_settled, _PATIENCE)
        told = f"{await run.diagnose()} {(await run.history())[-1]}"
        if info.status != status or words not in told:
            trial.complain(
                f"a run of {workflow.name} is {info.status}, and not {status} by {words!r}: {told}"
            )
    for run in runs:
        await run.terminate()
        await run.delete()


async def poison_activity(trial):
    async with _replacing_the_poisoned(trial):
        await _move_in(trial, calls_poison, "failed", "WorkerLost")


async def poison_workflow(trial):
    async with _replacing_the_poisoned(trial):
        await _move_in(trial, is_poison, "stalled", "is_poison")


async def blocking_activities(trial):
    await _move_in(trial, blocks_add_up, "completed")


async def huge_step(trial):
    await _move_in(trial, is_huge, "completed")


async def looping_workflows(trial):
    await _move_in(trial, loops, "stalled", "neighbours.py", count=4)


ALL = [poison_activity, poison_workflow, blocking_activities, huge_step, looping_workflows]
