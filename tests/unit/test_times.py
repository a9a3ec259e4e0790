"""Times as people type them."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from durabbit.times import UnclearTime, bound, day, moment, time_of_day

BERLIN = ZoneInfo("Europe/Berlin")


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("2026-03-01", "2026-02-28 23:00"),
        (" 2026/3/1\r\n", "2026-02-28 23:00"),
        ("20260301", "2026-02-28 23:00"),
        ("1 March 2026", "2026-02-28 23:00"),
        ("MAR 1st, 2026", "2026-02-28 23:00"),
        ("1 august 2026 9:05", "2026-08-01 07:05"),
        ("2026-03-01  14:30", "2026-03-01 13:30"),
        ("2026-03-01t14:30:15.5", "2026-03-01 13:30:15.5"),
        ("2026-03-01T14:30:00Z", "2026-03-01 14:30"),
        ("2026-03-01 14:30 UTC", "2026-03-01 14:30"),
        ("2026-03-01 14:30:00 -0500", "2026-03-01 19:30"),
        ("2026-03-01 14:30 utc+02:00", "2026-03-01 12:30"),
        ("March 1, 2026 at 2:30 PM", "2026-03-01 13:30"),
        ("2026-03-01 12am", "2026-02-28 23:00"),
        ("2026-10-25 02:30+01:00", "2026-10-25 01:30"),
    ],
)
def test_a_time_is_read_as_people_write_it(typed, utc):
    assert moment(typed, "START", zone=BERLIN) == datetime.fromisoformat(utc).replace(tzinfo=UTC)


def test_a_date_that_ends_a_range_takes_in_its_whole_day():
    last = moment("2026-03-29", "END", zone=BERLIN, end_of_day=True)
    assert last == datetime(2026, 3, 29, 21, 59, 59, 999999, UTC)
    assert moment("2026-03-29 00:00Z", "END", end_of_day=True) == datetime(2026, 3, 29, tzinfo=UTC)


@pytest.mark.parametrize(
    ("typed", "hours"), [("Now", 0), ("2h ago", -2), ("2 Days", -48), ("in 90 min", 1.5)]
)
def test_a_time_can_be_counted_from_now(typed, hours):
    before = datetime.now(UTC)
    assert before <= moment(typed, "START") - timedelta(hours=hours) <= datetime.now(UTC)


def test_a_day_can_be_named():
    before, found = datetime.now(UTC), moment("Yesterday 14:00", "START", zone=UTC)
    assert (found + timedelta(days=1)).date() in (before.date(), datetime.now(UTC).date())
    assert found.hour == 14


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("01/02/2026", "day or the month first"),
        ("1.2.26 14:00", "day or the month first"),
        ("2026-03-29 02:30", "when the clocks change"),
        ("2026-10-25 02:30", "when the clocks change"),
        ("1969-01-01", "between 1970"),
        *(
            (each, "is not a time")
            for each in ["", "soon", "2026", "202611", "2026-02-30", "2026-03-01 25:00"]
        ),
        *((each, "is not a time") for each in ["2026-03-01 13pm", "2026-03-01 14:00 CST", "9" * 30 + "d"]),
    ],
)
def test_an_unclear_time_is_refused(typed, cause):
    with pytest.raises(UnclearTime, match=f"^START .*{cause}"):
        moment(typed, "START", zone=BERLIN)


def test_a_date_or_a_time_of_day_alone():
    assert day(" March 1st, 1965 ", "it").isoformat() == "1965-03-01"
    assert [str(time_of_day(each, "it")) for each in (" 9 PM", "07:05+01:00")] == [
        "21:00:00",
        "07:05:00+01:00",
    ]
    for read, typed in (
        (day, "2026-03-01 14:30"),
        (time_of_day, "25:00"),
        (time_of_day, "9"),
    ):
        with pytest.raises(UnclearTime):
            read(typed, "it")


NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("typed", "is_end", "utc"),
    [
        ("2026-03-01 10:30:44", True, "2026-03-01 10:30:44.999999"),
        ("2026-03-01 10:30:44", False, "2026-03-01 10:30:44"),
        ("2026-03-01 10:30:44.000", True, "2026-03-01 10:30:44"),
        ("9am", False, "2026-03-01 09:00"),
        ("today 11pm", False, "2026-03-01 23:00"),
        ("1h ago", True, "2026-03-01 11:00"),
    ],
)
def test_the_end_of_a_span_has_all_of_its_second(typed, is_end, utc):
    found = bound(typed, "--until", zone=UTC, is_end=is_end, now=NOON)
    assert found == datetime.fromisoformat(utc).replace(tzinfo=UTC)


@pytest.mark.parametrize("typed", ["11pm", " 11 PM", "23:00"])
def test_a_time_of_day_that_has_not_come_may_mean_last_night(typed):
    with pytest.raises(UnclearTime, match=r"has not come yet today\. Write 'yesterday (11|23)"):
        bound(typed, "--since", zone=UTC, is_end=False, now=NOON)
