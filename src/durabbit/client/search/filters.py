"""What runs must match to be listed, counted or changed in bulk, as programs give it and people type it."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, timedelta, tzinfo
from enum import StrEnum
from typing import Any, TypeAlias, TypedDict

from msgspec import Struct

from durabbit import times
from durabbit.client.search import label_text
from durabbit.definitions import options
from durabbit.definitions.alone import Startable
from durabbit.definitions.definition import Definition
from durabbit.errors import ConfigurationError, suggest
from durabbit.history import causes
from durabbit.values import Status, broker_name, choice, identifier, quoted, seconds

Time: TypeAlias = datetime | date | timedelta | str
"""A moment with its time zone, a whole day, how long ago, or any of those as a person would type it."""

_SPANS = (("since", "until"), ("closed_since", "closed_until"))
_EARLIEST, _LATEST = datetime(1970, 1, 2, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
_MAX_TIME_CHARACTERS = 200


class HeldBy(StrEnum):
    """What can hold up an open run."""

    FAILING_ACTIVITY = "failing_activity"
    NO_WORKER = "no_worker"
    THROTTLE = "throttle"
    LOCK = "lock"


class Filters(TypedDict, total=False):
    """The filters of `Client.list` and `Client.count`, as their user gives them."""

    status: Status | str | None
    workflow: Startable[..., Any] | str | None
    labels: Mapping[str, str] | None
    id_prefix: str | None
    id_contains: str | None
    run_id: str | None
    since: Time | None
    until: Time | None
    closed_since: Time | None
    closed_until: Time | None
    error_type: type[BaseException] | str | None
    cause: str | None
    held_by: HeldBy | str | None
    waits_on: str | None


class RunFilter(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Filters that have been checked, which a run must all match. With none, it is false.

    Its times are in UTC, and a span includes both of its ends.
    """

    status: Status | None = None
    workflow: str | None = None
    labels: dict[str, str] = {}
    id_prefix: str | None = None
    id_contains: str | None = None
    run_id: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    closed_since: datetime | None = None
    closed_until: datetime | None = None
    error_type: str | None = None
    cause: str | None = None
    """Such as "ConnectionError in charge"."""
    held_by: HeldBy | None = None
    waits_on: str | None = None
    """A queue, or `QUEUE/NAME` for one of its workflows or activities."""
    as_given: dict[str, str] = {}
    """Its times as they were written. "2h ago" is the same request later, and another time."""

    def __bool__(self) -> bool:
        return bool(self.keywords())

    @property
    def is_about_errors(self) -> bool:
        """Whether it asks for something that only failed runs have."""
        return bool(self.error_type or self.cause)

    @property
    def is_about_waits(self) -> bool:
        """Whether it asks for something that no run's row says, and that only open runs have."""
        return bool(self.held_by or self.waits_on)

    def keywords(self) -> dict[str, Any]:
        """The filters that are set, as `Client.list` takes them."""
        return {name: value for name in FIELDS if (value := getattr(self, name))}

    def typed(self, zone: tzinfo = UTC) -> dict[str, str]:
        """The filters that are set, as text that `read` turns into this filter again. Times are in `zone`."""
        return {name: _text_of(name, value, zone) for name, value in self.keywords().items()}


FIELDS: tuple[str, ...] = tuple(Filters.__annotations__)


def checked(
    given: Mapping[str, object],
    now: datetime | None = None,
    *,
    zone: tzinfo | None = None,
    named: Callable[[str], str] = str,
) -> RunFilter:
    """Check the filters that a program gives. Only None stands for no filter, and empty text is refused.

    A time with no offset is in `zone`, or else local. `named` gives what an error calls a field.
    """
    found: dict[str, Any] = {}
    for field, value in given.items():
        if field not in FIELDS:
            raise ConfigurationError(f"there is no filter {quoted(field)}. {suggest(str(field), FIELDS)}")
        if value is None:
            continue
        if field in _CHECKS:
            found[field] = _CHECKS[field](value, named(field))
        else:
            found[field] = _moment(
                value, named(field), now or datetime.now(UTC), zone, field.endswith("until")
            )
    for first, last in _SPANS:
        if first in found and last in found and found[last] < found[first]:
            raise times.UnclearTime(
                f"{named(last)} '{given[last]}' is before {named(first)} '{given[first]}'"
            )
    written = {field: " ".join(str(given[field]).lower().split()) for field in found.keys() - _CHECKS}
    return RunFilter(**found, as_given=written)


