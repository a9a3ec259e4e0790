"""Reads points in time as people type them."""

import contextlib
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from durabbit.errors import ConfigurationError
from durabbit.values import quoted, read_duration

_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_YEAR_LAST = re.compile(r"\d{1,2}[/.-]\d{1,2}[/.-]\d{2}(\d{2})?")
_CLOCK = re.compile(
    r"""(?:^|\ |(?<=\d)t) (?P<hour>\d{1,2}) (?=:|\ ?[ap]m) (?P<rest>(?::\d\d){0,2} (?:[.,]\d+)?)
    \ ?(?P<half>[ap]m)? \ ?(?P<utc>z|utc|gmt)? \ ?(?P<offset>[+-]\d\d(?::?\d\d)?)?$""",
    re.VERBOSE,
)
_YEARS = range(1970, 9000)


class UnclearTime(ConfigurationError):
    """Raised for a text that names no one time."""


def moment(
    typed: str,
    what: str,
    *,
    zone: tzinfo | None = None,
    end_of_day: bool = False,
    now: datetime | None = None,
) -> datetime:
    """Read a point in time.

    A time with no offset is in `zone`, or else local. A date alone is its first instant, or its last.
    """
    clean = _cleaned(typed)
    now = now or datetime.now(UTC)
    try:
        found = _relative(clean, now) or _absolute(clean, zone, end_of_day, now)
        if found.year in _YEARS:
            return found.astimezone(UTC)
        problem = "is not between 1970 and 9000"
    except _Unclear as error:
        problem = str(error)
    except (ValueError, OverflowError):
        problem = "is not a time. Write it like 2026-03-01, '2026-03-01 14:30', yesterday or '2h ago'"
    raise UnclearTime(f"{what} {quoted(typed)} {problem}.")


def bound(typed: str, what: str, *, zone: tzinfo | None, is_end: bool, now: datetime) -> datetime:
    """Read one end of a span in the past, as `moment` does. Tables show seconds, so an end has all of its."""
    found, clock = moment(typed, what, zone=zone, end_of_day=is_end, now=now), _CLOCK.search(_cleaned(typed))
    if clock and not clock.start() and found > now:
        advice = f"Write 'yesterday {clock[0]}' or 'today {clock[0]}'"
        raise UnclearTime(f"{what} {quoted(typed)} has not come yet today. {advice}.")
    is_whole = clock and not re.search("[.,]", clock["rest"])
    return found.replace(microsecond=999_999) if is_end and is_whole else found


def day(typed: str, what: str, *, zone: tzinfo | None = None) -> date:
    """Read a date of any year. `zone` says which day is today."""
    try:
        return _date(_cleaned(typed), zone, datetime.now(UTC))
    except _Unclear as error:
        problem = str(error)
    except ValueError:
        problem = "is not a date. Write it like 2026-03-01, '1 March 2026' or tomorrow"
    raise UnclearTime(f"{what} {quoted(typed)} {problem}.")


def time_of_day(typed: str, what: str) -> time:
    """Read a time with no date. It has an offset only if one was typed."""
    with contextlib.suppress(ValueError):
        if clock := _CLOCK.fullmatch(_cleaned(typed)):
            return _time(clock)
    raise UnclearTime(f"{what} {quoted(typed)} is not a time of day. Write it like 14:30 or 9pm.")


def _cleaned(typed: str) -> str:
    return " ".join(re.sub(r",(?!\d)| at ", " ", typed.lower()).split())


class _Unclear(Exception):
    """Why a text that is well formed still names no one time."""


def _relative(clean: str, now: datetime) -> datetime | None:
    if clean.startswith("in "):
        return now + timedelta(seconds=read_duration(clean.removeprefix("in ")))
    if re.fullmatch(r"[^:]*[a-z]", clean):  # A bare number could as well be a year.
        with contextlib.suppress(ConfigurationError):
            return now - timedelta(seconds=read_duration(clean.removesuffix(" ago")))
    return now if clean == "now" else None


def _absolute(clean: str, zone: tzinfo | None, end_of_day: bool, now: datetime) -> datetime:
    if (clock := _CLOCK.search(clean)) is None:
        start = datetime.combine(_date(clean, zone, now) + timedelta(days=end_of_day), time(), zone)
        return start.astimezone(UTC) - timedelta(microseconds=end_of_day)
    of_day = _time(clock)
    zone = of_day.tzinfo or zone
    found = datetime.combine(_date(clean[: clock.start()] or "today", zone, now), of_day, zone)
    if found.timestamp() != found.replace(fold=1).timestamp():
        raise _Unclear("is skipped or repeated when the clocks change. Add its offset, such as +01:00")
    return found


def _time(clock: re.Match[str]) -> time:
    hour = int(clock["hour"])
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if clock["half"] == "pm" else 0)
    offset = clock["offset"] or ("Z" if clock["utc"] else "")
    return time.fromisoformat(f"{hour:02}{clock['rest']}{offset}")


def _date(clean: str, zone: tzinfo | None, now: datetime) -> date:
    if clean in _DAYS:
        return now.astimezone(zone).date() + timedelta(days=_DAYS[clean])
    if _YEAR_LAST.fullmatch(clean):
        raise _Unclear("has the day or the month first, and they look alike. Write it like 2026-03-01")
    if not clean.isdecimal() or len(clean) == len("20260301"):
        for form in _DATES:
            with contextlib.suppress(ValueError):
                return datetime.strptime(re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", clean), form).date()
    raise ValueError
