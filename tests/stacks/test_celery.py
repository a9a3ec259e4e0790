"""Celery tasks as activities, against a real prefork worker."""

import asyncio
import importlib
import signal
import subprocess
import sys

import pytest
from durabbit_adapters import celery
from opentelemetry import trace

import durabbit
from tests.engine.harness import HOUR, attempts, ends_cancelled, events, failure_in
from tests.stacks import fleet
from tests.support.stacks import ROOT
from tests.support.waiting import eventually, kinds, reaches


@pytest.fixture
def app(rabbitmq):
    return rabbitmq.app()


@pytest.fixture
def task(app, celery_worker):
    return lambda name, timeout=HOUR, **options: celery.task(
        app, name, queue=celery_worker.queue, timeout=timeout, **options
    )


@pytest.fixture
def celery_environment(celery_worker, monkeypatch):
    for name, value in celery_worker.environment.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("prefix", ["", "kombu+"])
async def test_arguments_results_and_the_trace_context_pass(app, task, rabbitmq, prefix):
    echo, rich, retry_itself = task("echo"), task("rich"), task("retry_itself")

    @app.workflow
    async def job() -> list:
        return await asyncio.gather(echo(1, "é\n", key=[None]), rich(), retry_itself())

    parent = trace.NonRecordingSpan(trace.SpanContext(0xABC, 1, False, trace.TraceFlags(1)))
    async with app.worker(broker=prefix + rabbitmq.broker) as client:
        with trace.use_span(parent):
            echoed, unwrapped, retries = await client.run(job)
    assert (echoed["args"], echoed["kwargs"]) == ([1, "é\n"], {"key": [None]})
    assert echoed["headers"]["traceparent"].startswith(f"00-{0xABC:032x}-")
    assert unwrapped == ["9.90", {"on": "2030-01-02"}, "00000000-0000-0000-0000-000000000007"]
    assert retries == 2


async def test_an_error_is_retried_and_keeps_its_type_and_traceback(app, task, ledger):
    fail, unknown = task("fail", retry=attempts(3)), task("misspelt", retry=None, timeout=10)

    @app.workflow
    async def job(path: str) -> list:
        try:
            await fail(path)
        except durabbit.ActivityFailed as error:
            return [
                error.error_type,
                error.message,
                error.attempts,
                error.traceback,
                await failure_in(unknown()),
            ]

    async with app.worker() as client:
        *failure, traceback, not_registered = await client.run(job, ledger.path)
    assert failure == ["KeyError", "no such customer", 3]
    assert 'raise KeyError("no such customer")' in traceback
    assert (len(ledger.lines()), len(set(ledger.lines()))) == (3, 1)
    assert not_registered == ["NotRegistered", 1]


async def test_a_task_with_no_rpc_backend_answers_through_its_links(app, task):
    divide = task("divide", rpc=False, retry=attempts(2))

    @app.workflow
    async def job() -> list:
        return [await divide(1, 4), await failure_in(divide(1, 0))]

    async with app.worker() as client:
        assert await client.run(job) == [0.25, ["TaskFailed", 2]]


async def test_cancelling_revokes_the_running_task(app, task, ledger):
    hold = task("hold", cancel_timeout=HOUR)

    @app.workflow
    async def job(path: str) -> str:
        return await hold(path)

    async with app.worker() as client:
        run = await client.start(job, ledger.path)
        await ledger.shows("started")
        await run.cancel()
        await ends_cancelled(run)
        await ledger.shows("interrupted")
        assert [event.failure for event in await events(run, "activity_cancelled")] == [None]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
async def test_a_reply_waits_while_every_worker_is_down(rabbitmq, team, celery_environment, ledger, stop):
    daemon = await rabbitmq.daemon(fleet, "--grace", "3600", "--lease", "3600")
    async with rabbitmq.app(fleet.app).connect() as client:
        run = await client.start(fleet.holding, ledger.path)
        await ledger.shows("started")
        daemon.send(stop)
        await daemon.exit_status()
        ledger.write("release")
        await eventually(lambda: team.depth(team.replies))
        await rabbitmq.daemon(fleet)
        assert await run.result() == "held"
        assert "activity_attempt_failed" not in await kinds(run)
    assert ledger.lines() == ["started", "release"]


async def test_a_task_outlives_the_lease_of_a_killed_worker(rabbitmq, celery_environment, ledger):
    daemon = await rabbitmq.daemon(fleet, "--lease", "0.5")
    async with (app := rabbitmq.app(fleet.app)).connect() as client:
        run = await client.start(fleet.holding, ledger.path)

        async def is_stored_as_sent():
            return any(task.heartbeat for task in await client._backend.store.tasks(run._run_id))

        await eventually(is_stored_as_sent)
        await daemon.kill()
        async with app.worker() as successor:
            await eventually(lambda: successor._backend.worker._remote.waiting)
            ledger.write("release")
            assert await run.result() == "held"
        assert "activity_attempt_failed" not in await kinds(run)
    assert ledger.lines().count("started") == 1


async def test_each_step_of_the_guide(rabbitmq, celery_worker, celery_environment, capsys):
    def step(name):
        return importlib.reload(importlib.import_module(f"examples.from_celery.{name}"))

    def done_by_celery(id):
        verbs = ("reserved", "charged", "shipped", "released")
        return [verb for verb in verbs for _ in range(celery_worker.log().count(f"{verb} {id}\n"))]

    script = "from examples.from_celery.tasks import *; print(place_order({'id': 'o0', 'card': 'visa'}))"
    chain = await asyncio.to_thread(
        subprocess.check_output, [sys.executable, "-c", script], cwd=ROOT, text=True
    )
    assert chain == "parcel from A7\n"

    async with rabbitmq.app(step("step1_chain").app).worker() as client:
        assert await client.run("fulfil", {"id": "o1", "card": "visa"}) == "parcel from A7"
    assert done_by_celery("o0") == done_by_celery("o1") == ["reserved", "charged", "shipped"]

    async with rabbitmq.app((second := step("step2_cleanup")).app).worker() as client:
        for id in ("o2", "o3"):
            run = await client.start(second.fulfil.options(id=id), {"id": id, "card": "expired"})
            await reaches(run, "timer_started")
        await client.get("o2").cancel()
        await ends_cancelled(client.get("o2"))
    assert done_by_celery("o2") == ["reserved", "released"]

    async with rabbitmq.app(step("step3_move").app).worker() as client:
        await client.get("o3").signal("new_card", "visa")
        assert await client.get("o3").result() == "parcel from A7"
    assert done_by_celery("o3") == ["reserved", "charged"]
    assert "shipped o3 from durabbit" in capsys.readouterr().out


def test_the_guide_shows_the_code_that_is_tested():
    guide = (ROOT / "docs/celery.md").read_text()
    steps = "".join(path.read_text() for path in (ROOT / "examples/from_celery").glob("*.py"))
    blocks = [part.partition("```")[0] for part in guide.split("```python notest\n")[1:]]
    assert len(blocks) >= 4
    assert [line for block in blocks for line in block.splitlines() if line not in steps] == []
