"""Calls that several processes make at once."""

import asyncio
from collections import Counter

from durabbit.ports.store import Lease, Requeue, Settlement, Store
from durabbit.testing.contracts.rows import (
    APP,
    FUTURE,
    HOME,
    HOUR,
    PAST,
    WORK,
    claim,
    due_of,
    finish,
    inbox,
    loaded,
    new_run,
    new_task,
    post,
    request_cancel,
    run_of,
    start,
    start_with,
    step_after,
    tasks_of,
    terminate,
)

_IDS = [f"r{n}" for n in range(10)]


def _turned(n: int) -> list[str]:
    """The ids in another order for each caller, which invites a deadlock."""
    return (_IDS[n:] + _IDS[:n])[:: -1 if n % 2 else 1]


class RaceCases:
    """The store contract's tests of calls that race."""

    async def test_concurrent_starts_make_one_run_of_each_id(self, rivals: list[Store]) -> None:
        calls = [[new_run(f"{id}-{n}", id=id) for id in _turned(n)] for n in range(len(rivals))]
        answers = await asyncio.gather(
            *(store.start(runs) for store, runs in zip(rivals, calls, strict=True))
        )
        made = [
            run.id
            for runs, oks in zip(calls, answers, strict=True)
            for run, ok in zip(runs, oks, strict=True)
            if ok
        ]
        assert sorted(made) == _IDS

    async def test_one_of_concurrent_steps_wins(self, store: Store, rivals: list[Store]) -> None:
        await start(store, *_IDS)
        runs = {id: await run_of(store, id) for id in _IDS}

        async def wins(n: int) -> list[tuple[str, list[bytes]]]:
            steps = [step_after(runs[id], events=[b"%d" % n]) for id in _turned(n)]
            changes = await rivals[n].commit(steps)
            return [(step.run_id, step.events) for step, won in zip(steps, changes, strict=True) if won]

        won = [each for some in await asyncio.gather(*map(wins, range(len(rivals)))) for each in some]
        assert sorted(won) == [(id, (await loaded(store, id, 1)).events) for id in _IDS]

    async def test_concurrent_claims_give_each_row_one_holder(
        self, store: Store, rivals: list[Store]
    ) -> None:
        await start(store, *_IDS)
        await start_with(store, *map(new_task, _IDS))
        runs = await asyncio.gather(*(s.claim_runs(_turned(n), f"w{n}", HOUR) for n, s in enumerate(rivals)))
        tasks = await asyncio.gather(*(claim(s, *_turned(n), holder=f"w{n}") for n, s in enumerate(rivals)))
        assert sorted(id for some in runs for id in some) == _IDS
        assert sorted(id for some in tasks for id in some) == _IDS

    async def test_concurrent_posts_respect_the_room(self, store: Store, rivals: list[Store]) -> None:
        await start(store, "r", capacity=5)
        answers = await asyncio.gather(*(post(rival, "r") for rival in rivals * 3))
        assert Counter(answers) == {"posted": 5, "full": len(answers) - 5}
        assert len(await inbox(store, "r")) == 5

    async def test_concurrent_posts_with_one_key_are_duplicates(
        self, store: Store, rivals: list[Store]
    ) -> None:
        await start(store, *_IDS, capacity=1)
        for id in _IDS:
            answers = await asyncio.gather(*(post(rival, id, key="k") for rival in rivals))
            assert Counter(answers) == {"posted": 1, "duplicate": len(rivals) - 1}

    async def test_concurrent_endings_each_take_effect_once(self, store: Store, rivals: list[Store]) -> None:
        await start_with(store, new_task("a", holder="ada"))
        settlement = Settlement("r", Lease("a", 1), b"result")
        settled = await asyncio.gather(*(rival.settle([settlement]) for rival in rivals))
        cancelled = await asyncio.gather(*(request_cancel(rival, "r") for rival in rivals))
        terminated = await asyncio.gather(*(terminate(rival, "r") for rival in rivals))
        assert (settled.count([True]), sum(map(bool, cancelled)), sum(map(bool, terminated))) == (1, 1, 1)
        assert await inbox(store, "r") == [b"result", b"cancel", b"terminated"]

    async def test_concurrent_prunes_count_each_run_once(self, store: Store, rivals: list[Store]) -> None:
        await start(store, *_IDS)
        for id in _IDS:
            await finish(store, id)
        assert sum(await asyncio.gather(*(rival.prune(APP, FUTURE, 99) for rival in rivals))) == len(_IDS)

    async def test_a_post_that_races_a_step_leaves_the_run_due(
        self, store: Store, rivals: list[Store]
    ) -> None:
        await start(store, *_IDS, holder="ada")
        for id in _IDS:
            await asyncio.gather(store.commit([step_after(await run_of(store, id))]), post(rivals[0], id))
            assert await due_of(store, id) is not None

    async def test_no_queued_task_outlives_a_racing_terminate(
        self, store: Store, rivals: list[Store]
    ) -> None:
        for id in _IDS:
            await start_with(store, new_task(f"{id}-held", holder="ada"), run_id=id)
            await asyncio.gather(
                rivals[0].commit([step_after(await run_of(store, id), new_tasks=[new_task(f"{id}-new")])]),
                rivals[1].settle([Settlement(id, Lease(f"{id}-held", 1), requeue=Requeue(WORK, PAST, None))]),
                terminate(rivals[2], id),
            )
            assert {id: task.route for id, task in (await tasks_of(store, id)).items()} == {
                f"{id}-close": HOME
            }

    async def test_a_renewal_that_races_another_call_has_stored_what_it_reports(
        self, store: Store, rivals: list[Store]
    ) -> None:
        await start_with(store, *(new_task(id, holder="ada") for id in _IDS))
        plain = [Lease(id, 1) for id in _IDS]
        for n in range(20):
            heartbeat, lease = b"%d" % n, (n + 2) * HOUR
            cancelling = step_after(await run_of(store, "r"), cancel_tasks=_IDS)
            *_, renewed = await asyncio.gather(
                rivals[0].commit([cancelling]),
                rivals[1].renew(plain, lease),
                rivals[2].renew([Lease(id, 1, heartbeat) for id in _IDS], lease),
            )
            assert sorted(renewal.task_id for renewal in renewed) == _IDS
            assert {task.heartbeat for task in await store.tasks("r")} == {heartbeat}

    async def test_a_lost_lease_is_renewed_or_taken_over_and_never_both(
        self, store: Store, rivals: list[Store]
    ) -> None:
        await start_with(store, *(new_task(id, holder="ada", due=PAST) for id in _IDS))
        for id in _IDS:
            taken, renewed = await asyncio.gather(
                claim(rivals[0], id, holder="bob"), rivals[1].renew([Lease(id, 1)], HOUR)
            )
            assert len(taken) + len(renewed) == 1

    async def test_a_load_is_one_snapshot(self, store: Store, rivals: list[Store]) -> None:
        bodies = [b"%d" % n for n in range(20)]
        await start(store, "r", inbox=[(body, None) for body in bodies])

        async def move_to_history() -> None:
            while (got := await loaded(rivals[0], "r")).inbox:
                await rivals[0].commit([step_after(got.run, takes=1, events=got.inbox[:1])])

        async with asyncio.TaskGroup() as group:
            mover = group.create_task(move_to_history())
            while not mover.done():
                got = await loaded(store, "r", 1)
                assert got.events + got.inbox == bodies
                assert got.run.seq - 1 == got.run.taken == len(got.events)
