"""What is damaged, or is from a newer release, holds up its own run, says so, and is left as it was."""

import asyncio
import re

import pytest

import durabbit
from durabbit.connection.task_specs import TaskSpec
from durabbit.operations import large_values, taken_ids
from tests.support.waiting import becomes, eventually, reaches
from tests.support.workers import worker_of

go = durabbit.Signal("go")
item = durabbit.Signal("item", int)
flows = durabbit.App("flows")
QUICK = {"lease": 0.6}


@flows.activity(retry=None)
async def double(number: int) -> int:
    return 2 * number


@flows.workflow
async def waiter(number: int) -> int:
    await go.receive()
    return await double(number)


@flows.workflow
async def collector() -> list[int]:
    return [await item.receive() for _ in range(3)]


@flows.workflow
async def parent() -> int:
    return await waiter.options(id="child")(1)


def replacing(old, new):
    return lambda body: body.replace(old, new)


async def edit(tables, table, column, where, change):
    """Change the one row, and return a function that puts it back and checks that nobody else wrote it."""
    read = f"SELECT {column} FROM durabbit.{table} WHERE {where}"
    write = f"UPDATE durabbit.{table} SET {column} = $1 WHERE {where}"
    [(before,)] = await tables.query(read)
    after = change(before)
    assert after != before
    await tables.query(write, after)

    async def mend():
        assert await tables.query(read) == [(after,)]
        await tables.query(write, before)

    return mend


def of(run):
    return f"run_id = (SELECT run_id FROM durabbit.runs WHERE id = '{run.id}')"


DAMAGE = [
    ("events", "seq = 1", lambda body: body[:-9], "cannot be read"),
    ("events", "seq = 1", replacing(b'"python":"', b'"python":"\xff'), "cannot be read"),
    ("events", "seq = 0", replacing(b'"args":', b'"args":' + b"[" * 100_000), "cannot be read"),
    ("events", "seq = 1", replacing(b"run_entered", b"run_teleported"), "upgrade this process"),
    ("events", "seq = 0", replacing(b'"format":2', b'"format":99'), "format 99"),
    ("events", "seq = 0", replacing(b"run_started", b"run_paused"), "begins with run_paused"),
    ("events", "seq = 1", replacing(b'Z"', b'"'), "may be damaged"),
    ("inbox", "n = 1", lambda body: b"", "cannot be read"),
    ("inbox", "n = 1", replacing(b"signal_received", b"signal_beamed"), "upgrade this process"),
    ("inbox", "n = 1", replacing(b'Z"', b'"'), "may be damaged"),
]


async def test_a_damaged_history_or_inbox_stalls_its_run_alone(stack, tables, caplog):
    app = stack.app(flows)
    async with app.worker() as client:
        runs = [await client.start(waiter.options(timeout=3600), n) for n in range(2 * len(DAMAGE) + 1)]
        for run in runs:
            await reaches(run, "run_entered")
    async with app.connect() as client:
        for run in runs:
            await client.get(run.id).signal(go)
    gutted, damaged, sound = runs[0], runs[1::2], runs[2::2]
    await tables.query(f"UPDATE durabbit.events SET seq = -1 WHERE {of(gutted)} AND seq = 1")
    mends = [
        await edit(tables, table, "body", f"{of(run)} AND {where}", change)
        for run, (table, where, change, _) in zip(damaged, DAMAGE, strict=True)
    ]
    await tables.query("UPDATE durabbit.runs SET due = 0")  # One sweep finds all, so they share commits.
    async with app.worker() as client:
        assert [await client.get(run.id).result() for run in sound] == [2 * runs.index(run) for run in sound]
        for run, (*_, cause) in zip(damaged, DAMAGE, strict=True):
            assert cause in (await becomes(client.get(run.id), "stalled")).error
        assert "events are missing" in (await becomes(client.get(gutted.id), "stalled")).error
    await tables.query(f"UPDATE durabbit.events SET seq = 1 WHERE {of(gutted)} AND seq = -1")
    for mend in mends:
        await mend()
    caplog.clear()  # The errors that nobody foresaw were logged with their tracebacks.
    async with app.worker() as client:
        assert [await client.get(run.id).result() for run in runs] == [2 * n for n in range(len(runs))]


