"""Takes the spans of an activity process to its worker's exporters. It is imported only with the SDK."""

from typing import Any, cast

from opentelemetry import trace
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanProcessor, Tracer, TracerProvider
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from durabbit.worker.processes.logs import plain
from durabbit.worker.processes.protocol import Channel, SpanEnded


class _Relay(SpanProcessor):
    """Sends each span to the worker as it ends, so that killing the process loses none."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def on_end(self, span: ReadableSpan) -> None:
        scope = span.instrumentation_scope or InstrumentationScope("")
        form: dict[str, object] = {
            "name": span.name,
            "scope": [scope.name, scope.version, scope.schema_url],
            "context": _written(span.context),
            "parent": span.parent and _written(span.parent),
            "kind": span.kind.name,
            "times": [span.start_time, span.end_time],
            "status": [span.status.status_code.name, span.status.description],
            "attributes": dict(span.attributes or {}),
            "events": [[each.name, dict(each.attributes or {}), each.timestamp] for each in span.events],
            "links": [[_written(each.context), dict(each.attributes or {})] for each in span.links],
        }
        self._channel.send(SpanEnded(plain(form)))


def relay(channel: Channel) -> None:
    """Set this process's provider to one that sends its spans to the worker."""
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(_Relay(channel))
    trace.set_tracer_provider(provider)


def take(message: SpanEnded) -> None:
    """Export a relayed span as one of this process's."""
    form = message.span
    tracer = cast(Tracer, trace.get_tracer_provider().get_tracer(*form["scope"]))
    span = ReadableSpan(
        form["name"],
        _read(form["context"]),
        form["parent"] and _read(form["parent"]),
        tracer.resource,
        form["attributes"],
        [Event(*each) for each in form["events"]],
        [Link(_read(context), attributes) for context, attributes in form["links"]],
        SpanKind[form["kind"]],
        status=Status(StatusCode[form["status"][0]], form["status"][1]),
        start_time=form["times"][0],
        end_time=form["times"][1],
        instrumentation_scope=InstrumentationScope(*form["scope"]),
    )
    tracer.span_processor.on_end(span)


def _written(context: SpanContext) -> list[object]:
    state = list(context.trace_state.items())
    return [f"{context.trace_id:x}", f"{context.span_id:x}", int(context.trace_flags), state]


def _read(form: list[Any]) -> SpanContext:
    trace_id, span_id, flags, state = form
    return SpanContext(int(trace_id, 16), int(span_id, 16), False, TraceFlags(flags), TraceState(state))
