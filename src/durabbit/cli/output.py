"""What commands print on stdout: tables for people, and JSON for scripts."""

import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from typing import TypeVar

import msgspec

from durabbit.cli import text
from durabbit.values import Status

T = TypeVar("T")

ROWS_FOR_PEOPLE = 100

_COLOURS = {
    Status.RUNNING: "cyan",
    Status.PAUSED: "yellow",
    Status.STALLED: "bold red",
    Status.COMPLETED: "green",
    Status.FAILED: "red",
    Status.TIMED_OUT: "red",
    "ok": "green",
    "warning": "yellow",
    "failure": "bold red",
}


def line(message: str) -> None:
    """Print one line, with its control characters escaped."""
    print(text.escaped(message), flush=True)


def json(value: object) -> None:
    """Print a value as JSON."""
    _write(_encoded(value))


def json_array(items: Iterable[object]) -> None:
    """Print a JSON array with an item to a line, which suits grep and diff as well as a parser."""
    lines = ",\n".join(map(_encoded, items))
    _write(f"[\n{lines}\n]" if lines else "[]")


def _encoded(value: object) -> str:
    return text.escaped_json(msgspec.json.encode(value).decode())


def _write(document: str) -> None:
    sys.stdout.buffer.write(f"{document}\n".encode())
    sys.stdout.buffer.flush()


async def first_rows(items: AsyncIterator[T], limit: int | None, as_json: bool, first: str) -> list[T]:
    """As many as `--limit` allows. If there are more it says so, and calls those that it gives `first`."""
    limit = limit or (None if as_json else ROWS_FOR_PEOPLE)
    found: list[T] = []
    async for item in items:
        if len(found) == limit:
            text.tell(f"only the {first} {limit} are shown. Raise --limit for more.")
            break
        found.append(item)
    return found


def local_time(moment: datetime, precision: str = "seconds") -> str:
    """A moment in the local time zone, for a table."""
    return moment.astimezone().replace(tzinfo=None).isoformat(" ", precision)


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> None:
    """Print rows in columns.

    No cell is cut or wrapped, so that an id can be copied and a line can be searched.
    """
    # Rich is slow to import, and a worker never needs it.
    from rich.console import Console
    from rich.text import Text

    def cell(value: str) -> Text:
        return Text(text.escaped(value), _COLOURS.get(value, "") if isinstance(value, StrEnum) else "")

    cells = [[Text(title, "bold") for title in header]] if header else []
    cells += [[cell(value) for value in row] for row in rows]
    for column in list(zip(*cells, strict=True))[:-1]:
        width = max(each.cell_len for each in column)
        for each in column:
            each.pad_right(width - each.cell_len)
    console = Console(soft_wrap=True)
    for row in cells:
        joined = Text("  ").join(row)
        joined.rstrip()
        console.print(joined)