@pytest.mark.parametrize("lost", [1, 2, 3])
async def test_a_missing_inbox_row_stalls_its_run_and_doubles_no_signal(stack, tables, lost):
    app = stack.app(flows)
    async with app.connect() as client:
        run = await client.start(collector)
        for number in (1, 2, 3):
            await run.signal(item, number)
    row = f"{of(run)} AND n = {lost}"
    [saved] = await tables.query(f"SELECT run_id, n, body FROM durabbit.inbox WHERE {row}")
    await tables.query(f"DELETE FROM durabbit.inbox WHERE {row}")
    async with app.worker() as client:
        error = (await becomes(client.get(run.id), "stalled")).error
        assert "missing from table inbox" in error and "n 1 to 3" in error
        assert sum(error in finding.message for finding in await client.get(run.id).diagnose()) == 1
    await tables.query("INSERT INTO durabbit.inbox VALUES ($1, $2, $3)", *saved)
    async with app.worker() as client:
        assert await client.get(run.id).result() == [1, 2, 3]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("DELETE FROM durabbit.events WHERE seq >= 0", "missing from table events, which has 0 .* seq 0 to"),
        ("DELETE FROM durabbit.events WHERE seq = 1", "missing from table events"),
        ("DELETE FROM durabbit.events WHERE seq >= 2", "missing from table events, which has 2"),
        ("DELETE FROM durabbit.inbox", "missing from table inbox, which has 0 .* n 2 to 2"),
        ("UPDATE durabbit.events SET body = substr(body, 1, 9) WHERE seq = 1", "seq 1 in table events"),
        ("UPDATE durabbit.inbox SET body = substr(body, 1, 9)", "n 2 in table inbox"),
    ],
)
async def test_whoever_inspects_a_damaged_run_is_told_where(stack, tables, damage, cause):
    app = stack.app(flows)
    async with app.worker() as client:
        run = await client.start(collector)
        await run.signal(item, 1)
        await eventually(lambda: tables.query("SELECT 1 FROM durabbit.events WHERE seq = 2"))
    async with app.connect() as client:
        run = client.get(run.id)
        await run.signal(item, 2)
        await tables.query(damage)
        for earlier in (False, True):
            with pytest.raises(durabbit.UnreadableData, match=cause):
                await run.history(earlier=earlier)
        first, *_ = await run.diagnose()
        assert re.search(cause, first.message) and repr(run.id) in first.message


async def test_a_worker_that_remembers_more_than_the_store_replays_what_is_stored(stack, tables):
    async with stack.app(flows).worker() as client:
        run = await client.start(collector)
        await run.signal(item, 9)
        await eventually(lambda: tables.query("SELECT 1 FROM durabbit.events WHERE seq = 2"))
        await tables.query("DELETE FROM durabbit.events WHERE seq = 2")
        await tables.query("UPDATE durabbit.runs SET seq = 2")
        for number in (1, 2, 3):
            await run.signal(item, number)
        assert await run.result() == [1, 2, 3]


@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize(
    "damage", ["UPDATE durabbit.events SET body = substr(body, 1, 9)", "DELETE FROM durabbit.events"]
)
async def test_a_child_without_its_first_event_ends_and_its_parent_says_so(stack, tables, damage, deleted):
    async with stack.app(flows).worker() as client:
        run, child = await client.start(parent), client.get("child")
        await reaches(run, "child_started")
        await reaches(child, "run_entered")
        assert await run.diagnose() == []
        await tables.query(f"{damage} WHERE {of(child)}")
        await child.terminate()
        if deleted:
            await child.delete()
        [finding] = await eventually(run.diagnose)
        assert "child 'child' has closed without telling it" in finding.message

        await run.terminate()
        await run.reset()
        assert await run.diagnose() == []
        await reaches(run, "child_started", 2)
        await client.get("child").signal(go)
        assert await run.result() == 2


async def test_a_close_task_passes_over_a_damaged_outcome_but_not_over_a_newer_format(stack, tables):
    app = stack.app(flows)
    async with app.worker() as client:
        run = await client.start(parent)
        await reaches(run, "child_started")
    async with app.connect() as client:
        await (child := client.get("child")).terminate()
        newer = replacing(b'"format":2', b'"format":99')
        mend = await edit(tables, "events", "body", f"{of(child)} AND seq = 0", newer)
        with pytest.raises(durabbit.UnreadableData, match="format 99"):
            await child.delete()
        await mend()
        await edit(tables, "runs", "outcome", of(child), lambda body: b"?")
        await child.delete()
        await reaches(client.get(run.id), "child_closed")


