"""Reads values as people type them in a shell."""

import contextlib
import json
import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeAlias

import typer
from msgspec import Raw

IdArgument: TypeAlias = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
JsonFlag: TypeAlias = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
LabelOption: TypeAlias = Annotated[
    list[str] | None, typer.Option("--label", metavar="KEY=VALUE", help="May be repeated.")
]

TAKES_JSON = {"ignore_unknown_options": True}
"""The settings of a command with JSON arguments, so that -5 is a number and not an option."""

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


class UsageError(typer.TyperException):
    exit_code = 2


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


def payload(typed: str, what: str) -> Raw:
    """The JSON as it was typed, so that no digit is lost. The engine checks it against its annotation."""
    try:
        with contextlib.suppress(RecursionError):  # The engine names its limit.
            json.loads(typed, parse_int=str)
    except json.JSONDecodeError as error:
        if option := re.match(r"--?[A-Za-z][\w-]*", typed):
            raise UsageError(f"No such option: {option[0]}") from None
        problem = error.msg.removesuffix(" at")
        raise UsageError(
            f"{what} is not JSON: {problem} at line {error.lineno}, column {error.colno}. "
            """Text needs double quotes, inside single ones for the shell: '"ada"' or '{"name": "ada"}'."""
        ) from None
    return Raw(os.fsencode(typed))


def pairs(typed: Iterable[str] | None, option: str) -> dict[str, str]:
    found = {}
    for each in typed or ():
        key, equals, value = map(str.strip, each.partition("="))
        if not key or not equals:
            raise UsageError(f"{option} takes KEY=VALUE, not {each!r}")
        if key in found:
            raise UsageError(f"{option} gives {key!r} twice")
        found[key] = value
    return found
