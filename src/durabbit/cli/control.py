"""The commands that change a run from outside its code. Each also takes many, as `bulk.py` says."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeAlias

import typer

from durabbit.cli import arguments, output, text
from durabbit.cli.arguments import JsonFlag, UsageError
from durabbit.cli.bulk import Many, OptionalId, for_many
from durabbit.cli.target import connected
from durabbit.client.bulk.actions import BulkAction
from durabbit.client.client import Client
from durabbit.client.run import Run
from durabbit.history import labels
from durabbit.operations.resets import read_point
from durabbit.values import Status

commands = typer.Typer()

Reason: TypeAlias = Annotated[str | None, typer.Option(metavar="TEXT", help="Kept in the history.")]
_Point: TypeAlias = Annotated[
    str | None,
    typer.Option(
        metavar="POINT", help="A position in the history, or a call's name. By default, what ended the run."
    ),
]


@commands.command()
@connected
@for_many
async def cancel(
    client: Client, id: OptionalId = None, reason: Reason = None, as_json: JsonFlag = False, *, many: Many
) -> None:
    """Cancel a run, or many. Their cleanup runs."""
    if (run := many.single(client, id)) is None:
        return await many.apply(client, id, BulkAction.cancel(reason), as_json)
    return await _close(run, Run.cancel, reason, "was asked to cancel", as_json)


@commands.command()
@connected
@for_many
async def terminate(
    client: Client, id: OptionalId = None, reason: Reason = None, as_json: JsonFlag = False, *, many: Many
) -> None:
    """Close a run, or many, at once and with no cleanup."""
    if (run := many.single(client, id)) is None:
        return await many.apply(client, id, BulkAction.terminate(reason), as_json)
    return await _close(run, Run.terminate, reason, "was terminated", as_json)


@commands.command()
@connected
@for_many
async def accept(
    client: Client, id: OptionalId = None, reason: Reason = None, as_json: JsonFlag = False, *, many: Many
) -> None:
    """Let a run, or many, go on after its arguments differed on replay."""
    if (run := many.single(client, id)) is None:
        return await many.apply(client, id, BulkAction.accept_arguments(reason), as_json)
    await run.accept_arguments(reason)
    return await report(run, "was accepted", as_json)


@commands.command()
@connected
@for_many
async def pause(client: Client, id: OptionalId = None, as_json: JsonFlag = False, *, many: Many) -> None:
    """Run no more of the code of a run, or of many, until it is resumed."""
    if (run := many.single(client, id)) is None:
        return await many.apply(client, id, BulkAction.pause(), as_json)
    was_paused = (await run._locate_()).status == Status.PAUSED
    await run.pause()
    return await report(run, "had been paused already" if was_paused else "was paused", as_json)


@commands.command()
@connected
@for_many
async def resume(client: Client, id: OptionalId = None, as_json: JsonFlag = False, *, many: Many) -> None:
    """Let a paused run, or many, go on."""
    if (run := many.single(client, id)) is None:
        return await many.apply(client, id, BulkAction.resume(), as_json)
    was_running = (await run._locate_()).status == Status.RUNNING
    await run.resume()
    return await report(run, "was not paused" if was_running else "was resumed", as_json)


@commands.command()
@connected
@for_many
async def label(
    client: Client,
    id: OptionalId = None,
    typed: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="The labels to set.")] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A label to remove. May be repeated.")
    ] = None,
    as_json: JsonFlag = False,
    *,
    many: Many,
) -> None:
    """Set or remove labels of a run, or of many, open or closed."""
    if id is not None and await many.leaves_no_id(client, id):
        typed = [id, *(typed or ())]
        id = None
    given = arguments.pairs(typed, "label")
    if not (given or remove):
        raise UsageError("give a label as KEY=VALUE, or --remove KEY")
    if empty := [key for key, value in given.items() if not value]:  # Perhaps a variable that is not set.
        raise UsageError(f"label {empty[0]!r} has no value. To remove a label, give --remove KEY")
    if odd := [key for key in remove or () if "=" in key]:
        raise UsageError(f"--remove takes only a key, not {odd[0]!r}")
    if (run := many.single(client, id)) is None:
        return await many.apply(client, id, BulkAction.label(given, **dict.fromkeys(remove or ())), as_json)
    await run.label(given, **dict.fromkeys(remove or ()))
    return await report(
        run, f"has the labels: {labels.as_text((await run.describe()).labels) or 'none'}", as_json
    )


@commands.command()
@connected
@for_many
async def retry_now(client: Client, id: OptionalId = None, as_json: JsonFlag = False, *, many: Many) -> None:
    """End the backoffs of a run, or of many, so that the next attempts begin at once."""
    if (run := many.single(client, id)) is None:
        await many.apply(client, id, BulkAction.retry_now(), as_json)
        return
    ended = await run.retry_now()
    if as_json:
        output.json({"id": run.id, "ended": ended})
    elif ended:
        output.line(f"run {run.id!r} had {text.counted(ended, 'backoff')} ended")
    else:
        output.line(f"run {run.id!r} is in no backoff. `durabbit diagnose` says what it waits for")


@commands.command()
@connected
@for_many
async def reset(
    client: Client,
    id: OptionalId = None,
    to: _Point = None,
    reason: Reason = None,
    as_json: JsonFlag = False,
    *,
    many: Many,
) -> None:
    """Take a closed run, or many, up again from an earlier point."""
    point = read_point(to) if to and to.strip() else to
    if (run := many.single(client, id)) is None:
        return await many.apply(client, id, BulkAction.reset(point, reason=reason), as_json)
    await run.reset(point, reason=reason)
    if not run.created:
        new = (await run.describe()).run_id
        text.tell(f"this reset has been done before. To reset the run that it made, give --run-id {new}")
    return await report(run, "was reset" if run.created else "had been reset already", as_json)


@commands.command()
@connected
@for_many
async def delete(client: Client, id: OptionalId = None, as_json: JsonFlag = False, *, many: Many) -> None:
    """Delete a closed run, or many, with its history."""
    if (run := many.single(client, id)) is None:
        return await many.apply(client, id, BulkAction.delete(), as_json)
    last = await run.describe(children=as_json)
    await run.delete()
    return output.json(last) if as_json else output.line(f"run {run.id!r} was deleted")


async def _close(
    run: Run[Any],
    close: Callable[[Run[Any], str | None], Awaitable[None]],
    reason: str | None,
    done: str,
    as_json: bool,
) -> None:
    before = await run.describe()
    await close(run, reason)
    await report(run, f"had already ended: {before.status}" if before.closed_at else done, as_json)


async def report(run: Run[Any], what_happened: str, as_json: bool) -> None:
    """Print what has happened to a run, or its description as JSON."""
    if as_json:
        output.json(await run.describe(children=True))
    else:
        output.line(f"run {run.id!r} {what_happened}")
