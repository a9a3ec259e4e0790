"""`durabbit signal`, `query` and `update`."""

from typing import Annotated, TypeAlias

import typer

from durabbit.cli import arguments, message_checks, output
from durabbit.cli.arguments import IdArgument, JsonFlag, KeyOption, TakesJson
from durabbit.cli.bulk import Many, OptionalId, for_many
from durabbit.cli.control import report
from durabbit.cli.message_checks import ForceFlag
from durabbit.cli.starting import tell_obstacles
from durabbit.cli.target import connected
from durabbit.client.bulk.actions import BulkAction
from durabbit.client.client import Client
from durabbit.operations.control import has_had_signal

commands = typer.Typer()

_Name: TypeAlias = Annotated[str, typer.Argument(metavar="NAME")]
_Value: TypeAlias = Annotated[str, typer.Argument(metavar="JSON", help="The value.")]


@commands.command(cls=TakesJson)
@connected
@for_many
async def signal(
    client: Client,
    id: OptionalId = None,
    name: Annotated[str | None, typer.Argument(metavar="NAME")] = None,
    value: Annotated[str | None, typer.Argument(metavar="JSON", help="The value.")] = None,
    key: KeyOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
    *,
    many: Many,
) -> None:
    """Send a signal to a run, or to many."""
    if id is not None and value is None and await many.leaves_no_id(client, id):
        id, name, value = None, id, name  # Each argument has come one place earlier.
    run, raw = many.single(client, id), arguments.payload("null" if value is None else value, "the value")
    if name is None:
        raise arguments.UsageError("give the signal's name")
    if run is None:
        await many.apply(client, id, BulkAction.signal(name, raw, key=key, check=not force), as_json)
        return
    if not force:
        await message_checks.to_run(run, "signal", name, raw)
    what = f"was sent signal {name!r}"
    if key and await has_had_signal(client._connection_, await run._locate_(), name.strip(), key.strip()):
        what = f"has had signal {name!r} with this key already"
    await run.signal(name, raw, key=key)
    await report(run, what, as_json)


@commands.command(cls=TakesJson)
@connected
async def query(
    client: Client,
    id: IdArgument,
    name: _Name,
    value: Annotated[str | None, typer.Argument(metavar="JSON", help="The value, if it takes one.")] = None,
    timeout: Annotated[float, arguments.duration_option("How long to wait for a worker.")] = 10,
    as_json: JsonFlag = False,
) -> None:
    """Ask a run a question, and print the answer as JSON."""
    raw = None if value is None else arguments.payload(value, "the value")
    output.json(await client.get(id).query(name, raw, timeout=timeout))


@commands.command(cls=TakesJson)
@connected
async def update(
    client: Client,
    id: IdArgument,
    name: _Name,
    value: _Value = "null",
    key: KeyOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Send an update to a run, and print its result as JSON."""
    run, raw = client.get(id), arguments.payload(value, "the value")
    if not force:
        await message_checks.to_run(run, "update", name, raw)
    await tell_obstacles(run)
    output.json(await run.update(name, raw, key=key))
