import asyncio
from datetime import timedelta

import pytest

import durabbit
from durabbit.history import limits
from durabbit.ports.store import TooLarge
from durabbit.runtime import execution
from durabbit.testing import environment, replay
from durabbit.worker.workflows import loading, steps, worker
from tests.formats.databases import database_at
from tests.support.runs import Run
from tests.support.waiting import becomes, eventually, kinds, reaches
from tests.support.workers import worker_of

CHUNK = "x" * 40_000
go = durabbit.Signal("go")
data = durabbit.Signal("data", str)
received = durabbit.Query("received", int)
flows = durabbit.App("flows")


@flows.activity
async def fetch() -> str:
    return CHUNK


@flows.activity
async def measure(text: str) -> int:
    return len(text)


@flows.workflow
async def hoard(chunks: int) -> int:
    total = sum([len(await fetch()) for _ in range(chunks)])
    await go.receive()
    return total


@flows.workflow
async def fan(calls: int) -> int:
    return sum(await asyncio.gather(*(measure(CHUNK) for _ in range(calls))))


@flows.workflow
async def collect() -> None:
    seen = []
    received.handle(lambda: len(seen))
    await go.receive()
    while True:
        seen.append(len(await data.receive()))


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(loading, "MEDIUM_BYTES", 100_000)
    monkeypatch.setattr(loading, "PAGE_BYTES", 100_000)


@pytest.fixture
def app(stack):
    return stack.app(flows)


async def asleep(app, count, chunks):
    """The ids of runs that have fetched their chunks, and whose worker has gone."""
    async with app.worker() as client:
        runs = [await client.start(hoard, chunks) for _ in range(count)]
        for run in runs:
            await reaches(run, "activity_completed", chunks)
        await eventually(lambda: worker_of(client).workflows.idle)
    return [run.id for run in runs]


async def test_heavy_histories_wake_one_at_a_time_in_pages_and_a_small_run_passes_them(app, monkeypatch):
    monkeypatch.setattr(steps, "LOAD_BYTES", 0)
    ids, opened, reading, pages = await asleep(app, 5, 8), asyncio.Event(), [], []
    async with app.worker() as client:
        store = client._connection_.store

        async def held_back(run_id, *args, events=store.events):
            reading.append(run_id)
            await opened.wait()
            pages.append(sum(map(len, page := await events(run_id, *args))))
            return page

        store.events = held_back
        runs = [client.get(id) for id in ids]
        await asyncio.gather(*(run.signal(go) for run in runs))
        await eventually(lambda: len(worker_of(client).workflows.in_hand([])) == 5 and reading)
        assert await client.run(hoard.with_signal(go), 0) == 0
        assert len(reading) == 1
        opened.set()
        assert [await run.result() for run in runs] == [8 * len(CHUNK)] * 5
        assert max(pages) <= 100_000 and len(pages) >= 5 * 4
        await replay(app, await runs[0].history())


async def test_a_row_that_is_missing_from_a_paged_history_stalls_its_run(app, stack):
    [id] = await asleep(app, 1, 8)
    await database_at(stack.store).query("DELETE FROM durabbit.events WHERE seq = 7")
    async with app.worker() as client:
        await (run := client.get(id)).signal(go)
        await becomes(run, "stalled")
        assert "events are missing" in (await run._locate_()).stall


async def test_the_cache_holds_no_more_bytes_than_its_bound(app, monkeypatch):
    monkeypatch.setattr(worker, "MAX_CACHED_BYTES", 200_000)
    async with app.worker() as client:
        runs = [await client.start(hoard, 2) for _ in range(6)]
        for run in runs:
            await reaches(run, "activity_completed", 2)
        workflows = worker_of(client).workflows
        await eventually(lambda: workflows.idle)
        assert 0 < sum(run.size for run in workflows._idle.values()) == workflows._cached_bytes <= 200_000
        for run in runs:
            await run.signal(go)
            await run.result()
        await eventually(lambda: workflows.idle)
        assert workflows._cached_bytes == 0