async def test_a_run_whose_last_task_is_unreadable_is_deleted_and_its_parent_is_told(stack, tables):
    app = stack.app(flows)
    async with app.worker() as client:
        run = await client.start(parent)
        await reaches(run, "child_started")
    async with app.connect() as client:
        await (child := client.get("child")).terminate()
        await edit(tables, "tasks", "body", of(child), lambda body: b"?")
        await child.delete()
        await reaches(client.get(run.id), "child_closed")


async def test_a_run_with_a_damaged_history_can_be_terminated_listed_and_deleted(stack, tables):
    async with stack.app(flows).worker() as client:
        run, other = await client.start(waiter, 1), await client.start(waiter, 2)
        await reaches(run, "run_entered")
        await edit(tables, "events", "body", f"{of(run)} AND seq = 1", lambda body: b"?")
        await run.terminate()

        async def is_wound_up():
            return not await tables.query("SELECT id FROM durabbit.tasks")

        await eventually(is_wound_up)
        await edit(tables, "runs", "outcome", of(run), lambda body: b"?")
        errors = {info.id: info.error async for info in client.list()}
        assert "cannot be read" in errors[run.id]
        assert errors[other.id] is None
        await run.delete()
        assert [info.id async for info in client.list()] == [other.id]


@pytest.mark.parametrize("limit", [None, 1])
async def test_an_unreadable_task_blocks_no_line_and_is_charged_no_attempt(stack, tables, caplog, limit):
    async def job(number: int) -> int:
        return await (double.options(limit=limit) if limit else double)(number)

    app, without_activities = stack.app(flows), stack.app()
    workflow = app.workflow(job)
    without_activities.workflow(job)
    async with without_activities.worker() as client:
        runs = []
        for number in range(5):
            runs.append(run := await client.start(workflow.name, number))
            await reaches(run, "activity_scheduled")
    damage = [
        ("body", replacing(b'"version":1', b'"version":99'), "newer format 99"),
        ("body", replacing(b'"home":"', b'"home":"\xff'), "a task cannot be read"),
        ("progress", lambda body: b"{", "progress cannot be read"),
    ]
    mends = [
        await edit(tables, "tasks", column, of(run), change)
        for run, (column, change, _) in zip(runs, damage, strict=False)
    ]
    await tables.query("UPDATE durabbit.tasks SET due = due - 60")
    async with app.worker() as client:
        assert [await client.get(run.id).result() for run in runs[3:]] == [6, 8]
        for run, (*_, cause) in zip(runs, damage, strict=False):
            assert any(cause in note for note in (await client.get(run.id).describe()).notes)
            assert any(cause in str(finding) for finding in await client.get(run.id).diagnose())
            await eventually(lambda cause=cause: cause in caplog.text)
    for mend in mends:  # Not beside a worker, which puts a task back with the progress that it has read.
        await mend()
    await tables.query("UPDATE durabbit.tasks SET due = due - 3600")
    async with app.worker() as client:
        assert [await client.get(run.id).result() for run in runs[:3]] == [0, 2, 4]


async def test_an_unreadable_task_that_has_lost_its_worker_keeps_no_place_under_its_limit(stack, tables):
    async def job(number: int) -> int:
        return await double.options(limit=1)(number)

    app, without_activities = stack.app(flows), stack.app()
    app.workflow(job)
    without_activities.workflow(job)
    async with without_activities.worker() as client:
        await reaches(lost := await client.start("job", 1), "activity_scheduled")
    await edit(tables, "tasks", "body", of(lost), replacing(b'"version":1', b'"version":99'))
    await tables.query("UPDATE durabbit.tasks SET holder = 'dead', fence = 1, due = due - 60")

    async with app.worker() as client:
        assert await client.run("job", 2) == 4


async def test_a_damaged_cancel_request_still_stops_the_activity(app, tables):
    began, stopped = asyncio.Event(), asyncio.Event()

    @app.activity
    async def block() -> None:
        began.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    @app.workflow
    async def blocked() -> None:
        await block()

    async with app.worker(**QUICK) as client:
        run = await client.start(blocked)
        await began.wait()
        await tables.query(f"UPDATE durabbit.runs SET cancel = $1 WHERE {of(run)}", b"?")
        await eventually(stopped.is_set)


