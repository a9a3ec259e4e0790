"""Whatever one activity, queue or run takes of a worker, the others keep moving."""

import asyncio
import threading

import pytest

from durabbit.worker.activities import slotless, slots
from durabbit.worker.system_tasks import SystemTask
from tests.support.harness import attempts, extra_queue, failure_in
from tests.support.waiting import eventually
from tests.support.workers import worker_of


def three_steps(app, queue="default"):
    @app.activity(queue=queue)
    async def quick() -> int:
        return 1

    @app.workflow
    async def urgent() -> int:
        return await quick() + await quick() + await quick()

    return urgent


@pytest.mark.parametrize("queue", ["default", "urgent"])
async def test_a_run_passes_a_backlog_that_frees_no_slot(stack, app, queue):
    permits, begun = asyncio.Semaphore(0), []

    @app.activity
    async def slow(number: int) -> None:
        begun.append(number)
        await permits.acquire()

    @app.workflow
    async def bulk(number: int) -> None:
        await slow(number)

    urgent = three_steps(app, queue)
    async with extra_queue(stack, "urgent"), app.worker(concurrency=25, grace=0) as client:
        await asyncio.gather(*(client.start(bulk, number) for number in range(150)))
        await eventually(lambda: len(begun) == 25 and worker_of(client).activities.fetcher.is_behind)
        for _ in range(25):
            permits.release()
        await eventually(lambda: len(begun) == 49)
        assert await client.run(urgent) == 3
        assert len(begun) == 49


async def test_slots_that_come_free_go_to_the_queues_in_turn(embedded):
    app, order, release = embedded.app(), [], asyncio.Event()

    @app.activity
    async def work(queue: str) -> None:
        await release.wait()
        order.append(queue)

    @app.workflow
    async def job(queue: str) -> None:
        await work.options(queue=queue)(queue)

    async with app.worker(concurrency=1, queues=["default", "other"]) as client:
        runs = [await client.start(job, queue) for queue in 60 * ["default"] + 30 * ["other"]]
        worker = worker_of(client)
        await eventually(lambda: worker.activities.fetcher.is_behind and worker.workflows.idle)
        release.set()
        await asyncio.gather(*(run.result() for run in runs))
    assert 23 <= order[:50].count("other") <= 27


@pytest.mark.parametrize("names", [1, 3])
async def test_under_a_backlog_begun_runs_finish_before_more_are_begun(embedded, names):
    app, under_way, peaks, release = embedded.app(), set(), [], asyncio.Event()

    async def work(number: int, step: int) -> None:
        await release.wait()
        (under_way.remove if step == 2 else under_way.add)(number)
        peaks.append(len(under_way))
        await asyncio.sleep(0.005)

    steps = [app.activity(name=f"step{each}")(work) for each in range(names)]

    @app.workflow
    async def job(number: int) -> None:
        for step in range(3):
            await steps[step % names](number, step)

    async with app.worker(concurrency=4) as client:
        runs = await asyncio.gather(*(client.start(job, number) for number in range(150)))
        worker = worker_of(client)
        await eventually(lambda: worker.activities.fetcher.is_behind and worker.workflows.idle)
        release.set()
        await asyncio.gather(*(run.result() for run in runs))
    assert max(peaks) < 50


async def test_large_arguments_are_claimed_only_as_they_fit_and_small_ones_pass(app, monkeypatch):
    running, peaks, release = set(), [], asyncio.Event()
    monkeypatch.setattr(slots, "MOST_BYTES", 50_000)
    monkeypatch.setattr(slots, "ROUTE_BYTES", 5_000)

    @app.activity
    async def digest(number: int, text: str) -> None:
        running.add(number)
        peaks.append(len(running))
        await release.wait()
        running.remove(number)

    @app.workflow
    async def wide() -> None:
        await asyncio.gather(*(digest(number, 10_000 * "x") for number in range(30)))

    urgent = three_steps(app)
    async with app.worker() as client:
        run = await client.start(wide)
        await eventually(lambda: len(running) >= 4)
        assert await client.run(urgent) == 3
        release.set()
        await run.result()
    assert (len(peaks), max(peaks)) == (30, 5)


async def test_results_that_wait_to_be_recorded_hold_back_their_activity(embedded, monkeypatch):
    app, made, recording = embedded.app(), [], asyncio.Event()
    monkeypatch.setattr(slots, "MOST_BYTES", 50_000)
    monkeypatch.setattr(slots, "ROUTE_BYTES", 5_000)

    @app.activity
    async def render(number: int) -> str:
        made.append(number)
        return 10_000 * "x"

    @app.workflow
    async def wide() -> None:
        await asyncio.gather(*(render(number) for number in range(30)))

    async with app.worker(concurrency=1) as client:
        store, activities = client._connection_.store, worker_of(client).activities

        def held_up(write):
            async def wait_and_write(items):
                if made:
                    await recording.wait()
                return await write(items)

            return wait_and_write

        store.commit, store.settle = held_up(store.commit), held_up(store.settle)
        run = await client.start(wide)
        await eventually(lambda: activities.fetcher._is_paused)
        assert len(made) <= 6
        recording.set()
        await run.result()
    assert sorted(made) == list(range(30))


async def test_one_runs_system_tasks_are_bounded_and_do_not_hold_up_anothers(app, monkeypatch):
    in_hand, release, execute = [], asyncio.Event(), SystemTask.execute
    monkeypatch.setattr(slotless, "RUN_TASKS", 20)
    monkeypatch.setattr(slotless, "MOST_TASKS", 20)

    async def held_up(task):
        if task._spec.id == "wide":
            in_hand.append(task)
            await release.wait()
        return await execute(task)

    @app.workflow
    async def child() -> int:
        return 1

    @app.workflow
    async def parent(count: int) -> int:
        return sum(await asyncio.gather(*(child() for _ in range(count))))

    monkeypatch.setattr(SystemTask, "execute", held_up)
    async with app.worker() as client:
        wide = await client.start(parent.options(id="wide"), 100)
        await eventually(lambda: len(in_hand) >= 20)
        assert await client.run(parent, 1) == 1
        assert len(in_hand) == 20
        release.set()
        assert await wide.result() == 100


async def test_hung_threads_leave_their_slots_and_are_bounded_for_each_activity(
    embedded, monkeypatch, caplog
):
    app, release, begun = embedded.app(), threading.Event(), []
    monkeypatch.setattr(slots, "HUNG_SECONDS", 0.01)
    monkeypatch.setattr(slots, "_LEAST_HUNG", 3)

    @app.activity(timeout=0.05, cancel_timeout=0, retry=attempts(10))
    def hangs() -> None:
        begun.append(None)
        release.wait()

    @app.workflow
    async def bad() -> list:
        return await failure_in(hangs())

    urgent = three_steps(app)
    async with app.worker(concurrency=1) as client:
        run, own = await client.start(bad), worker_of(client).activities.slots
        try:
            await eventually(lambda: own.is_clogged)
            assert await client.run(urgent) == 3
            assert (len(begun), [claim.call.name for claim in own.hung]) == (3, 3 * ["hangs"])
        finally:
            release.set()
        assert await run.result() == ["returned", None]
        await eventually(lambda: own.free == 1 and not own.hung)
    assert "hangs was given up and still runs" in caplog.text
    assert "3 calls of hangs hang" in caplog.text
