"""A filter as the pages ask for it, read it and link to it."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from datetime import datetime, tzinfo
from difflib import get_close_matches

from durabbit.client.search import filters, label_text
from durabbit.client.search.filters import FIELDS, HeldBy, RunFilter
from durabbit.errors import ConfigurationError
from durabbit.values import quoted

NAMES = {
    "status": "Status",
    "workflow": "Workflow",
    "labels": "Labels",
    "id_prefix": "Id begins with",
    "id_contains": "Id contains",
    "run_id": "Run id",
    "since": "Started from",
    "until": "Started until",
    "closed_since": "Closed from",
    "closed_until": "Closed until",
    "error_type": "Error type",
    "cause": "Cause",
    "held_by": "Held up by",
    "waits_on": "Waits on queue",
}
"""What a page calls each field."""

HOLDS = {
    HeldBy.FAILING_ACTIVITY: "A failing activity",
    HeldBy.NO_WORKER: "No worker",
    HeldBy.THROTTLE: "A throttle",
    HeldBy.LOCK: "A lock",
}

_LONGEST_NAME = 50
_TIME = re.compile(r"(?<=since: |until: )([\d:.T-]+Z)")


def typed_in(query: Mapping[str, str]) -> dict[str, str]:
    """The fields that are filled in, as they were typed."""
    return {field: query[field] for field in FIELDS if query.get(field, "").strip()}


def refuse_misspelt(query: Mapping[str, str]) -> None:
    """An address with `label=` or `id-prefix=` must not give more runs than its author has meant."""
    for name in query.keys() - FIELDS:
        if meant := get_close_matches(name[:_LONGEST_NAME].lower(), FIELDS, n=1, cutoff=0.75):
            raise ConfigurationError(f"there is no filter {quoted(name)}. Did you mean {meant[0]!r}?")


def read(typed: Mapping[str, str], now: datetime, zone: tzinfo) -> RunFilter:
    """The filter that was typed. An error calls a field what the page calls it."""
    return filters.read(typed, now, zone=zone, named=lambda field: f"“{NAMES[field]}”")


def label_filter(key: str, value: str) -> str:
    """What is typed to ask for one label."""
    return label_text.write({key: value})


def with_moments(words: str) -> Iterator[str | datetime]:
    """A filter in words, as a job has it, in parts. So a page can show its times in the reader's zone."""
    for number, text in enumerate(_TIME.split(words)):
        part: str | datetime = text
        with contextlib.suppress(ValueError):  # A label may look much like one.
            part = datetime.fromisoformat(text) if number % 2 else text
        yield part
