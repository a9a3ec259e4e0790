"""The app of the daemons that an activity takes down, or holds still."""

import asyncio
import ctypes
import os
import signal

import durabbit
from durabbit.worker.activities import leases, suspects
from tests.support.harness import attempts, failure_in
from tests.support.stacks import Ledger, daemon_app

app = daemon_app()
if "TEST_HASTE" in os.environ:
    leases.LONG_LEASES = suspects._LONGEST_PROBATION = 1


@app.activity(retry=attempts(3))
async def poison(path: str) -> None:
    ledger = Ledger(path)
    await ledger.shows("all have begun")
    ledger.write("poison")
    os.kill(os.getpid(), signal.SIGKILL)


@app.activity(retry=attempts(3))
async def innocent(path: str, name: str) -> int:
    """Outlasts the culprit, and so is beside it each time that it can be."""
    ledger = Ledger(path)
    ledger.write(name)
    await ledger.shows("the culprit has failed")
    return durabbit.activity_info().attempt


@app.activity(retry=attempts(10))
def crunch(path: str, seconds: float) -> None:
    Ledger(path).write("crunch")
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


@app.workflow
async def poisoned(path: str) -> str:
    try:
        await poison(path)
    except durabbit.ActivityFailed as error:
        return f"{error.error_type} after {error.attempts}: {error.message}"
    return "survived"


@app.workflow
async def bystanders(path: str, count: int) -> list:
    once = innocent.options(retry=None)(path, "once")
    return await asyncio.gather(*map(failure_in, [once, *(innocent(path, str(n)) for n in range(count))]))


@app.workflow
async def crunching(path: str, seconds: float) -> None:
    await crunch(path, seconds)
