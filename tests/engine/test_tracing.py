"""The spans of a run, and how its trace crosses processes."""

import asyncio
import json
from collections import Counter

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

import durabbit
from durabbit.telemetry import spans
from tests.engine import fleet
from tests.engine.harness import HOUR, attempts, ends_cancelled, forever, wiretap
from tests.support.stacks import Ledger
from tests.support.waiting import eventually, reaches


class Tracing:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("user").start_as_current_span

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def tree(self):
        """How often each name appears under each parent's name. A missing parent is a KeyError."""
        names = {span.context.span_id: span.name for span in self.spans}
        return Counter((span.parent and names[span.parent.span_id], span.name) for span in self.spans)


@pytest.fixture
def tracing(monkeypatch):
    """A global provider can be set only once, and would then stay for all later tests."""
    tracing = Tracing()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: tracing.provider)
    monkeypatch.setattr(spans, "_tracer", tracing.provider.get_tracer("durabbit"))
    return tracing


@pytest.mark.parametrize("cache", [0, 10], ids=["replaying", "cached"])
async def test_a_run_is_one_trace_with_one_span_for_each_step(app, tracing, cache):
    @app.activity(retry=attempts(2))
    async def flaky(secret: str) -> str:
        if durabbit.activity_info().attempt == 1:
            raise OSError(secret)
        return secret

    @app.activity(local=True)
    def in_thread() -> None:
        with tracing.span("own"):
            pass

    @app.workflow
    async def job(secret: str) -> None:
        await flaky(secret)
        await asyncio.sleep(0.01)
        await in_thread()

    async with app.worker(cache=cache), app.connect() as client:
        with tracing.span("caller"):
            await client.run(job.options(id="traced"), "hunter2")
    assert tracing.tree() == {
        (None, "caller"): 1,
        ("caller", "start job"): 1,
        ("start job", "activity flaky"): 2,
        ("start job", "timer"): 1,
        ("start job", "activity in_thread"): 1,
        ("activity in_thread", "own"): 1,
    }
    failed, completed = tracing.named("activity flaky")
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "OSError")
    assert (completed.status.status_code, completed.attributes["durabbit.attempt"]) == (StatusCode.UNSET, 2)
    [timer] = tracing.named("timer")
    assert timer.attributes["durabbit.id"] == "traced"
    assert not [span.name for span in tracing.spans if "hunter2" in span.to_json()]


async def test_a_cancellation_has_spans_of_its_own_and_is_no_error(app, tracing, ledger):
    @app.activity
    async def work() -> None:
        ledger.write("started")
        await forever()

    @app.workflow
    async def job() -> None:
        await asyncio.gather(work(), forever())

    async with app.worker(lease=HOUR, cache=0), app.connect() as client:
        run = await client.start(job)
        await ledger.shows("started")
        await reaches(run, "timer_started")
        assert [span.name for span in tracing.spans] == ["start job"]
        with tracing.span("operator"):
            await run.cancel("moved")
            await run.cancel("again")
        await ends_cancelled(run)
    assert tracing.tree() == {
        (None, "start job"): 1,
        ("start job", "activity work"): 1,
        ("start job", "timer"): 1,
        (None, "operator"): 1,
        ("operator", "cancel job"): 1,
        ("cancel job", "deliver cancel work"): 1,
    }
    [request], [attempt], [timer] = map(tracing.named, ["cancel job", "activity work", "timer"])
    assert request.attributes["durabbit.cancel.reason"] == "moved"
    assert [link.context.span_id for link in attempt.links] == [request.context.span_id]
    assert attempt.attributes["durabbit.outcome"] == timer.attributes["durabbit.outcome"] == "cancelled"
    assert {span.status.status_code for span in tracing.spans} == {StatusCode.UNSET}


async def test_a_cancel_and_its_trace_reach_an_attempt_in_another_process(
    stack, tracing, ledger, monkeypatch
):
    remote = Ledger(stack.directory / "spans")
    monkeypatch.setenv("TEST_SPANS", remote.path)
    await stack.daemon(fleet, "--lease", str(HOUR))
    async with stack.app(fleet.app).connect() as client:
        with tracing.span("caller") as caller:
            run = await client.start(fleet.job, ledger.path, "job")
            await ledger.shows("job 1 started")
            await run.cancel("moved")
        await ends_cancelled(run)
    assert ledger.lines() == ["job prepared", "job 1 started", "job 1 stopped: moved", "job cleaned up"]
    local = {span.context.span_id: span.name for span in tracing.spans}
    recorded = [json.loads(line) for line in remote.lines()]
    assert {trace_id for _, trace_id, _ in recorded} == {caller.context.trace_id}
    assert [(local[parent], name) for name, _, parent in recorded] == [
        ("start job", "activity note"),
        ("cancel job", "deliver cancel hold"),
        ("start job", "activity hold"),
        ("start job", "activity note"),
    ]


async def test_amqp_messages_carry_the_traceparent(rabbitmq, tracing):
    app = rabbitmq.app()

    @app.activity
    async def work() -> None: ...

    @app.workflow
    async def job() -> None:
        await work()

    keys = {"default.runs", "default.activities"}
    async with app.worker(), app.connect() as client, wiretap(rabbitmq, *keys) as seen:
        await client.run(job)
        await eventually(lambda: {message.routing_key for message in seen} == keys)
    [start] = tracing.named("start job")
    expected = f"00-{start.context.trace_id:032x}-{start.context.span_id:016x}-"
    assert all(message.headers["traceparent"].startswith(expected) for message in seen)
