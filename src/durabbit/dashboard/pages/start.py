"""The page that starts a run of a workflow, a machine or an activity alone."""

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw
from starlette.responses import Response

from durabbit.client import interfaces
from durabbit.client.client import Client
from durabbit.client.search import label_text
from durabbit.connection import routes
from durabbit.connection.routes import Route
from durabbit.connection.task_specs import Choice
from durabbit.dashboard import forms
from durabbit.dashboard.forms import Control, WrongFields
from durabbit.dashboard.guard import Form
from durabbit.dashboard.visits import Visit, once_key, redirect
from durabbit.definitions.interfaces import Parameter
from durabbit.definitions.workflow import Workflow
from durabbit.errors import AlreadyStarted, Error, NotFound, Unavailable
from durabbit.history.payloads.value_types import ValueType
from durabbit.operations import starts
from durabbit.ports.store import StoredRun
from durabbit.telemetry import spans

_ANY_CALL = [
    Parameter("*args", ValueType("array", "list")),
    Parameter("**kwargs", ValueType("object", "dict")),
]


class _Taken(AlreadyStarted):
    """The id is that of this run, which the form has not made."""

    def __init__(self, run: StoredRun) -> None:
        super().__init__(f"the id {run.id!r} belongs to a run of {run.workflow!r} that is {run.status}.")
        self.run = run


async def show(visit: Visit) -> Response:
    return await _page(visit, {})


async def change(visit: Visit) -> Response:
    form = await visit.form(has_payload=True)
    try:
        id, run_id = await _start(visit, form)
    except Error as error:
        return await _page(visit, form, error)
    return redirect("run", id=id, run_id=run_id, done="start")


async def _page(visit: Visit, form: Mapping[str, str], error: Exception | None = None) -> Response:
    client, workflow, parameters = await visit.client(), None, None
    if visit.query.get("workflow", "").strip():
        try:
            workflow = await _workflow(visit)
            parameters = await _parameters(client, workflow)
        except NotFound as unknown:
            error = unknown
    served = [*map(Route.parse, await client._connection_.served_routes())]
    return visit.page(
        "start",
        error,
        workflow=workflow and workflow.name,
        own_id=workflow and workflow._settings_.id,
        is_published=parameters is not None,
        is_served=workflow and any(each.name == workflow.name for each in served),
        controls=_controls(visit, _ANY_CALL if parameters is None else parameters),
        workflows=_names(served, routes.RUNS, client._catalog_.workflows),
        activities=_names(served, routes.ALONE, client._catalog_.activities),
        form=form,
        problems=getattr(error, "problems", {}),
        taken=error.run if isinstance(error, _Taken) else None,
        kept_once=form.get("once") if isinstance(error, Unavailable) else None,
    )


async def _start(visit: Visit, form: Form) -> tuple[str, str]:
    """Start the run, unless this form has. Returns its id and its run id."""
    client, workflow, key = (
        await visit.client(),
        await _workflow(visit),
        once_key(form) or secrets.token_hex(16),
    )
    connection, parameters = client._connection_, await _parameters(client, workflow)
    parameters = _ANY_CALL if parameters is None else parameters
    args, kwargs = _call(parameters, forms.read(_controls(visit, parameters), form, visit.zone))
    id = form.get("id", "").strip() or workflow._settings_.id or f"{workflow.name[:100]}-{key[:32]}"
    # Whatever the decorator says, a form replaces no run, and a repeat of it makes no second one.
    options: dict[str, Any] = {"id": id, "if_running": "fail", "if_closed": "fail"}
    if labels := label_text.read(form.get("labels", "")):
        options["labels"] = workflow._settings_.labels | labels
    if delay := form.get("delay", "").strip():
        options["delay"] = forms.duration(delay, "the delay") or None
    _, request = await client._start_later_(workflow.options(**options), args, kwargs)
    route = routes.of_run(connection.app, request.started)
    await interfaces.check_start(connection, client._waiting_, route, args, kwargs)

    request.keys = {(mark := f"start/{key}"): None}
    if (taken := await connection.find(id)) and taken.outcome and taken.run_id == form.get("after"):
        request.choice = Choice(taken.run_id)
    with contextlib.suppress(AlreadyStarted):
        await starts.start(connection, request, spans.current())
        return id, request.started.run_id
    taken = await client.get(id)._locate_()
    if mark not in await connection.store.keys(taken.run_id):
        raise _Taken(taken)
    return id, taken.run_id


async def _workflow(visit: Visit) -> Workflow[..., Any]:
    workflow = await (await visit.client()).workflow(visit.query.get("workflow", ""))
    if workflow.name.startswith("durabbit."):
        raise NotFound(f"{workflow.name!r} is durabbit's own, and cannot be started by hand")
    return workflow


async def _parameters(client: Client, workflow: Workflow[..., Any]) -> list[Parameter] | None:
    interface = await interfaces.published(client._connection_, workflow.name)
    return None if interface is None else interface.parameters


def _controls(visit: Visit, parameters: Sequence[Parameter]) -> list[Control]:
    as_json = visit.query.get("as") == "json"
    return [
        Control(f"argument.{each.name}", each.name, each.type, each.required, as_json) for each in parameters
    ]


def _call(parameters: Sequence[Parameter], values: Mapping[str, Raw]) -> tuple[list[Raw], dict[str, Raw]]:
    """The arguments by position, up to the first that is left to its default, and the others by keyword."""
    args: list[Raw] = []
    kwargs: dict[str, Raw] = {}
    left_out = None
    for each in parameters:
        if (value := values.get(each.name)) is None:
            left_out = left_out or each.name
        elif each.name.startswith("**"):
            kwargs = _split(each, value, dict[str, Raw]) | kwargs
        elif each.name.startswith("*") and left_out:
            raise WrongFields({f"argument.{left_out}": f"“{left_out}” is needed beside “{each.name}”."})
        elif each.name.startswith("*"):
            args += _split(each, value, list[Raw])
        elif left_out or each.by_keyword_only:
            kwargs[each.name] = value
        else:
            args.append(value)
    return args, kwargs


def _split(parameter: Parameter, value: Raw, container: Any) -> Any:
    try:
        return msgspec.json.decode(value, type=container)
    except (msgspec.MsgspecError, RecursionError):
        problem = f"“{parameter.name}” must be a JSON {parameter.type.kind}."
        raise WrongFields({f"argument.{parameter.name}": problem}) from None


def _names(served: Sequence[Route], kind: str, defined: Mapping[str, object]) -> list[str]:
    names = {*defined, *(each.name for each in served if each.kind == kind)}
    return sorted(name for name in names if not name.startswith("durabbit."))
