"""`durabbit.span`."""

import contextlib
from collections.abc import Iterator, Mapping

from durabbit.runtime.instance import running_instance
from durabbit.runtime.journal import Interval
from durabbit.telemetry import spans
from durabbit.values import identifier


@contextlib.contextmanager
def span(name: str, attributes: Mapping[str, str | int | float | bool] | None = None) -> Iterator[None]:
    """A span around a block. In a workflow it is exported once, when the block has ended."""
    name, instance = identifier(name, "a span's name"), running_instance()
    if instance is None:
        with spans.around(name, attributes or {}):
            yield
        return
    interval = Interval(name, instance.journal.now, {**(attributes or {})})
    try:
        yield
    except BaseException as error:
        instance.journal.note(interval.ended_by(error))
        raise
    instance.journal.note(interval.ended_by(None))
