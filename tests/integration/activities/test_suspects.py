"""Activities that take their workers down are found, and their neighbours are not charged for it."""

import asyncio

from tests.integration.activities import neighbours
from tests.support.harness import events
from tests.support.waiting import eventually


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
