"""Reads values as people type them in a shell."""

import re
from typing import Any

import typer

_UNITS = {
    spelling: length
    for length, spellings in {
        0.001: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_PART = re.compile(rf"({_NUMBER})\s*({'|'.join(_UNITS)})(?![a-z])\s*")


def duration(typed: str | float) -> float:
    """In seconds."""
    clean = str(typed).strip().lower()
    if re.fullmatch(_NUMBER, clean):
        return float(clean)
    if not clean or _PART.sub("", clean):
        raise typer.BadParameter(f"{typed!r} is not a duration. Write it like 30, 30s, 500ms or 1h30m.")
    return sum(float(amount) * _UNITS[unit] for amount, unit in _PART.findall(clean))


def duration_option(help: str) -> Any:
    return typer.Option(parser=duration, metavar="DURATION", help=help)
