import asyncio

import pytest

import durabbit
from durabbit.worker.workflows import watchdog
from tests.support.waiting import becomes, eventually

TIMEOUT = 0.3
poke = durabbit.Signal("poke")


def never_waits():
    while True:
        pass


@pytest.mark.parametrize("yields", [False, True])
async def test_a_deploy_of_a_looping_workflow_costs_two_timeouts_and_no_other_run(embedded, yields):
    app, is_fixed = embedded.app(), False

    @app.workflow
    async def spin(loops: bool) -> int:
        while loops and not is_fixed:
            await asyncio.sleep(0) if yields else never_waits()
        return 1

    async with app.connect() as client:
        runs = [await client.start(spin, True) for _ in range(10)]
        async with app.worker(step_timeout=TIMEOUT):
            assert await client.run(spin, False) == 1
            for run in runs:
                await becomes(run, "stalled")
        stalls = [(await run._locate_()).stall for run in runs]
        assert all("test_loopers.py" in stall for stall in stalls)
        # A retry may have given one more of them the whole timeout, and a tick may miss a line of the loop.
        assert sum("already timed that code out" in stall for stall in stalls) >= 5
        is_fixed = True
        async with app.worker(step_timeout=TIMEOUT):
            assert [await run.result() for run in runs] == [1] * 10


async def test_a_looping_run_is_not_retried_at_each_signal_or_query_and_can_be_cancelled(embedded):
    app, tries = embedded.app(), []

    @app.workflow
    async def spin() -> None:
        tries.append(None)
        never_waits()

    async with app.worker(step_timeout=TIMEOUT) as client:
        run = await client.start(spin)
        await becomes(run, "stalled")
        before, stalls = len(tries), (await run._locate_()).stalls
        await run.signal(poke)

        async def was_looked_at():
            return (await run._locate_()).stalls > stalls

        await eventually(was_looked_at)
        with pytest.raises(durabbit.NondeterminismError, match="without waiting"):
            await run.query("anything")
        await run.cancel()
        with pytest.raises(durabbit.WorkflowCancelled):
            await run.result()
        assert len(tries) == before


async def test_the_loop_turns_between_slow_steps_and_within_a_wide_one(embedded, monkeypatch):
    monkeypatch.setattr(watchdog, "_SLICE_SECONDS", 0.001)
    app, turns, seen = embedded.app(), [0], {"slow": [], "wide": []}

    async def count_turns():
        while True:
            turns[0] += 1
            await asyncio.sleep(0)

    def work():
        sum(range(1_000_000))

    @app.workflow
    async def slow() -> None:
        seen["slow"].append(turns[0])
        work()

    @app.workflow
    async def wide() -> None:
        async def part(number):
            if number % 100 == 0:
                seen["wide"].append(turns[0])
                work()

        await asyncio.gather(*map(part, range(500)))

    async with app.worker() as client:
        counting = asyncio.create_task(count_turns())
        await asyncio.gather(*(client.run(slow) for _ in range(5)), client.run(wide))
        counting.cancel()
    assert [len(set(each)) for each in seen.values()] == [5, 5]