async def test_a_heavy_inbox_is_taken_in_pages_and_no_query_overtakes_it(app):
    async with app.worker() as client:
        run = await client.start(collect)
        await run.signal(go)
    async with app.connect() as client:
        run = client.get(run.id)
        for _ in range(12):
            await run.signal(data, CHUNK)
    async with app.worker() as client:
        run = client.get(run.id)
        assert await run.query(received) == 12
        signals = [event for event in await run.history() if event.kind == "signal_received"]
        assert len({event.seen for event in signals}) >= 6


def test_a_timer_does_not_overtake_the_part_of_an_inbox_that_a_step_has_not_read():
    async def sleeper():
        await asyncio.sleep(5)

    run = Run(sleeper)
    run.feed()
    late = run.now + timedelta(seconds=10)
    *_, progress = run.execution.advance([], late, timers_until=late, more=True)
    assert progress.events == []
    *_, progress = run.execution.advance([], late, timers_until=late)
    assert progress.events[0].kind == "timer_fired"


async def test_a_run_that_drains_a_heavy_inbox_and_returns_leaves_no_signal_behind(app):
    @app.workflow
    async def drain() -> int:
        count = 0
        while count == 0 or data.pending:
            count += bool(await data.receive())
        return count

    async with app.connect() as client:
        run = await client.start(drain)
        for _ in range(12):
            await run.signal(data, CHUNK)
        async with app.worker():
            assert await run.result() == 12


async def test_pending_counts_all_of_a_heavy_inbox(app):
    @app.workflow
    async def one_batch() -> int:
        batch = [await data.receive() for _ in range(data.pending)]
        await measure("")
        return len(batch)

    async with app.connect() as client:
        run = await client.start(one_batch)
        for _ in range(12):
            await run.signal(data, CHUNK)
        async with app.worker():
            assert await run.result() == 12


async def test_no_activity_starts_in_a_run_whose_cancel_lies_behind_a_heavy_inbox(app):
    began = []

    @app.activity(local=True)
    async def work() -> None:
        began.append(None)

    @app.workflow
    async def works_on_each() -> None:
        while await data.receive():
            await work()

    async with app.worker() as client:
        await reaches(run := await client.start(works_on_each), "run_entered")
    async with app.connect() as client:
        run = client.get(run.id)
        for _ in range(8):
            await run.signal(data, CHUNK)
        await run.cancel()
        async with app.worker():
            await becomes(run, "cancelled")
    assert not began


