"""A bulk reset leaves a child alone if its parent may have made up for its failure."""

import asyncio
import contextlib

import pytest
import tenacity

import durabbit
from durabbit import BulkAction
from tests.integration.bulk.depot import refusals

app = durabbit.App("parents")
effects = []
down = set()


@app.activity(retry=None)
async def do(what: str) -> None:
    if what in down:
        raise ConnectionError(f"{what} is down")
    effects.append(what)


@app.workflow
async def pay() -> None:
    await do("charge")


async def try_to_pay():
    with contextlib.suppress(durabbit.WorkflowFailed):
        await pay.options(id="pay")()


@app.workflow
async def completes() -> None:
    await try_to_pay()
    await do("invoice")


@app.workflow
async def stays_open() -> None:
    await try_to_pay()
    await asyncio.sleep(3600)


@app.workflow
async def fails_at_something_else() -> None:
    await try_to_pay()
    await do("letter")


@app.workflow
async def continues(again: bool = False) -> None:
    if again:
        await asyncio.sleep(3600)
    await try_to_pay()
    durabbit.continue_as_new(True)


@app.workflow(retry=tenacity.Retrying(wait=tenacity.wait_fixed(3600)))
async def is_retried() -> None:
    await pay.options(id="pay")()


@app.workflow
async def only_fails() -> None:
    await pay.options(id="pay")()


@app.workflow
async def compensates(through: bool = False) -> None:
    try:
        await (only_fails if through else pay.options(id="pay"))()
    except durabbit.WorkflowFailed:
        await do("invoice")
        raise


@app.workflow
async def is_a_grandparent() -> None:
    await compensates(True)


@app.workflow
async def pay_later() -> None:
    await asyncio.sleep(10)
    await do("charge")


@app.workflow
async def abandons(goes_on: bool = False, again: bool = False) -> None:
    if again:
        await asyncio.sleep(3600)
    await pay_later.options(id="pay", on_parent_close="abandon").start()
    if goes_on:
        durabbit.continue_as_new(goes_on, True)


@contextlib.asynccontextmanager
async def after_an_outage(parent, *args):
    effects.clear()
    down.update(["charge", "letter"])
    async with durabbit.testing.environment(app) as env:
        await env.start(parent, *args)
        await env.advance(60)
        down.clear()
        yield env


async def reset(env, to=None):
    job = await env.bulk(BulkAction.reset(to), ["pay"])
    await job.wait()
    await env.advance(0)
    return await refusals(job)


@pytest.mark.parametrize(
    "parent",
    [completes, stays_open, fails_at_something_else, continues, is_retried, compensates, is_a_grandparent],
    ids=lambda parent: parent.name,
)
async def test_a_child_is_refused_if_its_parent_has_gone_on(parent):
    async with after_an_outage(parent) as env:
        [refused] = (await env.dry_run(BulkAction.reset(), ["pay"])).refused
        assert "has gone on without it" in refused.refusal and not refused.needless
        assert await reset(env) == {"pay": refused.refusal}
        assert "charge" not in effects
        assert await reset(env, "do") == {}
        assert effects.count("charge") == 1


@pytest.mark.parametrize("start", [(only_fails,), (abandons,), (abandons, True)], ids=str)
async def test_a_child_is_reset_if_its_parent_has_only_failed_with_it_or_never_saw_it_fail(start):
    async with after_an_outage(*start) as env:
        assert await reset(env) == {}
        assert effects == ["charge"]
