"""When a cron expression or an interval fires."""

import re
import zoneinfo
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache

from cronsim import CronSim, CronSimError
from msgspec import Struct

from durabbit.errors import ConfigurationError, InvalidSchedule, suggest
from durabbit.values import duration_text, quoted, read_duration, seconds

MIN_INTERVAL = 0.1
_MAX_CHARACTERS = 500
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FIELDS = ("minute", "hour", "day-of-month", "month", "day-of-week")
_SPANS = (60, 24, 31, 12, 7)
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_LONG_NAMES = re.compile(
    "JANUARY|FEBRUARY|MARCH|APRIL|JUNE|JULY|AUGUST|SEPT(EMBER)?|OCTOBER|NOVEMBER|DECEMBER"
    "|SUNDAY|MONDAY|TUES(DAY)?|WEDNESDAY|THURS(DAY)?|FRIDAY|SATURDAY"
)


class Calendar(Struct, frozen=True, omit_defaults=True):
    """Five cron fields in a time zone, or an interval that counts from the Unix epoch. Ticks are in UTC."""

    cron: str | None = None
    every: float | None = None
    timezone: str = "UTC"

    def __post_init__(self) -> None:
        if self.every is not None and self.every < MIN_INTERVAL:  # A damaged one could tick backwards.
            raise ValueError(f"an interval of {self.every} s is too short")

    @classmethod
    def of(cls, cron: object = None, every: object = None, timezone: object = None) -> "Calendar":
        if (cron is None) == (every is None):
            raise InvalidSchedule("a schedule needs exactly one of cron and every")
        zone = None if timezone is None else _zone_name(timezone)
        return _from_cron(cron, zone) if every is None else cls(None, _interval(every), zone or "UTC")

    def __str__(self) -> str:
        if self.every:
            return f"@every {duration_text(self.every)}"
        return f"{self.cron}" if self.timezone == "UTC" else f"CRON_TZ={self.timezone} {self.cron}"

    def ticks(self, after: datetime) -> Iterator[datetime]:
        """Strictly later than `after`, and than each other."""
        after = after.astimezone(UTC)
        if self.every:
            interval = timedelta(seconds=self.every)
            while True:
                yield (after := after + interval - (after - _EPOCH) % interval)
        for local in CronSim(self.cron or "", after.astimezone(_zone(self.timezone))):
            # Around a change of the clocks, cronsim can give a time twice, or one that has passed.
            if (tick := local.astimezone(UTC)) > after:
                yield (after := tick)

    def next(self, after: datetime) -> datetime:
        return next(self.ticks(after))

    def between(self, after: datetime, until: datetime) -> Iterator[datetime]:
        for tick in self.ticks(after):
            if tick > until:
                return
            yield tick

    def last(self, after: datetime, until: datetime) -> datetime | None:
        """Looks back in growing strides, so a long gap is not walked tick by tick."""
        stride = timedelta(seconds=self.every or 60)
        while not (found := max(self.between(start := max(after, until - stride), until), default=None)):
            if start == after:
                break
            stride *= 8
        return found


def _from_cron(typed: object, zone: str | None) -> Calendar:
    if not isinstance(typed, str) or len(typed) > _MAX_CHARACTERS:
        raise InvalidSchedule(f"cron must be text of up to {_MAX_CHARACTERS} characters, like '0 2 * * *'")
    text = typed.strip()
    if prefix := re.match(r"(?:CRON_)?TZ\s*=\s*(\S+)\s*", text, re.IGNORECASE):
        named, text = _zone_name(prefix[1].strip("\"'")), text[prefix.end() :]
        if zone not in (None, named):
            raise InvalidSchedule(
                f"cron names the time zone {named}, but timezone is {zone}. Give one of them."
            )
        zone = named
    if text.lower().startswith("@every"):
        return Calendar(None, _interval(text[len("@every") :]), zone or "UTC")
    if text.startswith("@") and text.lower() not in _NICKNAMES:
        raise InvalidSchedule(f"cron {typed!r} is unknown. {suggest(text, [*_NICKNAMES, '@every'])}")
    calendar = Calendar(" ".join(_fields(_NICKNAMES.get(text.lower(), text), typed)), None, zone or "UTC")
    try:
        calendar.next(_EPOCH + timedelta(days=20_000))
    except (CronSimError, StopIteration):
        raise InvalidSchedule(
            f"cron {typed!r} never fires: no date fits its day-of-month, month and day-of-week fields"
        ) from None
    return calendar


def _fields(text: str, typed: str) -> list[str]:
    fields = _LONG_NAMES.sub(lambda name: name[0][:3], re.sub(r"\s*,\s*", ",", text).upper()).split()
    if len(fields) != len(_FIELDS):
        raise InvalidSchedule(
            f"cron {typed!r} has {len(fields)} fields, and needs five: {', '.join(_FIELDS)}. "
            "For seconds, write '@every 30s'."
        )
    fields[2], fields[4] = ("*" if each == "?" else each for each in (fields[2], fields[4]))
    fields[4] = re.sub(r"(?<!SUN)(?<!0)-(SUN|0)\b", "-7", fields[4])
    for index, (name, field) in enumerate(zip(_FIELDS, fields, strict=True)):
        try:
            CronSim(" ".join(field if each == index else "*" for each in range(len(_FIELDS))), _EPOCH)
        except (CronSimError, TypeError):
            raise InvalidSchedule(f"cron {typed!r} has a wrong {name} field: {field!r}") from None
        if any(int(step) > _SPANS[index] for step in re.findall(r"/(\d+)", field)):
            raise InvalidSchedule(
                f"cron {typed!r} has a step beyond the range of its {name} field. "
                "For a plain interval, write '@every 90m'."
            )
    return fields


def _interval(value: object) -> float:
    try:
        interval = seconds(read_duration(value) if isinstance(value, str) else value, "every")
    except ConfigurationError as error:
        raise InvalidSchedule(f"the interval of every is wrong: {error}") from None
    if interval < MIN_INTERVAL:
        raise InvalidSchedule(f"every must be at least {MIN_INTERVAL} s, not {interval:g} s")
    return interval


def _zone_name(value: object) -> str:
    typed = str(value) if isinstance(value, str | tzinfo) else quoted(value)
    name = typed.strip().replace(" ", "_")
    if known := "UTC" if name.upper() == "UTC" else _zone_names().get(name.casefold()):
        return known
    hint = suggest(name, _zone_names().values()) if "/" in name else "Give a name like 'Europe/Berlin'."
    raise InvalidSchedule(f"timezone {quoted(value)} is unknown. {hint}")


@cache
def _zone_names() -> dict[str, str]:
    return {name.casefold(): name for name in zoneinfo.available_timezones() - {"localtime"}}


def _zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else zoneinfo.ZoneInfo(name)
