"""Reads a file that names runs, as a person, a shell or a spreadsheet has saved it."""

import codecs
import sys
from pathlib import Path

import msgspec

from durabbit.cli.arguments import UsageError


class _Named(msgspec.Struct):
    """An item of what `list --json` prints."""

    id: str
    run_id: str | None = None


def read(path: str) -> list[str | tuple[str, str]]:
    """The ids in a file, or on stdin for `-`. Those of a JSON array come with their run ids."""
    try:
        body = sys.stdin.buffer.read() if path.strip() == "-" else Path(path).read_bytes()
        is_wide = body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        typed = body.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"--ids {path!r} cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"--ids {path!r} is not text in UTF-8") from None
    try:
        items = msgspec.json.decode(typed, type=list[str | _Named])
    except (msgspec.MsgspecError, RecursionError) as error:
        if '"id":' in typed:  # A bracket alone does not tell, since an id may begin with one.
            raise UsageError(f"--ids {path!r} is not what `list --json` prints: {error}") from None
        return [line for line in typed.replace("\r", "\n").split("\n") if line.strip()]
    return [
        each if isinstance(each, str) else (each.id, each.run_id) if each.run_id else each.id
        for each in items
    ]