async def test_a_run_that_holds_too_many_bytes_of_signals_takes_no_more(app, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNRECEIVED_BYTES", 60_000)
    async with app.worker() as client:
        run = await client.start(collect)
        for _ in range(2):
            await run.signal(data, CHUNK)
        assert await run.query(received) == 0
        with pytest.raises(durabbit.RunFull):
            await run.signal(data, CHUNK)


async def test_heavy_steps_are_committed_one_at_a_time_and_each_call_is_made_once(app, monkeypatch):
    monkeypatch.setattr(steps, "STEP_BYTES", 0)
    in_a_commit, commit = [], steps.Stepper._fill

    def note(stepper, filled, *args):
        commit(stepper, filled, *args)
        if filled.step.new_tasks:
            in_a_commit.append(sum("step" in run.seats for run in workflows._busy.values()))

    monkeypatch.setattr(steps.Stepper, "_fill", note)
    async with app.worker() as client:
        workflows = worker_of(client).workflows
        runs = await asyncio.gather(*(client.start(fan, 3) for _ in range(6)))
        assert [await run.result() for run in runs] == [3 * len(CHUNK)] * 6
        assert [(await kinds(run)).count("activity_scheduled") for run in runs] == [3] * 6
    assert set(in_a_commit) == {1}


@pytest.mark.parametrize(
    ("limit", "value", "why"),
    [("MAX_STEP_BYTES", 2**20, "its calls have passed 1 MiB"), ("MAX_TASKS", 50, "has made over 50 tasks")],
)
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_a_fan_out_that_would_exhaust_the_worker_is_stopped_early(
    embedded, monkeypatch, limit, value, why
):
    app, made = embedded.app(flows), set()

    @app.workflow
    async def huge() -> None:
        async def call(number):
            made.add(number)
            await measure(CHUNK)

        await asyncio.gather(*map(call, range(200)))

    with monkeypatch.context() as patch:
        patch.setattr(limits, limit, value)
        async with app.worker() as client:
            run = await client.start(huge)
            await becomes(run, "stalled")
            [finding] = await run.diagnose()
            assert why in finding.message and "test_heavy_runs.py" in finding.message
            assert "durabbit.batch" in finding.message and len(made) < 100
            assert await client.run(fan, 1) == len(CHUNK)
    async with app.worker() as client:
        await client.get(run.id).result()


async def test_a_step_ends_early_when_its_signals_have_made_it_heavy(embedded, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEP_BYTES", 200_000)
    monkeypatch.setattr(execution, "_FULL_STEP_BYTES", 100_000)
    app = embedded.app(flows)

    @app.workflow
    async def relay() -> int:
        calls = []
        for _ in range(10):
            await go.receive()
            calls.append(asyncio.create_task(measure(CHUNK)))
        return sum(await asyncio.gather(*calls))

    async with app.connect() as client:
        run = await client.start(relay)
        for _ in range(10):
            await run.signal(go)
        async with app.worker():
            assert await run.result() == 10 * len(CHUNK)


@pytest.mark.parametrize("refused", ["commit", "events"])
async def test_what_the_store_finds_too_large_stalls_its_own_run_and_is_no_outage(embedded, caplog, refused):
    app, tries = embedded.app(flows), []
    [id] = await asleep(app, 1, 4)
    async with app.worker() as client:
        store = client._connection_.store
        call = getattr(store, refused)

        async def refuse(first, *args):
            if refused == "events" or any(step.size > 100_000 for step in first):
                tries.append(first)
                raise TooLarge("it took too long")
            return await call(first, *args)

        setattr(store, refused, refuse)
        run = await client.start(fan, 4) if refused == "commit" else client.get(id)
        await run.signal(go)

        async def stall():
            return (await run._locate_()).stall

        assert "a step is too large: the store has given up" in await eventually(stall)
        assert await client.run(fan, 1) == len(CHUNK)
    assert len(tries) <= 2 and "waiting for the store" not in caplog.text


async def test_should_continue_as_new_and_diagnose_count_bytes_and_old_histories_replay(
    timeless, monkeypatch
):
    timeless.include(flows)

    @timeless.workflow
    async def until_advised() -> int:
        count = 0
        while count < 8 and not durabbit.workflow_info().should_continue_as_new:
            count += bool(await fetch())
        return count

    async with environment(timeless) as env:
        earlier = await env.start(until_advised)
        assert await earlier.result() == 8
        monkeypatch.setattr(limits, "CONTINUE_AS_NEW_BYTES", 100_000)
        run = await env.start(until_advised)
        assert await run.result() == 4
        [finding] = await run.diagnose()
        assert finding.kind == "large_history" and finding.evidence["bytes"] > 4 * len(CHUNK)
        await replay(timeless, await earlier.history())
        monkeypatch.undo()
        await replay(timeless, await run.history())


async def test_unreceived_signals_do_not_advise_a_run_to_continue_for_ever(timeless, monkeypatch):
    monkeypatch.setattr(limits, "CONTINUE_AS_NEW_BYTES", 100_000)

    @timeless.workflow
    async def deaf(ballast: str) -> bool:
        await go.receive()
        return durabbit.workflow_info().should_continue_as_new

    async with environment(timeless) as env:
        run = await env.start(deaf, 3 * CHUNK)
        for _ in range(5):
            await run.signal(data, CHUNK)
        await env.advance(1)
        await run.signal(go)
        assert await run.result() is False