def read(
    typed: Mapping[str, str],
    now: datetime | None = None,
    *,
    zone: tzinfo | None = None,
    named: Callable[[str], str] = str,
) -> RunFilter:
    """Read the fields of a form, as `checked` does. Blank fields and unknown ones are passed over.

    Its labels are one text, such as `city=Oslo, tier=gold`.
    """
    given: dict[str, object] = {field: typed[field] for field in FIELDS if typed.get(field, "").strip()}
    if "labels" in given:
        given["labels"] = label_text.read(typed["labels"], named("labels"))
    return checked(given, now, zone=zone, named=named)


def _text_of(field: str, value: object, zone: tzinfo) -> str:
    if isinstance(value, datetime):  # An end with no fraction would be read as all of its second.
        exactly = "microseconds" if field.endswith("until") else "auto"
        return value.astimezone(zone).isoformat(timespec=exactly).replace("+00:00", "Z")
    return label_text.write(value) if isinstance(value, dict) else str(value)


def _moment(value: object, what: str, now: datetime, zone: tzinfo | None, is_end: bool) -> datetime:
    if isinstance(value, timedelta):
        value = now - timedelta(seconds=seconds(value, f"{what}, which says how long ago,", zero=True))
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise ConfigurationError(
                f"{what} must have a time zone, as datetime.now(UTC) has, and {value} has none"
            )
        return min(max(value, _EARLIEST), _LATEST).astimezone(UTC)
    if isinstance(value, date | str) and len(text := str(value)) <= _MAX_TIME_CHARACTERS:
        return times.bound(text, what, zone=zone, is_end=is_end, now=now)
    raise ConfigurationError(
        f"{what} must be a datetime, a date, a timedelta or a time such as '2h ago', not {quoted(value)}"
    )


def _workflow(value: object, what: str) -> str:
    return value.name if isinstance(value, Definition) else identifier(value, what)


def _error_type(value: object, what: str) -> str:
    is_class = isinstance(value, type) and issubclass(value, BaseException)
    name = identifier(getattr(value, "__name__", None) if is_class else value, what)
    if len(words := re.split(r": | +in +", name, flags=re.IGNORECASE)) > 1:
        raise ConfigurationError(
            f"{what} takes only the name of a class, such as {quoted(words[0])}, not {quoted(name)}. "
            "For an error from one place, filter by its cause."
        )
    return name


def _cause(value: object, what: str) -> str:
    error_type, *place = re.split(r" +in +", identifier(value, what), maxsplit=1, flags=re.IGNORECASE)
    if not place:
        raise ConfigurationError(
            f"{what} must be like 'TimeoutError in charge' or 'KeyError in {causes.WORKFLOW_CODE}', not "
            f"{quoted(value)}. For an error from anywhere, filter by its type."
        )
    return f"{error_type} in {place[0]}"


def _place(value: object, what: str) -> str:
    queue, slash, name = identifier(value, what).partition("/")
    return broker_name(queue, f"the queue in {what}") + (
        slash and "/" + identifier(name, f"the name in {what}")
    )


_CHECKS: dict[str, Callable[[object, str], object]] = {
    "status": lambda value, what: choice(Status, value, what),
    "workflow": _workflow,
    "labels": options.labels,
    "id_prefix": identifier,
    "id_contains": identifier,
    "run_id": lambda value, what: identifier(value, what).lower(),
    "error_type": _error_type,
    "cause": _cause,
    "held_by": lambda value, what: choice(HeldBy, value, what),
    "waits_on": _place,
}
