"""`durabbit replay`: would today's code take these runs up?"""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from durabbit import testing
from durabbit.app import App
from durabbit.cli import output, progress, text
from durabbit.cli.arguments import JsonFlag, UsageError
from durabbit.cli.filters import Filter, filtered
from durabbit.cli.target import Target, targeted
from durabbit.cli.text import counted
from durabbit.client.client import Client
from durabbit.client.description import RunInfo
from durabbit.errors import Error, NotFound, Unavailable
from durabbit.history import events as ev

commands = typer.Typer()

_Replays: TypeAlias = list[tuple[str, Callable[[], Awaitable[None]]]]


@commands.command()
@targeted
@filtered
def replay(
    target: Target,
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="By default, every open run.")] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="What `history --json` printed, or a folder of that. May be repeated."
        ),
    ] = None,
    closed: Annotated[bool, typer.Option("--closed", help="Take closed runs too.")] = False,
    as_json: JsonFlag = False,
    *,
    chosen: Filter,
) -> None:
    """Check histories against the app's code, before a deploy. No activity runs, and nothing is changed."""
    if sum(map(bool, (ids, file, chosen or closed))) > 1:
        raise UsageError("replay takes ids, or --file, or filters, but only one of the three")
    app = target.load()

    async def from_store(client: Client) -> None:
        if ids:
            runs = [await client.get(id).describe() for id in ids]
        elif closed or chosen.status:
            runs = [run async for run in chosen.runs(client)]
        else:
            runs = await chosen.open_runs(client)
        await _check([(run.id, partial(_replay_stored, app, client, run)) for run in runs], as_json)

    if file:
        asyncio.run(_check([(str(path), partial(_replay, app, path)) for path in _files(file)], as_json))
    else:
        target.run(from_store)


def _files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
        elif inside := sorted(each for each in path.rglob("*") if each.suffix.lower() == ".json"):
            yield from inside
        else:
            raise NotFound(f"the folder {path} has no .json file")


async def _replay_stored(app: App, client: Client, run: RunInfo) -> None:
    try:
        history = await client._handle(run.id, None, run.run_id).history()
    except NotFound:
        return  # It has been deleted since, so no code will meet it.
    await _replay(app, history)


async def _replay(app: App, history: list[ev.Event] | Path) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # A workflow's prints must not get into the answer.
        await testing.replay(app, history)


async def _check(replays: _Replays, as_json: bool) -> None:
    results: list[tuple[str, str | None]] = []
    with progress.bar("replay", len(replays)) as advance:
        for source, attempt in replays:
            results.append((source, await _problem(attempt)))
            advance()
    failures = [(source, problem) for source, problem in results if problem]
    if as_json:
        output.json_array({"source": source, "error": problem} for source, problem in results)
    elif failures:
        output.table(failures, ("HISTORY", "PROBLEM"))
    else:
        output.line(f"{counted(len(results), 'run')} replayed with no problem")
    if failures:
        raise typer.TyperException(f"{len(failures)} of {counted(len(results), 'run')} did not replay")


async def _problem(attempt: Callable[[], Awaitable[None]]) -> str | None:
    try:
        await attempt()
    except Unavailable:
        raise
    except Error as error:
        return str(error)
    except Exception as error:
        return text.unexpected(error)
    return None
