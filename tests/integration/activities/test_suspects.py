"""Activities that take their workers down are found, and their neighbours are not charged for it."""

import asyncio

import pytest
import tenacity

import durabbit
from durabbit.connection.task_specs import Progress, Suspicion, Trial
from durabbit.history import events as ev
from durabbit.ports.store import Lease
from tests.integration.activities import neighbours
from tests.support.harness import attempts, events, failure_in
from tests.support.waiting import eventually, reaches


async def test_an_activity_that_kills_its_worker_fails_alone(rabbitmq, ledger):
    async def supervise():
        while True:
            await rabbitmq.spawn(neighbours, "--lease", "0.5", TEST_HASTE="1").exit_status()

    async with rabbitmq.app(neighbours.app).connect() as client:
        supervisor = asyncio.create_task(supervise())
        try:
            others = await client.start(neighbours.bystanders, ledger.path, 3)
            culprit = await client.start(neighbours.poisoned, ledger.path)
            await eventually(lambda: len(ledger.lines()) == 4)
            ledger.write("all have begun")
            failure = await culprit.result()
            ledger.write("the culprit has failed")
            once, *retried = await others.result()
        finally:
            supervisor.cancel()
        assert failure.startswith("WorkerLost after 3")
        assert "probably kills its worker" in failure
        assert [each for each in await culprit.diagnose() if "process=True" in each.mitigation]
    assert (once, ledger.lines().count("once")) == (["WorkerLost", 1], 1)
    assert retried == 3 * [["returned", 2]]


async def test_a_call_that_holds_the_gil_for_longer_than_a_lease_ends_within_three_executions(
    rabbitmq, ledger
):
    daemons = await asyncio.gather(*(rabbitmq.daemon(neighbours, "--lease", "0.5") for _ in range(2)))
    async with rabbitmq.app(neighbours.app).connect() as client:
        run = await client.start(neighbours.crunching, ledger.path, 2.0)
        await run.result()
        assert len(ledger.lines()) <= 3
        if (
            len(await events(run, "activity_attempt_failed")) == 2
        ):  # A holder that wakes first renews in time.
            [finding] = await run.diagnose()
            assert "process=True" in finding.mitigation
    await eventually(lambda: any("while it ran crunch" in daemon.log() for daemon in daemons))


async def lose(app, workflow, count, suspicion):
    """Start a run, and leave its tasks as a worker would that died with this much known of them."""
    async with app.worker(queues=["runs"]) as client:
        run, store = await client.start(workflow), client._connection_.store
        await reaches(run, "activity_scheduled", count)
        tasks = await store.tasks((await run.describe()).run_id)
        await store.claim_tasks([task.id for task in tasks], [task.route for task in tasks], "the dead", 0)
        progress = suspicion and ev.encode(Progress(ev.RetryState(2), suspicion=suspicion))
        await store.renew([Lease(task.id, 1, progress=progress) for task in tasks], 0)
    return run.id


@pytest.mark.parametrize(
    ("before", "at_once"),
    [
        (None, 30),
        (Suspicion(losses=1, trial=Trial(1, on_probation=False)), 30),
        (Suspicion(losses=1, trial=Trial(1, on_probation=True)), 10),
        (Suspicion(losses=2, strikes=1, trial=Trial(1, on_probation=True)), 1),
    ],
    ids=["a deploy", "a late second loss", "an early second loss", "an early third loss"],
)
async def test_suspects_run_in_smaller_groups_only_as_they_are_lost_on_probation(embedded, before, at_once):
    app, begun, release = embedded.app(), [], asyncio.Event()

    @app.activity(retry=attempts(2))
    async def work() -> int:
        begun.append(None)
        await release.wait()
        return durabbit.activity_info().attempt

    @app.workflow(queue="runs")
    async def wide() -> list:
        return await asyncio.gather(*(work() for _ in range(30)))

    async def all_are_tried():
        tasks = await client._connection_.store.tasks((await run.describe()).run_id)
        return sum(task.fence > 3 for task in tasks) >= 30 - at_once and len(begun) >= at_once

    id = await lose(app, wide, 30, before)
    async with app.worker(lease=3600) as client:
        run = client.get(id)
        await eventually(all_are_tried)
        assert len(begun) == at_once
        release.set()
        if at_once > 1:  # One at a time takes seconds.
            assert await run.result() == 30 * [2]


async def test_a_culprit_fails_in_the_end_under_a_policy_that_never_stops(embedded):
    app = embedded.app()

    @app.activity(retry=tenacity.Retrying())
    async def work() -> None: ...

    @app.workflow(queue="runs")
    async def job() -> list:
        return await failure_in(work())

    id = await lose(app, job, 1, Suspicion(10, 9, 9, Trial(1, alone=True, on_probation=True)))
    async with app.worker() as client:
        assert await client.get(id).result() == ["WorkerLost", 2]
