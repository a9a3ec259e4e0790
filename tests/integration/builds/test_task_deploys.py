"""Tasks in a rolling deploy of real daemons, on RabbitMQ and PostgreSQL."""

import asyncio
import sys
import uuid
from dataclasses import dataclass

import pytest

from tests.integration.builds import payments
from tests.integration.builds.payments import Order, checkout
from tests.support.harness import events
from tests.support.stacks import ROOT


@pytest.mark.parametrize("release", ["today's", "the first"])
async def test_a_new_parameter_and_a_new_field_refund_no_order(rabbitmq, released_path, release):
    variables = {} if release == "today's" else {"PYTHONPATH": released_path}
    await rabbitmq.spawn(payments, PAYMENTS="old", **variables).ready()
    async with rabbitmq.app(payments.app).worker(build="new") as client:
        runs = [await client.start(checkout, Order(number, "SALE"), "air") for number in range(12)]
        assert [await run.result() for run in runs] == ["SALE SALE air"] * 12
        assert not [each for run in runs for each in await events(run, "activity_attempt_failed")]


async def test_a_task_goes_to_the_new_builds_process_until_that_build_is_killed(rabbitmq):
    old, caller = rabbitmq.app(), rabbitmq.app()

    @old.activity
    async def render(order: Order) -> str:
        return "by the old build"

    @caller.workflow
    async def pay() -> str:
        return await payments.render(Order(1, "SALE"))

    async with old.worker(build="old"), caller.worker(build="caller") as client:
        daemon = await rabbitmq.spawn(payments, "--build", "new", "--lease", "1").ready()
        assert await client.run(pay) == "SALE"
        await daemon.kill()
        run = await client.start(pay)
        assert await run.result() == "by the old build"
        assert not await events(run, "activity_attempt_failed")


async def test_a_call_from_before_builds_that_new_code_cannot_decode_goes_back_to_the_old_workers(
    rabbitmq, released_path
):
    new, left = rabbitmq.app(), []

    @dataclass
    class Strict:
        def __post_init__(self):
            left.append(self)
            raise ValueError

    new.activity(name="charge")(payments.charge._function_)

    @new.activity
    async def ship(order: Strict) -> str:
        return "new"

    variables = {"PAYMENTS": "old", "PYTHONPATH": released_path}
    await rabbitmq.spawn(payments, **variables).ready()
    async with new.worker(build="new") as client:
        while not left:  # The broker offers each task to either worker.
            id = uuid.uuid4().hex
            command = sys.executable, "-m", payments.__name__, id
            starter = await asyncio.create_subprocess_exec(
                *command, cwd=ROOT, env=rabbitmq.environment | variables
            )
            assert await starter.wait() == 0
            assert await client.get(id).result() == "old"
