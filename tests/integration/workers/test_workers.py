"""Workers in the user's process: queues, sharing, lifespans and stopping."""

import asyncio
import contextlib
import threading
from collections import Counter
from dataclasses import dataclass

import pytest

import durabbit
from tests.support.harness import HOUR, attempts, extra_queue, failure_in, forever, pending
from tests.support.waiting import eventually, kinds
from tests.support.workers import worker_of


@dataclass
class Host:
    name: str


def name_hosts(app, ledger, names):
    """Gives each worker that opens the next name, as a resource."""
    names = iter(names)

    @app.lifespan
    async def host():
        ledger.write(f"{(name := next(names))} opened")
        try:
            yield Host(name)
        finally:
            ledger.write(f"{name} closed")


def host_name():
    return durabbit.activity_info().resource(Host).name


async def test_a_task_goes_only_to_a_worker_of_its_queue(app, stack, ledger):
    name_hosts(app, ledger, ["plain", "special"])

    @app.activity(local=True)
    async def where() -> str:
        return host_name()

    @app.workflow
    async def job() -> list[str]:
        return [await where(), await where.options(queue="gpu")(), await where()]

    async with extra_queue(stack, "gpu"), app.worker() as client, app.worker(queues=["gpu"]):
        assert await client.run(job) == ["plain", "special", "plain"]
        assert await client.run(job.options(queue="gpu")) == ["plain", "special", "plain"]


async def test_slow_tasks_from_one_message_spread_over_the_workers(app, ledger):
    name_hosts(app, ledger, "abc")
    barrier = asyncio.Barrier(6)

    @app.activity
    async def meet() -> str:
        await barrier.wait()
        return host_name()

    @app.workflow
    async def job() -> list[str]:
        return sorted(await asyncio.gather(*(meet() for _ in range(12))))

    async with app.worker(concurrency=2) as client, app.worker(concurrency=2), app.worker(concurrency=2):
        assert await client.run(job) == list("aaaabbbbcccc")


async def test_two_workers_share_runs_and_do_each_piece_once(app):
    ran = Counter()

    @app.activity
    async def work(key: str) -> str:
        ran[key] += 1
        return key

    @app.workflow
    async def job(name: str) -> list[str]:
        done = []
        for stage in "123":
            done += await asyncio.gather(
                work(f"{name}.{stage}a"), work.options(local=True)(f"{name}.{stage}b")
            )
            await asyncio.sleep(0.001)
        return done

    names = [str(number) for number in range(20)]
    async with app.worker(concurrency=3) as one, app.worker(concurrency=3, cache=2) as other:
        results = await asyncio.gather(*((one, other)[int(name) % 2].run(job, name) for name in names))
    assert results == [[f"{name}.{stage}{half}" for stage in "123" for half in "ab"] for name in names]
    assert set(ran.values()) == {1}


async def test_more_tasks_than_a_sweep_or_a_message_holds_pass_through_few_slots(app):
    @app.activity
    async def echo(number: int) -> int:
        return number

    @app.workflow
    async def wide() -> list[int]:
        return await asyncio.gather(*map(echo, range(600)))

    async with app.worker(concurrency=20) as client:
        assert await client.run(wide) == list(range(600))


async def test_resources_reach_threads_and_a_missing_one_is_named(app, ledger):
    name_hosts(app, ledger, ["only"])

    @app.lifespan
    async def several():
        yield Counter(ready=1), threading.Event()

    @app.activity
    def in_thread() -> list:
        return [host_name(), durabbit.activity_info().resource(Counter)]

    @app.activity(retry=None)
    async def lacking() -> None:
        durabbit.activity_info().resource(float)

    @app.workflow
    async def job() -> None:
        assert await in_thread() == ["only", {"ready": 1}]
        await lacking()

    async with app.connect() as client:
        assert ledger.lines() == []
        async with app.worker():
            with pytest.raises(durabbit.WorkflowFailed, match=r"yielded a float.*Host, Counter, Event"):
                await client.run(job)
    assert ledger.lines() == ["only opened", "only closed"]


async def test_a_lifespan_that_fails_keeps_the_worker_from_starting(embedded, ledger):
    app = embedded.app()
    name_hosts(app, ledger, ["first"])

    @app.lifespan
    async def broken():
        raise OSError("no pool")
        yield

    with pytest.raises(OSError, match="no pool"):
        async with app.worker():
            ledger.write("started")
    assert ledger.lines() == ["first opened", "first closed"]


@pytest.mark.parametrize("local", [False, True], ids=["queued", "local"])
async def test_a_stopping_worker_hands_back_its_attempt_free_of_charge(app, ledger, local):
    name_hosts(app, ledger, ["old", "new"])

    @app.activity(retry=None, local=local)
    async def work() -> list:
        info = durabbit.activity_info()
        if host_name() == "old":
            try:
                info.heartbeat("halfway")
                ledger.write("started")
                await forever()
            finally:
                ledger.write(f"stopped: {info.token.reason}")
        return [info.attempt, info.last_heartbeat]

    @app.workflow
    async def job() -> list:
        return await work()

    async with app.connect() as client:
        async with app.worker(grace=0, lease=HOUR):
            run = await client.start(job)
            await ledger.shows("started")
        assert ledger.lines() == ["old opened", "started", "stopped: shutdown", "old closed"]
        await pending(run, "queued")
        async with app.worker():
            assert await run.result() == [1, "halfway"]
        assert (await kinds(run))[2:] == ["activity_scheduled", "activity_completed", "run_completed"]


