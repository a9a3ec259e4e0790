"""Runs beside daemons of another build that are frozen, killed, or of the first release."""

import asyncio
import signal
import subprocess
import sys

from tests.integration.builds import changing
from tests.integration.builds.changing import go, order, steps
from tests.support.stacks import ROOT
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_of


async def finished(run):
    await reaches(run, "activity_completed")
    await run.signal(go)
    assert await run.query(steps) == 1
    await run.signal(go)
    return await asyncio.wait_for(run.result(), 20)


async def test_no_run_waits_for_the_lease_of_a_newest_build_that_is_frozen(rabbitmq):
    async with rabbitmq.app(changing.app).worker(build="old") as client:
        await reaches(before := await client.start(order), "activity_completed")
        daemon = await rabbitmq.spawn(changing, "--build", "new", "--lease", "600", CODE="new").ready()
        await eventually(lambda: worker_of(client).watch.fleet.is_mixed)
        daemon.send(signal.SIGSTOP)
        runs = [before, await client.start(order), await client.start(order.with_signal("unheard of"))]
        assert await asyncio.gather(*map(finished, runs)) == ["old"] * 3
        assert [each.name for each in await client.builds()] == ["new", "old"]


async def test_a_run_that_kills_its_judge_is_left_to_its_own_build(rabbitmq):
    async with rabbitmq.app(changing.app).worker(build="old") as client:
        runs = [await client.start(order, kind) for kind in ("same", "deadly", "same")]
        for run in runs:
            await reaches(run, "activity_completed")

        async def needing():
            return [(each.id, each.reason) async for each in client.runs_needing("old")]

        async def is_over():
            return daemon.process.poll() is not None or await needing() == [(runs[1].id, "differs")]

        for deaths in range(4):
            daemon = rabbitmq.spawn(changing, "--build", "new", "--lease", "1", CODE="new")
            await eventually(is_over)
            assert (daemon.process.poll() is None) == (deaths == 3)
        assert await asyncio.gather(*map(finished, runs[1:])) == ["old", "new"]


async def test_a_run_of_the_first_release_that_differs_goes_on_on_its_workers(rabbitmq, released_path):
    old = {"PYTHONPATH": released_path}
    command = [sys.executable, "-m", "durabbit", "-A", changing.__name__, "start", "order"]
    daemon = rabbitmq.spawn(changing, **old)
    for kind in ("differs", "same"):
        start = [*command, f'"{kind}"', "--id", kind]
        await asyncio.to_thread(subprocess.run, start, cwd=ROOT, env=rabbitmq.environment | old, check=True)
    async with rabbitmq.app(changing.app).connect() as client:
        differs, same = client.get("differs"), client.get("same")
        for run in (differs, same):
            await reaches(run, "activity_completed")
        new = await rabbitmq.spawn(changing, "--build", "new", CODE="new").ready()

        async def only_one_needs_them():
            return [each.reason async for each in client.runs_needing("(before builds)")] == ["differs"]

        await eventually(only_one_needs_them)
        assert await finished(differs) == "old"
    assert "stalled" not in new.log() + daemon.log() and "dropped" not in daemon.log()
