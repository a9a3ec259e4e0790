"""`durabbit list`, `describe` and `history`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from durabbit.cli import arguments, events, output, text
from durabbit.cli.arguments import IdArgument, JsonFlag, LabelOption
from durabbit.cli.target import connected
from durabbit.client.client import Client
from durabbit.client.description import PendingActivity, RunInfo
from durabbit.values import Status

commands = typer.Typer()

_ROWS_FOR_PEOPLE = 100


@commands.command("list")
@connected
async def list_runs(
    client: Client,
    status: Annotated[str | None, typer.Option("--status", metavar="STATUS", help=", ".join(Status))] = None,
    workflow: Annotated[str | None, typer.Option(metavar="NAME", help="Only its runs.")] = None,
    label: LabelOption = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"By default {_ROWS_FOR_PEOPLE}, or all with --json."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the runs that match every filter, newest first."""
    limit = limit or (None if as_json else _ROWS_FOR_PEOPLE)
    runs: list[RunInfo] = []
    async for run in client.list(status=status, workflow=workflow, labels=arguments.pairs(label, "--label")):
        if len(runs) == limit:
            text.tell(f"only the newest {limit} are shown. Raise --limit for more.")
            break
        runs.append(run)
    if as_json:
        output.json_array(runs)
    elif runs:
        output.table(map(_row, runs), ("ID", "WORKFLOW", "STATUS", "STARTED", "CLOSED", "LABELS"))
    else:
        text.tell("no runs found")


@commands.command()
@connected
async def describe(client: Client, id: IdArgument, as_json: JsonFlag = False) -> None:
    """Show a run's status, and what keeps it from moving."""
    run = await client.get(id).describe()
    if as_json:
        output.json(run)
    else:
        output.table((name, value) for name, value in _facts(run) if value)


@commands.command()
@connected
async def history(
    client: Client,
    id: IdArgument,
    earlier: Annotated[
        bool, typer.Option("--earlier", help="Include what came before continue-as-new or a retry.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's events. With --json, whole and as durabbit.testing.replay reads them."""
    recorded = await client.get(id).history(earlier=earlier)
    if as_json:
        output.json_array(recorded)
    else:
        output.table(events.rows(recorded), events.HEADER)


def _row(run: RunInfo) -> tuple[str, ...]:
    closed = output.local_time(run.closed_at) if run.closed_at else ""
    return run.id, run.workflow, run.status, output.local_time(run.started_at), closed, _labels(run)


def _facts(run: RunInfo) -> Iterator[tuple[str, str | None]]:
    yield "id", run.id
    yield "run id", run.run_id
    yield "workflow", run.workflow
    yield "queue", run.queue
    yield "status", run.status
    yield "labels", _labels(run)
    yield "started", output.local_time(run.started_at)
    yield "closed", output.local_time(run.closed_at) if run.closed_at else None
    yield "cancel", "requested" if run.cancel_requested else None
    yield "reason", run.reason
    for number, line in enumerate((run.error or "").split("\n")):
        yield "" if number else "error", line
    for activity in run.activities:
        yield "activity", _progress(activity)
    for note in run.notes:
        yield "note", note


def _progress(activity: PendingActivity) -> str:
    when = f" at {output.local_time(activity.retry_at)}" if activity.retry_at else ""
    after = f", after {activity.last_error}" if activity.last_error else ""
    state = f"{activity.state}{when}, attempt {activity.attempt}{after}"
    return f"{activity.name} on queue {activity.queue}: {state}"


def _labels(run: RunInfo) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(run.labels.items()))
