"""A step that is taken again, after a crash or by a driver that has lost its lease, changes no run twice."""

import asyncio

import pytest

from durabbit import BulkAction
from durabbit.client.bulk.driver import Driver
from durabbit.client.bulk.rules import Rule
from tests.integration.bulk import depot
from tests.integration.bulk.depot import failures, refusals, tallies
from tests.support.waiting import becomes, kinds, reaches


@pytest.fixture
def twice(monkeypatch):
    """Runs a job whose first touches are never recorded. `meanwhile` is called before they are repeated."""
    commit = Driver._commit

    async def run(client, action, runs, meanwhile):
        left = [meanwhile]

        async def lose_the_first(self, job, name, progress):
            if name == "touched" and left:
                await left.pop()()
                return False
            return await commit(self, job, name, progress)

        monkeypatch.setattr(Driver, "_commit", lose_the_first)
        info = await (await client.bulk(action, [run.id for run in runs])).wait()
        assert (left, info.done, info.refused) == ([], len(runs), 0)

    return run


async def test_a_signal_is_delivered_once_also_to_a_run_that_has_closed_since(stack, twice):
    async with stack.app(depot.app).worker() as client:
        first, second = runs = await tallies(client, 2)

        async def finish_one():
            await first.signal(depot.finish)
            await first.result()

        await twice(client, BulkAction.signal(depot.add, 5), runs, finish_one)
        await second.signal(depot.finish)
        assert [await run.result() for run in runs] == [5, 5]


async def test_a_run_is_reset_once_though_its_new_run_has_failed_too(embedded, twice, tmp_path):
    async with embedded.app(depot.app).worker() as client:
        runs = await failures(client, 1, tmp_path / "carrier")
        await twice(client, BulkAction.reset(), runs, lambda: becomes(client.get("s0"), "failed"))
        assert len([run async for run in client.list(workflow="ship")]) == 2


@pytest.mark.parametrize(
    ("action", "operator", "status"),
    [
        (BulkAction.pause(), "resume", "running"),
        (BulkAction.resume(), "pause", "paused"),
        (BulkAction.cancel(), "pause", "paused"),
        (BulkAction.cancel(), "terminate", "terminated"),
        (BulkAction.terminate(), "describe", "terminated"),
    ],
)
async def test_a_repeat_does_not_undo_what_an_operator_has_done_since(idle, twice, action, operator, status):
    [run] = await tallies(idle, 1)
    if action.name == "resume":
        await run.pause()
    await twice(idle, action, [run], getattr(run, operator))
    assert (await run.describe()).status == status


async def test_retry_now_ends_one_backoff_and_not_the_next(embedded, twice):
    async with embedded.app(depot.app).worker() as client:
        run = await client.start(depot.visit)
        await reaches(run, "activity_attempt_failed")
        await twice(client, BulkAction.retry_now(), [run], lambda: reaches(run, "activity_attempt_failed", 2))
        assert (await run.retry_now(dry_run=True), (await run.describe()).activities[0].attempt) == (1, 3)
        await tallies(client, 1)
        assert "in no backoff" in (await client.dry_run(BulkAction.retry_now(), ["t0"])).refused[0].refusal


async def test_a_label_that_an_operator_has_changed_since_stays(idle, twice):
    runs = await tallies(idle, 2)
    await runs[1].terminate()

    async def relabel():
        for run in runs:
            await run.label(stage="checked")

    await twice(idle, BulkAction.label(stage="held", outage="1"), runs, relabel)
    assert [(await run.describe()).labels for run in runs] == 2 * [{"stage": "checked", "outage": "1"}]


async def test_a_deleted_run_counts_as_done_and_a_later_one_with_its_id_stays(idle, twice):
    [run] = await tallies(idle, 1)
    await run.terminate()

    async def start_again():
        await (await tallies(idle, 1))[0].terminate()

    await twice(idle, BulkAction.delete(), [run], start_again)
    assert (await idle.get("t0").describe()).status == "terminated"


@pytest.mark.parametrize("action", [BulkAction.pause(), BulkAction.cancel(), BulkAction.signal("finish")])
async def test_a_run_that_closes_after_it_was_judged_is_refused(idle, monkeypatch, action):
    [run], perform_page = await tallies(idle, 1), Rule.perform_page

    async def close_first(self, page):
        await run.terminate()
        return await perform_page(self, page)

    monkeypatch.setattr(Rule, "perform_page", close_first)
    await (job := await idle.bulk(action, ["t0"])).wait()
    assert "has ended" in (await refusals(job))["t0"]


async def test_a_request_of_another_kind_does_not_pass_for_the_pause(idle, monkeypatch):
    [run], perform_page = await tallies(idle, 1), Rule.perform_page
    await run.pause()
    await run.resume()

    async def label_first(self, page):
        await run.label(stage="held")
        return await perform_page(self, page)

    monkeypatch.setattr(Rule, "perform_page", label_first)
    await (await idle.bulk(BulkAction.pause(), ["t0"])).wait()
    assert (await run.describe()).status == "paused"


async def test_a_driver_that_wakes_after_its_job_has_ended_changes_nothing(stack, monkeypatch):
    monkeypatch.setattr("durabbit.client.bulk.driver.LEASE", 0)
    monkeypatch.setattr(Driver, "_renewing", lambda *_: asyncio.Lock())
    app, asleep, awake = stack.app(depot.app), asyncio.Event(), asyncio.Event()
    async with app.connect() as slow, app.connect() as quick:
        [run], store = await tallies(quick, 1), slow._connection_.store

        async def set_paused_late(*arguments, set_paused=store.set_paused):
            asleep.set()
            await awake.wait()
            return await set_paused(*arguments)

        monkeypatch.setattr(store, "set_paused", set_paused_late)
        job = await slow.bulk(BulkAction.pause(), ["t0"])
        waiting = asyncio.create_task(job.wait())
        await asleep.wait()
        await quick.get_bulk_job(job.id).wait()
        await run.resume()
        awake.set()
        assert (await waiting).done == 1
        assert await kinds(run) == ["run_started", "run_paused", "run_resumed"]
