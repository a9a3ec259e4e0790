"""Waits for conditions, so that no test guesses a time."""

import asyncio
import inspect
import time

PATIENCE = 45


async def eventually(condition, timeout=PATIENCE):
    """The first true value of a plain or async function."""
    deadline, pause = time.monotonic() + timeout, 0.002
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, (
            f"not true within {timeout} s: {inspect.getsource(condition).strip()}"
        )
        await asyncio.sleep(pause := min(2 * pause, 0.05))


async def kinds(run, **options):
    return [event.kind for event in await run.history(**options)]


async def reaches(run, kind, count=1):
    """Wait until the run's history has this many events of the kind."""

    async def has_events():
        return (await kinds(run)).count(kind) >= count

    await eventually(has_events)


async def becomes(run, status, timeout=PATIENCE):
    """The run's description, once it has this status."""

    async def has_status():
        return info if (info := await run.describe()).status == status else None

    return await eventually(has_status, timeout)
