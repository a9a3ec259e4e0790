"""A run is its history: caches, restarts and changed code."""

import asyncio
import gc
import logging
import threading
import time
import weakref
from datetime import timedelta

import pytest

import durabbit
from durabbit.worker.workflows import worker
from tests.support.harness import HOUR, events, pending
from tests.support.waiting import becomes, eventually, kinds, reaches
from tests.support.workers import worker_of

go = durabbit.Signal("go")


class Marker:
    """A local variable by which a test sees whether a run is in memory."""


@pytest.mark.parametrize("cache", [0, 1, 100])
async def test_the_size_of_the_cache_changes_nothing_but_the_number_of_replays(app, caplog, cache):
    ran, entries = [], []

    @app.activity
    async def echo(text: str) -> str:
        ran.append(text)
        return text

    @app.workflow
    async def job() -> list[str]:
        entries.append(1)
        drawn = [str(durabbit.uuid()), str(durabbit.random().random()), f"{durabbit.uuid()} {durabbit.now()}"]
        echoed = [await echo(drawn[0]), *await asyncio.gather(*map(echo, drawn[1:]))]
        durabbit.logger.warning("echoed")
        await asyncio.sleep(0.01)
        assert echoed == drawn
        return drawn

    async with app.worker(cache=cache) as client:
        results = await asyncio.gather(*(client.run(job) for _ in range(5)))
    assert sorted(ran) == sorted(text for result in results for text in result)
    assert len(set(ran)) == 15
    assert cache or len(entries) > 5  # How many depends on whether news comes during a commit.
    assert caplog.text.count("echoed") == 5


async def test_dropping_runs_from_memory_runs_no_cleanup_and_logs_nothing(app, caplog):
    cleaned, in_memory = [], weakref.WeakSet()

    @app.activity
    async def clean_up(number: int) -> None:
        cleaned.append(number)

    @app.workflow
    async def job(number: int) -> None:
        in_memory.add(marker := Marker())
        try:
            await asyncio.wait_for(go.receive(), HOUR)
        finally:
            await durabbit.detached(clean_up(number))
        del marker

    def loaded():
        gc.collect()
        return len(in_memory)

    gc.collect()  # What earlier tests left behind may have something to say.
    caplog.clear()
    async with app.connect() as client:
        async with app.worker(cache=3):
            runs = await asyncio.gather(*(client.start(job, number) for number in range(20)))
            for run in runs:
                await reaches(run, "timer_started")
            await eventually(lambda: loaded() <= 3)
        assert loaded() == 0
        for run in runs:
            assert await kinds(run) == ["run_started", "run_entered", "timer_started"]
        async with app.worker(cache=1):
            await asyncio.gather(*(run.signal(go) for run in runs))
            await asyncio.gather(*(run.result() for run in runs))
    assert sorted(cleaned) == list(range(20))
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == []


async def test_idle_runs_leave_memory_oldest_first_once_their_histories_are_too_large(embedded, monkeypatch):
    app, in_memory = embedded.app(), weakref.WeakValueDictionary()
    monkeypatch.setattr(worker, "MAX_CACHED_BYTES", 250_000)

    @app.workflow
    async def job(number: int, ballast: str) -> None:
        in_memory[number] = marker = Marker()
        await asyncio.sleep(HOUR, marker)

    async with app.worker() as client:
        for number in range(4):
            await reaches(await client.start(job, number, "x" * 100_000), "timer_started")
        await eventually(lambda: gc.collect() is not None and sorted(in_memory) == [2, 3])


async def test_timers_outlive_their_worker_and_never_fire_early(app):
    @app.workflow
    async def nap(seconds: float) -> float:
        began = durabbit.now()
        await asyncio.sleep(seconds)
        return (durabbit.now() - began) / timedelta(seconds=1)

    lengths = [0.001, 0.05, 0.2, 0.4, 0.6]
    async with app.connect() as client:
        began = time.monotonic()
        async with app.worker():
            month, *runs = [await client.start(nap, length) for length in (720 * HOUR, *lengths)]
            for run in (month, *runs):
                await reaches(run, "timer_started")
        async with app.worker(), app.worker():
            for run, length in zip(runs, lengths, strict=True):
                assert await run.result() >= length - 1e-6
                assert time.monotonic() - began >= length
                assert len(await events(run, "timer_fired")) == 1
        assert (await kinds(month))[-1] == "timer_started"


def shop(stack, ledger, body):
    app = stack.app()

    @app.activity
    async def reserve() -> None:
        ledger.write("reserve")

    @app.activity
    async def charge() -> None:
        ledger.write("charge")

    @app.workflow
    async def order() -> str:
        await body(reserve, charge)
        await go.receive()
        return "shipped"

    @app.workflow
    async def other() -> str:
        return "fine"

    return app


async def original(reserve, charge):
    await reserve()
    await charge()


async def swapped(reserve, charge):
    await charge()
    await reserve()


async def raising(reserve, charge):
    await reserve()
    raise KeyError("typo")


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (swapped, ["event 2", "activity_scheduled 'reserve'", "activity_scheduled 'charge'"]),
        (raising, ["event 4", "activity_scheduled 'charge'", "KeyError"]),
    ],
)
async def test_changed_code_stalls_its_run_until_matching_code_is_deployed(stack, ledger, changed, words):
    async with shop(stack, ledger, original).connect() as client:
        async with shop(stack, ledger, original).worker():
            run = await client.start("order")
            await reaches(run, "activity_completed", 2)
        history = await kinds(run)

        async with shop(stack, ledger, changed).worker():
            await run.signal(go)
            error = (await becomes(run, "stalled")).error
            assert [word for word in [*words, "test_replay.py"] if word not in error] == []
            assert await client.run("other") == "fine"
        assert await kinds(run) == [*history, "signal_received"]

        async with shop(stack, ledger, original).worker():
            assert await run.result() == "shipped"
        assert (await run.describe()).error is None
    assert ledger.lines() == ["reserve", "charge"]


async def test_io_a_thread_or_an_endless_step_stalls_only_its_own_run(app, tmp_path):
    path = str(tmp_path / "written")

    @app.workflow
    async def job(sin: str) -> str:
        if sin == "open":
            open(path, "w").close()
        if sin == "Thread.start":
            threading.Thread(target=print).start()
        while sin == "without waiting":
            pass
        return sin

    async with app.worker(step_timeout=0.3) as client:
        for sin in ("open", "Thread.start", "without waiting"):
            run = await client.start(job, sin)
            error = (await becomes(run, "stalled")).error
            assert sin in error
            assert "test_replay.py" in error
            assert await kinds(run) == ["run_started"]
            await run.terminate()
        assert await client.run(job, "none") == "none"
    assert not (tmp_path / "written").exists()


async def test_a_result_that_a_refused_step_has_seen_is_stored_as_unseen(embedded):
    app, finish, stop = embedded.app(), asyncio.Event(), durabbit.Signal("stop")

    @app.activity(cancel="abandon")
    async def slow() -> None:
        await finish.wait()

    @app.workflow
    async def impatient() -> None:
        task = asyncio.create_task(slow())
        await stop.receive()
        task.cancel()

    async with app.worker() as client:
        run = await client.start(impatient)
        await pending(run, "running")
        await run.pause()  # The store refuses the step that takes the result.
        await run.signal(stop)
        await eventually(lambda: worker_of(client).workflows.idle)
        finish.set()
        await reaches(run, "activity_completed")
        await run.resume()
        await run.result()
        assert [event.seen for event in await events(run, "activity_completed")] == [None]
        await durabbit.testing.replay(app, await run.history())
