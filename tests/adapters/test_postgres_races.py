"""Each order of two calls on one run, with the second made while the first has not yet committed."""

import asyncio
import contextlib
import itertools
import random

import asyncpg
import pytest

from durabbit.ports.registry import store_for
from durabbit.ports.store import Lease, Post, Renewal, Requeue, Settlement, Step
from durabbit.testing.contracts import rows
from durabbit.testing.contracts.rows import FUTURE, HOME, HOUR, PAST, WORK, new_task
from tests.support.waiting import eventually

WAITERS = "SELECT count(*) FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"


def step(id, **changes):
    return Step(run_id=id, seq=1, taken=0, saw_cancel=False, events=[b"step"], **changes)


CALLS = {
    "step": lambda store, id: store.commit([step(id, new_tasks=[new_task(f"{id}/new")])]),
    "blind step": lambda store, id: store.commit(
        [step(id, skipped_inbox=True, ended=[Lease(f"{id}/held", 1)])]
    ),
    "cancelling step": lambda store, id: store.commit(
        [step(id, cancel_tasks=[f"{id}/held", f"{id}/queued"])]
    ),
    "closing step": lambda store, id: store.commit([step(id, status="completed", outcome=b"done")]),
    "post": lambda store, id: store.post([Post(id, b"signal", PAST, "k")]),
    "unbounded post": lambda store, id: store.post([Post(id, b"news", PAST, bounded=False)]),
    "cancel": rows.request_cancel,
    "terminate": rows.terminate,
    "claim": lambda store, id: store.claim_tasks([f"{id}/queued"], [WORK], "bob", HOUR),
    "take over": lambda store, id: store.claim_tasks([f"{id}/held"], [WORK], "bob", HOUR),
    "renew": lambda store, id: store.renew([Lease(f"{id}/held", 1, b"beat")], HOUR),
    "settle": lambda store, id: store.settle([Settlement(id, Lease(f"{id}/held", 1), b"result", PAST)]),
    "requeue": lambda store, id: store.settle(
        [Settlement(id, Lease(f"{id}/held", 1), b"failure", requeue=Requeue(WORK, FUTURE, None))]
    ),
}


@pytest.fixture
async def stores(postgres_url):
    opened = [store_for(f"{postgres_url}&deadlock_timeout=20ms") for _ in range(4)]
    for store in opened:
        await store.open()
    yield opened
    for store in opened:
        await store.close()


@contextlib.asynccontextmanager
async def uncommitted(store):
    """The store's calls commit only at the end of the block."""
    database = store._database
    async with database._connection() as connection, connection.transaction():
        database._connection = lambda: contextlib.nullcontext(connection)
        try:
            yield connection
        finally:
            del database._connection


async def prepare(store, id):
    await rows.start(store, id, capacity=1)
    tasks = [new_task(f"{id}/held", holder="ada", due=PAST), new_task(f"{id}/queued")]
    await store.commit([Step(run_id=id, seq=1, taken=0, saw_cancel=False, new_tasks=tasks)])


def summary(answer):
    """Without the times and ids, which differ between two runs."""
    if isinstance(answer, list):
        return [*map(summary, answer)]
    if hasattr(answer, "more"):
        return answer.more, sorted((id.partition("/")[2], holder) for id, holder in answer.cancelled)
    return getattr(answer, "fence", answer.cancelled if isinstance(answer, Renewal) else answer)


async def state(store, id):
    got, due = await rows.loaded(store, id), await rows.due_of(store, id)
    tasks = [
        (t.id.removeprefix(id), t.route, t.fence, t.holder, t.cancelled, t.heartbeat)
        for t in await store.tasks(id)
    ]
    return got.run.status, got.events, got.inbox, due is not None, tasks


