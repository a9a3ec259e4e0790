import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest
from order_saga import Order, app, charge, fulfil, refund, stage

import durabbit

LAMP = Order("lamp", Decimal("40.00"), "Norway")
DESK = Order("desk", Decimal("250.00"), "Atlantis")


@pytest.fixture
async def env():
    async with durabbit.testing.environment(app) as env:
        yield env


async def completed(run):
    return [event.name for event in await run.history() if event.kind == "activity_completed"]


async def bank_is_down(order):
    raise ConnectionError("the bank is down")


async def test_an_order_ships_after_its_hold(env):
    run = await env.start(fulfil, LAMP)
    await env.advance(timedelta(minutes=59))
    assert await run.query(stage) == "on hold"
    assert await run.result() == "parcel to Norway"
    assert await completed(run) == ["reserve", "charge", "ship"]
    await durabbit.testing.replay(app, await run.history())


async def test_a_failure_undoes_the_steps_in_reverse(env):
    run = await env.start(fulfil, DESK)
    with pytest.raises(durabbit.WorkflowFailed, match="no carrier serves Atlantis"):
        await run.result()
    assert await completed(run) == ["reserve", "charge", "refund", "release"]


async def test_a_cancel_undoes_the_steps_in_reverse(env):
    run = await env.start(fulfil, LAMP)
    await env.advance(timedelta(minutes=30))
    await run.cancel()
    with pytest.raises(durabbit.WorkflowCancelled):
        await run.result()
    assert await completed(run) == ["reserve", "charge", "refund", "release"]


async def test_a_charge_that_is_cancelled_halfway_is_refunded(env):
    charging = asyncio.Event()

    async def slow_charge(order):
        charging.set()
        await asyncio.Event().wait()

    env.mock(charge, slow_charge)
    run = await env.start(fulfil, LAMP)
    await charging.wait()
    await run.cancel()
    with pytest.raises(durabbit.WorkflowCancelled):
        await run.result()
    assert await completed(run) == ["reserve", "refund", "release"]


async def test_a_compensation_that_fails_does_not_stop_the_next(env, caplog):
    env.mock(refund, bank_is_down)
    run = await env.start(fulfil, DESK)
    with pytest.raises(durabbit.WorkflowFailed, match="no carrier"):
        await run.result()
    assert await completed(run) == ["reserve", "charge", "release"]
    assert "undone by hand: activity 'refund' failed after 10 attempts" in caplog.text