async def test_a_damaged_schedule_or_registration_holds_up_no_other(stack, tables, caplog):
    app = stack.app(flows)
    damage = {
        "newer": replacing(b'"format":1', b'"format":99'),
        "backwards": replacing(b'"every":', b'"every":-'),
        "zoneless": replacing(b'Z"', b'"'),
    }
    async with app.connect() as client:
        for id in (*damage, "sound"):
            await client.schedule(id, waiter.bind(1), every=0.1, overlap="concurrent")
    mends = [await edit(tables, "schedules", "body", f"id = '{id}'", each) for id, each in damage.items()]
    await tables.query("INSERT INTO durabbit.workers VALUES ('stranger', $1, $2, 1e12)", app.name, b"{}")
    async with app.worker() as client:

        async def keeps_firing():
            return (await client.get_schedule("sound").describe()).fired >= 3

        await eventually(keeps_firing)
        assert len(await client.workers()) == 1
    for id, mend in zip(damage, mends, strict=True):
        assert f"schedule {id!r} is left for another worker" in caplog.text
        await mend()
    await edit(tables, "schedules", "body", "id = 'newer'", lambda body: b"?")
    async with app.connect() as client:
        await client.get_schedule("newer").delete()
        assert len([info async for info in client.schedules()]) == len(damage)


async def test_a_list_says_which_schedule_is_unreadable_and_shows_the_others(stack, tables):
    damage = {
        "cut": lambda body: body[:-9],
        "newer": replacing(b'"format":1', b'"format":99'),
        "no such hour": replacing(b"0 2 ", b"0 99 "),
        "no such zone": replacing(b"Berlin", b"Atlantis"),
        "zoneless": replacing(b'Z"', b'"'),
    }
    async with stack.app(flows).connect() as client:
        for id in (*damage, "sound"):
            await client.schedule(id, waiter.bind(1), cron="0 2 * * *", timezone="Europe/Berlin")
        for id, each in damage.items():
            await edit(tables, "schedules", "body", f"id = '{id}'", each)
        listed = {info.id: info async for info in client.schedules()}
        for id in damage:
            assert f"schedule {id!r}" in listed[id].error and listed[id].next == []
            with pytest.raises(durabbit.UnreadableData, match=f"schedule {id!r}"):
                await client.get_schedule(id).describe()
            await client.get_schedule(id).delete()
        assert [info async for info in client.schedules()] == [listed["sound"]]
        assert (listed["sound"].error, listed["sound"].workflow) == (None, "waiter")


class LateRead:
    """Stands in for a function that reads large values. Its first call goes on only once they are gone."""

    def __init__(self, read, is_wanted=lambda *args: True):
        self._read, self._is_wanted = read, is_wanted
        self._has_begun, self._may_go_on, self._has_failed = asyncio.Event(), asyncio.Event(), False

    async def __call__(self, *args):
        if self._has_begun.is_set() or not self._is_wanted(*args):
            return await self._read(*args)
        self._has_begun.set()
        await self._may_go_on.wait()
        with pytest.raises(durabbit.UnreadableData) as gone:
            await self._read(*args)
        self._has_failed = True
        raise gone.value

    async def overtake(self, app, client, tables, run):
        """Have another worker take the reader's task and end the run. Returns the run's result."""
        await self._has_begun.wait()
        [stale] = worker_of(client).activities.leases.held.values()
        await tables.query("UPDATE durabbit.tasks SET fence = fence + 1, holder = NULL, due = 0")
        await eventually(lambda: stale.lost)
        async with app.worker(**QUICK):
            result = await run.result()
        self._may_go_on.set()
        await eventually(lambda: self._has_failed)
        return result


async def test_a_stale_holder_does_not_take_an_ended_calls_large_values_for_damage(
    app, tables, caplog, monkeypatch
):
    @app.activity
    async def measure(text: str) -> int:
        return len(text)

    @app.workflow
    async def job() -> int:
        return await measure("a" * 100_000)

    late = LateRead(large_values.whole, lambda connection, run_id, holder, *_: isinstance(holder, TaskSpec))
    monkeypatch.setattr(large_values, "whole", late)
    async with app.worker(**QUICK) as client:
        assert await late.overtake(app, client, tables, await client.start(job)) == 100_000
    assert "cannot start" not in caplog.text


async def test_nor_does_a_stale_starter_of_a_child_that_compares_its_arguments(
    app, tables, caplog, monkeypatch
):
    @app.workflow
    async def measure(text: str) -> int:
        return len(text)

    @app.workflow
    async def job() -> int:
        return await measure.options(id="measure")("a" * 100_000)

    monkeypatch.setattr(taken_ids, "_is_same_request", late := LateRead(taken_ids._is_same_request))
    async with app.worker(**QUICK) as client:
        await client.run(measure.options(id="measure"), "a" * 100_000)
        assert await late.overtake(app, client, tables, await client.start(job)) == 100_000
    assert "background task failed" not in caplog.text
