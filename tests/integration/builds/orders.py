"""Versions of one workflow, and workers for them in the test's own process."""

import asyncio
import contextlib

import durabbit
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_of

go = durabbit.Signal("go", bool)
seen = durabbit.Query("seen", list)


def here():
    return durabbit.workflow_info().build


def version(stack, *calls, patched=(), **options):
    """An app whose `order` makes these calls, and notes the build of its first step and of each signal's."""
    app = stack.app()

    @app.activity
    async def work() -> None: ...

    app.activity(name="check")(work._function_)

    @app.workflow(**options)
    async def order(again: bool = False) -> list:
        builds = [here()]
        seen.handle(lambda: builds)
        for name in calls:
            if name not in patched or durabbit.patched(name):
                await work.options(name=name)()
        while await go.receive():
            builds.append(here())
        if again:
            order.continue_as_new()
        return [*builds, here()]

    return app


@contextlib.asynccontextmanager
async def deployed(app, build, *others, **settings):
    """A worker, once the other workers know of it."""
    async with app.worker(build=build, **settings) as client:
        await eventually(lambda: all(build in worker_of(each).watch.fleet.builds for each in others))
        yield client


async def asleep(client, id, calls=1, **arguments):
    run = await start(client, id, **arguments)
    await reaches(run, "activity_completed", calls)
    return run


async def start(client, id, **arguments):
    return await client.start(client._catalog_.workflows["order"].options(id=id), **arguments)


async def ended(run, steps=0):
    """Its result, after this many more steps."""
    for _ in range(steps):
        count = len(await run.history())
        await run.signal(go, True)

        async def has_stepped(count=count):
            return any(getattr(each, "seen", None) for each in (await run.history())[count:])

        await eventually(has_stepped)
    await run.signal(go, False)
    return await asyncio.wait_for(run.result(), 30)


def stalls(caplog):
    return [each.getMessage() for each in caplog.records if "stalled" in each.getMessage()]
