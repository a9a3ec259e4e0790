from datetime import timedelta

import pytest
from approval import Decision, Request, app, approval, decide, notify, reminders

import durabbit

LAPTOP = Request("a laptop", approver="ada")


@pytest.fixture
async def env():
    async with durabbit.testing.environment(app) as env:
        yield env


@pytest.fixture
def days_notified(env):
    days, began = [], env.now

    async def fake_notify(person, message):
        days.append((env.now - began).days)

    env.mock(notify, fake_notify)
    return days


@pytest.mark.parametrize(("approved", "outcome"), [(True, "approved"), (False, "rejected")])
async def test_a_decision_ends_the_reminders(env, days_notified, approved, outcome):
    run = await env.start(approval, LAPTOP)
    await env.advance(timedelta(days=3))
    assert await run.query(reminders) == 1
    await run.signal(decide, Decision(approved, by="ada"))
    assert await run.result() == outcome
    await env.advance(timedelta(days=30))
    assert days_notified == [0, 2]


async def test_an_unanswered_request_expires_at_its_deadline(env, days_notified):
    began = env.now
    assert await env.run(approval, LAPTOP) == "expired"
    assert env.now - began == timedelta(days=7)
    assert days_notified == [0, 2, 4, 6]


async def test_only_the_approver_decides(env):
    run = await env.start(approval, LAPTOP)
    await run.signal(decide, Decision(approved=True, by="bob"))
    assert await run.result() == "expired"


async def test_a_late_decision_is_refused(env):
    run = await env.start(approval, LAPTOP)
    await env.advance(timedelta(days=8))
    with pytest.raises(durabbit.RunClosed):
        await run.signal(decide, Decision(approved=True, by="ada"))
