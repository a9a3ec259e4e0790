"""A run that is reset into a block does nothing until it has the lock again."""

import asyncio

import pytest

import durabbit
from durabbit.testing import environment
from tests.integration.locks.vault import go, holder, line, started, visitor
from tests.support.harness import HOUR, attempts
from tests.support.waiting import becomes


@pytest.fixture
def calls():
    return []


@pytest.fixture
def order(timeless, calls):
    @timeless.activity(retry=attempts(1))
    async def work(name: str) -> None:
        calls.append(name)
        if calls == ["first", "second"]:
            raise ValueError("broken")

    @timeless.workflow(timeout=1000 * HOUR)
    async def order() -> None:
        async with durabbit.lock("door"), durabbit.lock("gate"):
            await work("first")
            await work("second")

    return order


async def test_it_takes_its_locks_again_in_their_order(timeless, order, calls):
    async with environment(timeless) as env:
        await becomes(run := await env.start(order.options(id="order")), "failed")
        door, gate = [await started(env, "held", holder, [name], id=name) for name in ("door", "gate")]
        run = await run.reset()
        await env.advance(100 * HOUR)
        assert [await line(env), await line(env, "gate")] == [["door", "order"], ["gate"]]
        assert "held by 'door'" in (await run.describe()).notes[0]
        await door.signal(go)
        await env.advance(0)
        assert [await line(env), await line(env, "gate")] == [["order"], ["gate", "order"]]
        assert calls == ["first", "second"]
        await gate.signal(go)
        await env.advance(0)
        assert (await run.describe()).status == "completed"
        assert (calls, await line(env), await line(env, "gate")) == (["first", "second", "second"], [], [])


async def test_its_timeout_passes_while_it_waits(timeless, order, calls):
    async with environment(timeless) as env:
        await becomes(run := await env.start(order), "failed")
        await started(env, "held", holder, ["gate"], id="gate")
        with pytest.raises(durabbit.WorkflowTimedOut):
            await (await run.reset()).result()
        await env.advance(0)
        assert (calls, await line(env), await line(env, "gate")) == (["first", "second"], [], ["gate"])


async def test_no_point_of_a_history_lets_it_past_another_holder(timeless):
    @timeless.workflow
    async def pair() -> list[list[float]]:
        return await asyncio.gather(visitor._function_(1), visitor._function_(2))

    async with environment(timeless) as env:
        await (run := await env.start(pair)).result()
        for point in range(2, len(await run.history())):
            await (run := await env.start(pair)).result()
            await started(env, "held", visitor, 5)
            reset_at = env.now.timestamp()
            times = await (await run.reset(point)).result()
            assert not [each for pair in times for each in pair if reset_at < each < reset_at + 5]
            assert times[1][1] >= reset_at + 5
            assert await line(env) == []


async def test_locks_that_were_held_side_by_side_make_no_deadlock(timeless, calls):
    @timeless.activity(retry=attempts(1))
    async def work() -> None:
        calls.append("work")
        if len(calls) == 1:
            raise ValueError("broken")

    @timeless.workflow
    async def both() -> None:
        async def later():
            await asyncio.sleep(1)
            await work()

        await asyncio.gather(visitor._function_(10, "gate"), visitor._function_(10, "door"), later())

    async with environment(timeless) as env:
        with pytest.raises(durabbit.WorkflowFailed):
            await (run := await env.start(both.options(id="both"))).result()
        other = await started(env, "held", holder, ["door", "gate"], id="other")
        run = await run.reset()
        await env.advance(0)
        await other.signal(go)
        await env.advance(0)
        assert [await line(env), await line(env, "gate")] == [["other", "both"], ["both", "other"]]
        await other.signal(go)
        await env.advance(HOUR)
        assert [(await each.describe()).status for each in (other, run)] == ["completed"] * 2
        assert (calls, await line(env), await line(env, "gate")) == (["work"] * 2, [], [])
