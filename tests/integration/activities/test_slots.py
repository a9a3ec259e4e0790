"""Slots, and the tasks and threads that attempts run in."""

import asyncio
import contextvars
import logging
import threading
from collections import Counter

import pytest

import durabbit
from durabbit.worker import agenda
from durabbit.worker.activities import fetcher, threads
from durabbit.worker.activities.executor import Executor
from durabbit.worker.activities.worker import ActivityWorker
from tests.support.harness import HOUR, attempts, ends_cancelled, failure_in
from tests.support.waiting import eventually
from tests.support.workers import worker_of

tenant = contextvars.ContextVar("tenant", default=None)


def idle_threads():
    return [thread for thread in threading.enumerate() if thread.name == "durabbit-idle"]


def calling(app, activity):
    @app.workflow
    async def job(name: str) -> object:
        return await failure_in(activity(name))

    return job


async def test_an_idle_thread_is_reused_with_a_clean_context(embedded, monkeypatch):
    app, used = embedded.app(), []
    monkeypatch.setattr(threads, "IDLE_SECONDS", HOUR)

    @app.activity
    def work(name: str) -> list[str | None]:
        used.append(threading.current_thread())
        inherited = tenant.get()
        tenant.set(name)
        return [inherited, durabbit.activity_info().id, threading.current_thread().name]

    job = calling(app, work)
    async with app.worker() as client:
        for name in "abc":
            result = await client.run(job.options(id=name), name)
            assert result == ["returned", [None, name, "durabbit-work"]]
            await eventually(idle_threads)
    assert len(set(used)) == 1
    await eventually(lambda: not used[0].is_alive())


async def test_a_thread_ends_after_an_attempt_that_raised_or_was_stopped(embedded, ledger, monkeypatch):
    app, used, release = embedded.app(), {}, threading.Event()
    monkeypatch.setattr(threads, "IDLE_SECONDS", HOUR)

    @app.activity(cancel_timeout=0, retry=None)
    def work(name: str) -> None:
        used[name] = threading.current_thread()
        ledger.write(name)
        if name == "hangs":
            release.wait()
        elif name == "raises":
            raise ValueError

    job = calling(app, work)
    async with app.worker() as client:
        hung = await client.start(job, "hangs")
        await ledger.shows("hangs")
        await hung.cancel()
        await ends_cancelled(hung)
        assert await client.run(job, "raises") == ["ValueError", 1]
        assert await client.run(job, "returns") == ["returned", None]
        release.set()
        await eventually(lambda: not used["hangs"].is_alive() and not used["raises"].is_alive())
        assert len(set(used.values())) == 3
        await eventually(lambda: idle_threads() == [used["returns"]])


async def test_threads_that_time_out_while_work_comes_lose_none_of_it(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0)
    pool, done = threads.Threads(), []
    for number in range(500):
        pool.run("durabbit-work", lambda number=number: done.append(number) or True)
    await eventually(lambda: sorted(done) == list(range(500)))
    await eventually(lambda: not idle_threads())


async def test_an_attempt_that_gets_no_thread_is_retried(embedded, monkeypatch):
    app, start, refusals = embedded.app(), threading.Thread.start, [RuntimeError("can't start new thread")]

    def start_or_refuse(thread):
        if thread.name == "durabbit-work" and refusals:
            raise refusals.pop()
        start(thread)

    @app.activity(retry=attempts(2))
    def work(name: str) -> int:
        return durabbit.activity_info().attempt

    job = calling(app, work)
    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    async with app.worker(concurrency=1) as client:
        assert await client.run(job, "") == ["returned", 2]


@pytest.mark.parametrize(
    ("owner", "method", "local"),
    [
        (ActivityWorker, "issue", True),
        (Executor, "start", True),
        (Executor, "start", False),
        (Executor, "finish", False),
        (ActivityWorker, "_record", False),
    ],
)
async def test_a_fault_in_the_worker_leaks_no_slot(embedded, monkeypatch, caplog, owner, method, local):
    app, original, faults = embedded.app(), getattr(owner, method), [ZeroDivisionError()]

    def fail_once(*args, **kwargs):
        if faults:
            raise faults.pop()
        return original(*args, **kwargs)

    @app.activity(retry=attempts(2), local=local)
    async def work(name: str) -> None:
        raise ValueError

    job = calling(app, work)
    monkeypatch.setattr(owner, method, fail_once)
    async with app.worker(concurrency=1, lease=0.3) as client:
        assert await client.run(job, "") == ["ValueError", 2]
        await eventually(lambda: worker_of(client).activities.free_slots == 1)
    [logged] = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert logged.exc_info[0] is ZeroDivisionError
    caplog.clear()


async def test_an_ordinary_attempt_costs_one_task(embedded):
    app, release, started = embedded.app(), asyncio.Event(), []

    @app.activity
    async def work(name: str) -> None:
        started.append(name)
        await release.wait()

    @app.workflow
    async def wide() -> None:
        await asyncio.gather(*(work(str(number)) for number in range(50)))

    async with app.worker() as client:
        before = len(asyncio.all_tasks())
        run = await client.start(wide)
        await eventually(lambda: len(started) == 50)
        await eventually(lambda: len(asyncio.all_tasks()) <= before + 50)
        release.set()
        await run.result()


async def test_a_full_worker_gives_its_messages_back_and_later_finds_what_it_missed(embedded, monkeypatch):
    app, release = embedded.app(), asyncio.Event()
    monkeypatch.setattr(agenda, "PERIOD", HOUR)
    monkeypatch.setattr(fetcher, "HOLD_SECONDS", HOUR)  # As if slots kept coming free.

    @app.activity
    async def work(name: str) -> None:
        await release.wait()

    job = calling(app, work)
    async with app.worker(concurrency=1) as client:
        runs = [await client.start(job, name) for name in "abcde"]
        worker = worker_of(client)
        await eventually(lambda: worker.activities.fetcher._is_paused and worker.workflows.idle)
        await eventually(lambda: not client._connection_.notifier.outbox.busy)
        worker.activities.fetcher.take_swept([], more=False)  # What its first sweep may have found.
        release.set()
        assert [await run.result() for run in runs] == 5 * [["returned", None]]


async def test_two_workers_share_a_burst_of_slow_activities(app):
    served, release = Counter(), asyncio.Event()

    @app.activity
    async def work(name: str) -> None:
        served[durabbit.activity_info().client] += 1
        await release.wait()
        await asyncio.sleep(0.2)

    job = calling(app, work)
    async with app.worker(concurrency=10) as one, app.worker(concurrency=10):
        runs = await asyncio.gather(*(one.start(job, str(number)) for number in range(200)))
        await eventually(lambda: list(served.values()) == [10, 10])
        release.set()
        await asyncio.gather(*(run.result() for run in runs))
    assert sum(served.values()) == 200
    assert all(80 <= count <= 120 for count in served.values()), served
