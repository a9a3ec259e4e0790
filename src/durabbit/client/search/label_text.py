"""Labels as a person types them: `key=value`, with commas or line ends between them."""

import csv
from collections.abc import Iterable, Mapping

from durabbit.definitions import options
from durabbit.errors import ConfigurationError
from durabbit.values import identifier, quoted

_MAX_BYTES = 2**16


def read(typed: str, what: str = "labels") -> dict[str, str]:
    """The labels in a text. One that has a comma is in double quotes."""
    lines = (identifier(line, what, max_bytes=_MAX_BYTES) for line in typed.split("\n") if line.strip())
    pairs = (pair for line in lines for pair in next(csv.reader([line], skipinitialspace=True)))
    return options.labels(_pairs(pairs), what)


def write(labels: Mapping[str, str], between: str = ", ") -> str:
    """The reverse of `read`."""
    pairs = (f"{key}={value}" for key, value in labels.items())
    return between.join(
        '"{}"'.format(pair.replace('"', '""')) if "," in pair or pair[0] == '"' else pair for pair in pairs
    )


def _pairs(typed: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in filter(str.strip, typed):
        key, equals, value = map(str.strip, pair.partition("="))
        if not key or not equals:
            raise ConfigurationError(
                f"labels are written key=value, with commas between them, not {quoted(pair)}"
            )
        if found.setdefault(key, value) != value:
            raise ConfigurationError(f"the label {key!r} is given twice, and a run has one value for it")
    return found
