"""The check of a signal, an update or a start's arguments before a command sends it."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import typer
from msgspec import Raw

from durabbit.cli import text
from durabbit.client import interfaces
from durabbit.client.client import Client
from durabbit.client.run import Run
from durabbit.connection import routes
from durabbit.definitions.interfaces import Kind
from durabbit.definitions.workflow import Workflow
from durabbit.errors import InvalidPayload, NotFound
from durabbit.values import identifier

ForceFlag: TypeAlias = Annotated[
    bool, typer.Option("--force", help="Send it unchecked, as for code that is not deployed yet.")
]


async def to_run(run: Run[Any], kind: Kind, name: str, value: Raw) -> None:
    """Refuse a message that the run is sure not to take, and tell of a doubt."""
    await run._locate_()  # No flag helps a run that is not found.
    await _heed(run._check_(kind, name, value), kind)


async def with_start(client: Client, workflow: Workflow[..., Any], kind: Kind, name: str, value: Raw) -> None:
    """The same for a message to the run that a start makes or joins."""
    connection, id = client._connection_, workflow._settings_.id
    if id and (run := await connection.find(id)) and run.outcome is None and run.workflow == workflow.name:
        await to_run(client.get(id), kind, name, value)
    else:
        name = identifier(name, f"the {kind}'s name")
        await _heed(interfaces.check_first_message(connection, workflow.name, kind, name, value), kind)


async def of_start(
    client: Client, workflow: Workflow[..., Any], args: Sequence[Raw], kwargs: Mapping[str, Raw]
) -> None:
    """Refuse arguments that the workflow is sure not to take, or that have a mistyped key."""
    connection, (_, request) = client._connection_, await client._start_later_(workflow, args, kwargs)
    route = routes.of_run(connection.app, request.started)
    await _heed(interfaces.check_start(connection, client._waiting_, route, args, kwargs), "start")


async def _heed(check: Awaitable[str | None], kind: Kind | Literal["start"]) -> None:
    try:
        doubt = await check
    except (NotFound, InvalidPayload):
        text.tell(f"the {kind} was not sent. To send it all the same, add --force")
        raise
    if doubt and kind == "signal":  # An update's sender hears what becomes of it.
        text.tell(doubt)
