import asyncio
from datetime import timedelta

import pytest

import durabbit
from durabbit.testing import environment
from tests.support.waiting import kinds, reaches

DAY = 86400

number = durabbit.Signal("number", int)
stop = durabbit.Signal("stop")
total = durabbit.Query("total", int)
add = durabbit.Update("add", int, int)


@pytest.fixture
def counter(app):
    @app.activity
    async def echo(value: int) -> int:
        return value

    @app.workflow
    async def counter() -> int:
        values = []

        async def count():
            async for value in number:
                values.append(value)

        async def on_add(value):
            if value == 13:
                raise LookupError("unlucky")
            values.append(await echo(value))
            return sum(values)

        def check(value):
            if value < 0:
                raise ValueError("it must not be negative")
            return value != 0

        total.handle(lambda: sum(values))
        add.handle(on_add, validate=check)
        durabbit.Query("broken").handle(lambda: 1 / 0)
        durabbit.Query("writes").handle(durabbit.uuid)
        durabbit.Query("waits").handle(count)
        counting = asyncio.create_task(count())
        await stop.receive()
        counting.cancel()
        return sum(values)

    return counter


async def test_a_query_sees_every_acknowledged_signal(app, counter):
    async with app.worker(), app.worker(), app.connect() as client:
        run = await client.start(counter)
        for expected in range(1, 16):
            await run.signal(number, 1)
            assert await run.query(total) == expected


async def test_a_query_writes_nothing_and_works_on_closed_runs(app, counter):
    async with app.connect() as client:
        terminated = await client.start(counter)
        await terminated.signal(number, 4)
        await terminated.terminate()
        async with app.worker():
            run = await client.start(counter)
            await run.update(add, 2)
            before = await run.history()
            assert await run.query("total") == 2
            assert await run.history() == before
            await run.signal(stop)
            await run.result()
        async with app.worker():
            assert await run.query(total) == 2
            assert await terminated.query(total) == 4


async def test_a_query_that_goes_wrong_tells_its_caller_and_leaves_the_run_alone(app, counter):
    async with app.worker() as client:
        run = await client.start(counter)
        with pytest.raises(durabbit.NotFound, match="Did you mean 'total'"):
            await run.query("Totl")
        for name, cause in [("broken", "ZeroDivisionError"), ("writes", "only read"), ("waits", "plain def")]:
            with pytest.raises(durabbit.HandlerFailed, match=cause):
                await run.query(name)
        with pytest.raises(durabbit.InvalidPayload, match="query 'total'"):
            await run.query(durabbit.Query("total", str))
        assert await run.update(add, 2) == 2


async def test_a_query_with_no_worker_says_so(app, counter):
    async with app.connect() as client:
        run = await client.start(counter)
        with pytest.raises(durabbit.Unavailable, match="knows workflow 'counter'"):
            await run.query(total, timeout=0.05)


async def test_a_rejected_update_leaves_no_event(app, counter):
    async with app.worker(), app.connect() as client:
        run = await client.start(counter)
        for update, value, cause in [
            (add, -1, "must not be negative"),
            (add, 0, "returned False"),
            ("add", "one", "does not fit"),
            ("ad", 1, "Did you mean 'add'"),
        ]:
            with pytest.raises(durabbit.UpdateRejected, match=cause):
                await run.update(update, value)
        with pytest.raises(durabbit.InvalidPayload):
            await run.update(add, "one")
        assert await kinds(run) == ["run_started", "run_entered"]
        assert await run.update("add", 5) == 5


async def test_an_update_whose_handler_fails_does_not_fail_the_run(app, counter):
    async with app.worker(cache=0) as client:
        run = await client.start(counter)
        with pytest.raises(durabbit.HandlerFailed, match="LookupError: unlucky"):
            await run.update(add, 13)
        assert await run.update(add, 1) == 1


async def test_updates_with_one_key_take_effect_once_and_share_a_result(app, counter):
    async with app.worker() as one, app.connect() as other:
        run = await one.start(counter)
        calls = [each.get(run.id).update(add, 5, key="k") for each in [one, other] * 3]
        assert await asyncio.gather(*calls) == [5] * 6
        await run.signal(stop)
        assert await run.result() == 5
        assert await run.update(add, 5, key="k") == 5
        with pytest.raises(durabbit.RunClosed):
            await run.update(add, 5)


async def test_an_update_learns_that_its_run_was_terminated(app, counter):
    async with app.connect() as client:
        run = await client.start(counter)
        update = asyncio.create_task(run.update(add, 1))
        await reaches(run, "update_requested")
        await run.terminate()
        with pytest.raises(durabbit.RunClosed, match="before update 'add'"):
            await update


async def test_updates_that_race_continue_as_new_each_take_effect_once(app):
    @app.workflow
    async def ledger(values: list[int]) -> None:
        async def on_add(value):
            values.append(value)
            return value

        before = len(values)
        add.handle(on_add)
        durabbit.Query("values").handle(lambda: values)
        await durabbit.until(lambda: len(values) > before)
        try:
            ledger.continue_as_new(values)
        finally:
            durabbit.detached(asyncio.sleep(0.01))  # Updates also arrive while the run drains.

    async with app.worker(), app.connect() as client:
        run, sent = await client.start(ledger, []), list(range(8))
        assert await asyncio.gather(*(run.update(add, each) for each in sent)) == sent
        assert sorted(await run.query("values")) == sent


async def test_a_cancel_reaches_an_update_that_waits(timeless):
    @timeless.workflow
    async def slow() -> None:
        add.handle(lambda _: number.receive())
        await stop.receive()

    async with environment(timeless) as env:
        run = await env.start(slow)
        update = asyncio.create_task(run.update(add, 1))
        await reaches(run, "update_requested")
        await run.cancel()
        with pytest.raises(durabbit.HandlerFailed, match="CancelledError"):
            await update
        with pytest.raises(durabbit.WorkflowCancelled):
            await run.result()


async def test_an_update_skips_only_the_time_that_its_handler_waits(timeless):
    @timeless.workflow
    async def slow() -> None:
        add.handle(lambda days: asyncio.sleep(days * DAY, days))
        await asyncio.sleep(365 * DAY)

    async with environment(timeless) as env:
        run, began = await env.start(slow), env.now
        for _ in range(150):
            await run.update(add, 0)
        assert await run.update(add, 2) == 2
        assert env.now - began == timedelta(days=2)


async def test_a_query_waits_for_the_next_run_while_a_continuation_keeps_signals_from_the_code(app):
    add, total = durabbit.Signal("add", int), durabbit.Query("total", int)
    may_end = asyncio.Event()

    @app.activity
    async def tidy() -> None:
        await may_end.wait()

    @app.workflow
    async def counter(count: int) -> None:
        total.handle(lambda: count)
        count += await add.receive()
        try:
            counter.continue_as_new(count)
        finally:
            await durabbit.detached(tidy())

    async with app.worker() as client:
        run = await client.start(counter, 0)
        await run.signal(add, 1)
        assert await run.query(total) == 1
        await run.signal(add, 10)
        with pytest.raises(durabbit.Unavailable, match="still waits for its other tasks"):
            await run.query(total, timeout=1)
        asking = asyncio.create_task(run.query(total, timeout=40))
        may_end.set()
        assert await asking == 11