async def test_overlapping_calls_act_as_if_one_came_after_the_other(stores):
    leader, follower, *_ = stores
    model = store_for("memory://serial")
    await model.open()
    for n, (first, second) in enumerate(itertools.product(CALLS, repeat=2)):
        if "step" not in first + second and not {"terminate", "renew"} & {first, second}:
            continue
        await prepare(leader, id := f"r{n}")
        async with uncommitted(leader) as connection:
            answers = [await CALLS[first](leader, id)]
            overlap = asyncio.ensure_future(CALLS[second](follower, id))
            while not overlap.done() and not await connection.fetchval(WAITERS):
                pass
        answers.append(await overlap)
        await prepare(model, id)
        expected = [await CALLS[first](model, id)]
        # A claim waits for no lock: it passes over a task that is being changed, and leaves it to a sweep.
        passed_over = second in ("claim", "take over") and not answers[1]
        expected.append([] if passed_over else await CALLS[second](model, id))
        assert (first, second, summary(answers)) == (first, second, summary(expected))
        assert (first, second, await state(leader, id)) == (first, second, await state(model, id))


@pytest.mark.parametrize("call", ["closing step", "settle", "terminate"])
async def test_a_call_that_is_picked_to_end_a_deadlock_is_made_again(stores, postgres_url, call):
    store = stores[0]
    await prepare(store, "r")
    other = await asyncpg.connect(f"{postgres_url}&deadlock_timeout=1h")
    # The call's own check for a deadlock comes once, so its wait must be the one that closes the circle.
    gate = await asyncpg.connect(postgres_url)
    async with other.transaction():
        await other.execute("SELECT FROM durabbit.tasks WHERE id = 'r/held' FOR UPDATE")
        async with gate.transaction():
            await gate.execute("SELECT FROM durabbit.runs FOR NO KEY UPDATE")
            victim = asyncio.ensure_future(CALLS[call](store, "r"))
            await eventually(lambda: gate.fetchval(WAITERS))
            crossing = asyncio.ensure_future(other.execute("LOCK durabbit.runs IN EXCLUSIVE MODE"))

            async def both_wait():
                return await gate.fetchval(WAITERS) == 2

            await eventually(both_wait)
        await crossing
    assert await victim not in (None, [None], [False])
    await asyncio.gather(other.close(), gate.close())


async def test_a_storm_of_batches_in_any_order_loses_nothing(stores):
    ids = [f"r{n}" for n in range(8)]
    await rows.start(stores[0], *ids)
    sent = {id: [] for id in ids}

    async def poster(store, name):
        shuffled = random.Random(name)
        for n in range(25):
            posts = [Post(id, f"{name}{n}".encode(), PAST) for id in shuffled.sample(ids, 5)]
            assert await store.post(posts) == ["posted"] * 5
            for post in posts:
                sent[post.run_id].append(post.body)

    async def work(store, name):
        shuffled = random.Random(name)
        for n in range(15):
            await store.watch(some := shuffled.sample(ids, 6), name)
            await store.claim_runs(some, name, HOUR)
            await store.commit(
                [
                    rows.step_after(
                        got.run,
                        takes=len(got.inbox),
                        events=[*got.inbox, b""],
                        new_tasks=[new_task(f"{got.run.run_id}/{name}{n}")],
                    )
                    for got in await store.load([(id, 0) for id in some])
                ]
            )
            due = [row.id for row in await store.due_tasks([HOME, WORK], FUTURE, 99)]
            tasks = await store.claim_tasks(shuffled.sample(due, len(due)), [WORK], name, HOUR)
            await store.renew([Lease(task.id, task.fence) for task in tasks], HOUR)
            ends = [Settlement(task.run_id, Lease(task.id, task.fence), task.id.encode()) for task in tasks]
            assert all(await store.settle(ends))
            for end in ends:
                sent[end.run_id].append(end.event)

    await asyncio.gather(
        *(job(s, f"{job.__name__}{n}-") for n, s in enumerate(stores) for job in (poster, work))
    )
    for id in ids:
        got = await rows.loaded(stores[0], id, 1)
        assert sorted(filter(None, got.events + got.inbox)) == sorted(sent[id])