async def test_a_thread_does_not_keep_a_stopping_worker(app, ledger):
    release = threading.Event()

    @app.activity(retry=None, cancel_timeout=HOUR)
    def work() -> None:
        ledger.write("started")
        release.wait()

    @app.workflow
    async def job() -> list:
        return await failure_in(work())

    async with app.connect() as client:
        async with app.worker(grace=0, lease=HOUR):
            run = await client.start(job)
            await ledger.shows("started")
        release.set()
        async with app.worker():
            assert await run.result() == ["returned", None]
    assert ledger.lines() == ["started"] * 2


async def test_cutting_the_grace_period_short_cancels_attempts_before_their_resources_close(
    app, ledger, caplog
):
    name_hosts(app, ledger, ["old"])
    caplog.set_level("INFO", "durabbit")

    @app.activity
    async def work() -> None:
        try:
            ledger.write("started")
            await forever()
        finally:
            ledger.write("unwound")

    @app.workflow
    async def job() -> None:
        await work()

    async def serve():
        async with app.worker(grace=HOUR) as client:
            await client.start(job)
            await ledger.shows("started")

    serving = asyncio.create_task(serve())
    await eventually(lambda: "stopping: 1 running" in caplog.text)
    serving.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await serving
    assert ledger.lines() == ["old opened", "started", "unwound", "old closed"]


@pytest.mark.parametrize("method", ["due_runs", "claim_tasks", "renew", "register"])
async def test_a_workers_loops_outlive_an_unexpected_error(embedded, monkeypatch, caplog, method):
    app, calls = embedded.app(), []
    monkeypatch.setattr("durabbit.ports.background.RESTART_SECONDS", 0.01)
    monkeypatch.setattr("durabbit.worker.agenda.PERIOD", 0.02)

    @app.activity
    async def work() -> None:
        await eventually(lambda: len(calls) > 1)

    @app.workflow
    async def job() -> None:
        await work()
        await asyncio.sleep(0.01)

    async with app.worker(lease=0.3, grace=0) as client:
        kind = type(client._connection_.store)  # Renewals have a store of their own.
        working = getattr(kind, method)

        async def fails_once(*args, **kwargs):
            calls.append(args)
            if len(calls) == 1:
                raise RuntimeError("disk I/O error")
            return await working(*args, **kwargs)

        monkeypatch.setattr(kind, method, fails_once)
        await client.run(job)
    assert "disk I/O error" in caplog.text
    caplog.clear()


async def test_a_signal_that_overtakes_the_answer_to_a_start(embedded):
    app, go = embedded.app(), durabbit.Signal("go")

    @app.workflow(id="run")
    async def waiter() -> str:
        await go.receive()
        return "done"

    async with app.worker() as client:
        connection, stored, stepping, adopted = client._connection_, *(asyncio.Event() for _ in range(3))
        start, claim_runs = connection.store.start, connection.store.claim_runs

        async def late_answer(runs):
            made = await start(runs)
            stored.set()
            await stepping.wait()
            return made

        async def slow_claim(*args):
            stepping.set()
            await adopted.wait()
            return await claim_runs(*args)

        connection.store.start, connection.store.claim_runs = late_answer, slow_claim
        starting = asyncio.create_task(client.start(waiter))
        await stored.wait()
        await client.get("run").signal(go)
        run = await starting
        adopted.set()
        assert await run.result() == "done"
        await eventually(lambda: worker_of(client).workflows.idle)
        assert await kinds(run) == ["run_started", "run_entered", "signal_received", "run_completed"]


async def test_a_claim_that_is_answered_after_its_task_was_done_starts_nothing(embedded, ledger):
    app, claimed, done = embedded.app(), asyncio.Event(), asyncio.Event()

    @app.activity(retry=attempts(2))
    async def charge() -> None:
        ledger.write(f"attempt {durabbit.activity_info().attempt}")

    @app.workflow
    async def order() -> None:
        await charge()

    async with app.worker(lease=0.2) as slow:
        store, activities = slow._connection_.store, worker_of(slow).activities
        claim_tasks = store.claim_tasks

        async def answered_late(*args, **kwargs):
            if won := await claim_tasks(*args, **kwargs):
                claimed.set()
                await done.wait()
            return won

        store.claim_tasks = answered_late
        activities.renewer._round = lambda store: asyncio.sleep(0)  # As if it were cut off.
        run = await slow.start(order)
        await claimed.wait()
        async with app.worker():
            await run.result()
        done.set()
        await eventually(lambda: activities.free_slots == 100)
    assert ledger.lines() == ["attempt 2"]


async def test_a_timer_sets_off_no_sweep_of_tasks_or_schedules(embedded, monkeypatch):
    app, swept = embedded.app(), []
    monkeypatch.setattr("durabbit.worker.agenda.PERIOD", HOUR)

    @app.workflow
    async def job() -> None:
        for _ in range(5):
            await asyncio.sleep(0.02)

    async with app.worker() as client:
        store = client._connection_.store

        def note(name, method):
            monkeypatch.setattr(store, name, lambda *args: swept.append(name) or method(*args))

        await client.run(job)  # The first sweeps are over after this.
        for name in ("due_runs", "due_tasks", "expire_tasks", "due_schedules"):
            note(name, getattr(store, name))
        await client.run(job)
    assert set(swept) == {"due_runs"}
