"""Claiming, renewing, settling and expiring tasks."""

from durabbit.ports.store import Due, Lease, Renewal, Requeue, Settlement, Store
from durabbit.testing.contracts.rows import (
    APP,
    ELSEWHERE,
    FUTURE,
    HOME,
    HOUR,
    NEVER,
    PAST,
    WORK,
    advance,
    claim,
    due_of,
    finish,
    inbox,
    is_now,
    new_task,
    request_cancel,
    set_paused,
    start_with,
    tasks_of,
)

_RETRY = Requeue(ELSEWHERE, FUTURE + 1, b"attempt 2", FUTURE + 2)


class TaskCases:
    """The store contract's tests of tasks."""

    async def test_a_new_task_is_claimed_before_it_is_due_and_only_on_its_route(self, store: Store) -> None:
        await start_with(store, new_task("a"), new_task("foreign", route=ELSEWHERE), new_task("unasked"))
        [task] = await store.claim_tasks(["a", "foreign", "absent", "a"], [WORK], "ada", HOUR)
        assert (task.id, task.fence, task.holder, task.lost) == ("a", 1, "ada", False)
        assert await is_now(store, task.due, later=HOUR)
        assert (await tasks_of(store))["a"] == task

    async def test_a_held_task_is_claimed_again_only_when_its_lease_has_ended(self, store: Store) -> None:
        await start_with(store, new_task("a"))
        await claim(store, "a", lease=0)
        task = (await claim(store, "a", holder="bob"))["a"]
        assert (task.fence, task.holder, task.lost) == (2, "bob", True)
        assert await claim(store, "a", holder="bob") == {}

    async def test_a_requeued_task_is_claimed_only_when_it_is_due(self, store: Store) -> None:
        await start_with(store, new_task("due", holder="ada"), new_task("early", holder="ada"))
        for id, due in [("due", PAST), ("early", FUTURE)]:
            await store.settle([Settlement("r", Lease(id, 1), requeue=Requeue(WORK, due, None))])
        [task] = (await claim(store, "due", "early")).values()
        assert (task.id, task.fence, task.lost) == ("due", 2, False)

    async def test_the_tasks_of_a_paused_run_wait(self, store: Store) -> None:
        await start_with(store, new_task("a"))
        await set_paused(store, "r", True, b"pause")
        assert (await store.due_tasks([WORK], NEVER, 10), await claim(store, "a")) == ([], {})
        await set_paused(store, "r", False, b"resume")
        assert list(await claim(store, "a")) == ["a"]

    async def test_an_exposed_task_is_cancelled_with_its_run(self, store: Store) -> None:
        await start_with(
            store, *(new_task(id, cancel_with_run=id != "shielded") for id in ("a", "b", "shielded"))
        )
        assert not (await claim(store, "a"))["a"].cancelled
        await request_cancel(store, "r")
        claimed = await claim(store, "b", "shielded")
        assert {id: (task.cancelled, task.run_cancel) for id, task in claimed.items()} == {
            "b": (True, b"cancel"),
            "shielded": (False, b"cancel"),
        }
        assert await store.renew([Lease("a", 1)], HOUR) == [Renewal("a", True, b"cancel")]
        assert await store.renew([Lease("shielded", 1)], HOUR) == [Renewal("shielded", False, b"cancel")]

    async def test_only_the_latest_lease_is_renewed(self, store: Store) -> None:
        lapsed = [new_task(id, holder="ada", due=PAST) for id in ("kept", "lost")]
        await start_with(store, *lapsed, new_task("queued"))
        taken = (await claim(store, "lost", holder="bob"))["lost"]
        leases = [Lease("lost", 1, b"stale"), Lease("kept", 1), Lease("queued", 0), Lease("absent", 1)]
        assert await store.renew(leases, 2 * HOUR) == [Renewal("kept", False, None)]
        tasks = await tasks_of(store)
        assert await is_now(store, tasks["kept"].due, later=2 * HOUR)
        assert (tasks["lost"].due, tasks["lost"].heartbeat, tasks["queued"].due) == (taken.due, None, FUTURE)

    async def test_a_renewal_reports_a_task_that_a_step_cancelled(self, store: Store) -> None:
        await start_with(store, new_task("a", holder="ada"))
        await advance(store, "r", cancel_tasks=["a"])
        assert await store.renew([Lease("a", 1)], HOUR) == [Renewal("a", True, None)]

    async def test_the_last_heartbeat_is_kept(self, store: Store) -> None:
        await start_with(store, new_task("a", holder="ada"), new_task("b", holder="ada"))
        await store.renew([Lease("b", 1, b"b1"), Lease("a", 1, b"a1")], HOUR)
        await store.renew([Lease("a", 1)], HOUR)
        await store.settle(
            [Settlement("r", each, requeue=_RETRY) for each in (Lease("a", 1), Lease("b", 1, b"b2"))]
        )
        assert {id: task.heartbeat for id, task in (await tasks_of(store)).items()} == {
            "a": b"a1",
            "b": b"b2",
        }

    async def test_settlements_of_one_run_post_in_order_and_fail_alone(self, store: Store) -> None:
        await start_with(store, *(new_task(id, holder="ada") for id in "abcd"))
        settlements = [
            Settlement("r", Lease("c", 1), b"c", wake=PAST + 2),
            Settlement("r", Lease("b", 0), b"stale", wake=PAST, requeue=_RETRY),
            Settlement("r", Lease("d", 1)),
            Settlement("r", Lease("a", 1), b"a", wake=PAST + 1),
        ]
        before = (await tasks_of(store))["b"]
        assert await store.settle(settlements) == [True, False, True, True]
        assert await store.settle(settlements) == [False] * 4
        assert (await inbox(store, "r"), await due_of(store, "r")) == ([b"c", b"a"], PAST + 1)
        assert await store.tasks("r") == [before]

    async def test_a_requeue_releases_the_task_and_ends_its_lease(self, store: Store) -> None:
        await start_with(store, new_task("a", holder="ada"))
        settlement = Settlement("r", Lease("a", 1), b"failed", requeue=_RETRY)
        assert [await store.settle([settlement]) for _ in range(2)] == [[True], [False]]
        [task] = await store.tasks("r")
        assert (task.holder, Requeue(task.route, task.due, task.progress, task.expires)) == (None, _RETRY)
        assert (await inbox(store, "r"), await due_of(store, "r")) == ([b"failed"], None)
        assert await store.renew([Lease("a", 1)], HOUR) == []

    async def test_a_requeued_task_that_was_cancelled_stays_with_its_run(self, store: Store) -> None:
        await start_with(store, new_task("a", holder="ada"))
        await advance(store, "r", cancel_tasks=["a"])
        assert await store.settle([Settlement("r", Lease("a", 1), requeue=_RETRY)]) == [True]
        [task] = await store.tasks("r")
        assert (task.route, task.holder, task.cancelled) == (HOME, None, True)
        assert await is_now(store, task.due)

    async def test_a_closed_run_takes_no_event_and_keeps_only_errands(self, store: Store) -> None:
        await start_with(store, new_task("a", holder="ada"), new_task("system", holder="ada", system=True))
        await finish(store, "r")
        settlements = [Settlement("r", Lease(id, 1), b"late", PAST, _RETRY) for id in ("a", "system")]
        assert await store.settle(settlements) == [True, True]
        assert (await inbox(store, "r"), await due_of(store, "r")) == ([], None)
        assert list(await tasks_of(store)) == ["system"]

    async def test_an_errand_is_served_after_its_run_is_deleted(self, store: Store) -> None:
        await start_with(store, new_task("a", system=True))
        await finish(store, "r")
        await store.delete(["r"])
        assert await store.due_tasks([WORK], NEVER, 10) == [Due("a", WORK, FUTURE)]
        assert list(await claim(store, "a")) == ["a"]
        assert await store.renew([Lease("a", 1)], HOUR) == [Renewal("a", False, None)]
        assert await store.settle([Settlement("r", Lease("a", 1), b"done")]) == [True]
        assert await store.tasks("r") == []

    async def test_due_tasks_come_earliest_first_across_routes(self, store: Store) -> None:
        rows = [("a", WORK, 3), ("b", HOME, 2), ("c", WORK, 1), ("d", ELSEWHERE, 0)]
        await start_with(store, *(new_task(id, route=route, due=PAST + due) for id, route, due in rows))
        expected = [Due("c", WORK, PAST + 1), Due("b", HOME, PAST + 2), Due("a", WORK, PAST + 3)]
        assert await store.due_tasks([HOME, WORK], NEVER, 10) == expected
        assert await store.due_tasks([HOME, WORK], PAST + 2, 10) == expected[:2]
        assert await store.due_tasks([HOME, WORK], NEVER, 2) == expected[:2]

    async def test_an_expired_task_moves_to_its_run_unless_a_lease_runs(self, store: Store) -> None:
        assert await store.expire_tasks(APP) is None
        await start_with(
            store,
            new_task("queued", expires=PAST),
            new_task("lapsed", expires=PAST, holder="ada", due=PAST),
            new_task("running", expires=PAST, holder="ada"),
            new_task("next", expires=FUTURE),
            new_task("later", expires=FUTURE + 1),
        )
        await store.expire_tasks("other")
        assert await store.due_tasks([HOME], NEVER, 10) == []
        assert await store.expire_tasks(APP) == FUTURE
        moved = await store.due_tasks([HOME], NEVER, 10)
        assert {row.id: await is_now(store, row.due) for row in moved} == {"queued": True, "lapsed": True}
