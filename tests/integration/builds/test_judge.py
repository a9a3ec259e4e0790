"""A new build finds out which sleeping runs it can take, and leaves them asleep."""

import asyncio
import logging

import durabbit
from durabbit.worker.builds import judge
from tests.integration.builds.orders import deployed, ended, go, here
from tests.support.waiting import eventually, reaches


def shop(stack, *, is_new, entries):
    app = stack.app()

    @app.activity
    async def weigh(kind: str) -> str:
        return kind * 10_000 if kind == "heavy" else kind

    @app.workflow
    async def order(kind: str) -> str:
        entries.append((is_new, kind))
        durabbit.logger.warning("entered")
        while is_new and kind == "loops":
            pass
        if is_new and kind == "differs":
            await asyncio.sleep(1)
        await weigh(kind)
        while await go.receive():
            pass
        return here()

    return app, order


async def needing(client, build):
    return {each.id: each.reason async for each in client.runs_needing(build)}


async def test_sleeping_runs_are_judged_once_and_stay_as_they_are(stack, caplog, monkeypatch):
    monkeypatch.setattr(judge, "PAGE", 3)
    entries, kinds = [], ["differs", "loops", "heavy", "paused", "pinned", *"abcd"]
    (old, order), (new, _) = (shop(stack, is_new=each, entries=entries) for each in (False, True))
    async with deployed(old, "v1") as first:
        runs = {
            kind: await first.start(order.options(id=kind, pinned=kind == "pinned"), kind) for kind in kinds
        }
        for run in runs.values():
            await reaches(run, "activity_completed")
        await runs["paused"].pause()
        before = [await run.history() for run in runs.values()]
        caplog.clear()
        caplog.set_level(logging.INFO)

        async with deployed(new, "v2", first, step_timeout=0.2):
            left = {"differs": "differs", "loops": "differs", "pinned": "pinned"}

            async def is_judged():
                return await needing(first, "v1") == left

            await eventually(is_judged)
            assert [await run.history() for run in runs.values()] == before
            assert {(await run.describe()).build for run in runs.values()} == {"v1"}
            assert "entered" not in caplog.text
            assert await ended(runs["loops"]) == await ended(runs["differs"]) == "v1"
    assert sorted(kind for is_new, kind in entries if is_new) == sorted(set(kinds) - {"pinned"})


async def test_a_middle_build_judges_what_the_newest_has_refused(embedded):
    (old, order), (new, _) = (shop(embedded, is_new=each, entries=[]) for each in (False, True))
    async with deployed(old, "v1") as first:
        for kind in ("same", "differs"):
            await reaches(await first.start(order.options(id=kind), kind), "activity_completed")
        async with deployed(old, "v2", first) as second, deployed(new, "v3", first, second):

            async def is_judged():
                return (await needing(first, "v1"), await needing(first, "v2")) == (
                    {},
                    {"differs": "differs"},
                )

            await eventually(is_judged)
            assert await ended(first.get("differs")) == "v2"
            assert await ended(first.get("same")) == "v3"
