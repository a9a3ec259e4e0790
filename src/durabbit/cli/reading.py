"""`durabbit describe`, `diagnose` and `history`."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import typer

from durabbit.cli import events, following, output, text
from durabbit.cli.arguments import IdArgument, JsonFlag, RunIdOption
from durabbit.cli.starting import tell_obstacles
from durabbit.cli.target import connected
from durabbit.client import interfaces
from durabbit.client.client import Client
from durabbit.client.description import PendingActivity, RunInfo
from durabbit.client.run import Run
from durabbit.history import events as ev
from durabbit.machines.handle import Process
from durabbit.values import storable

_HEARTBEAT_CHARACTERS = 200

commands = typer.Typer()


def show_runs(runs: list[RunInfo], as_json: bool, failing: Container[str] = ()) -> None:
    """Print runs as a table, or as JSON. `failing` has the run ids of cron series that fail."""
    if as_json:
        output.json_array(runs)
    elif runs:
        rows = (_row(run, run.run_id in failing) for run in runs)
        output.table(rows, ("ID", "WORKFLOW", "STATUS", "STARTED", "CLOSED", "LABELS"))
    else:
        text.tell("no runs found")


@commands.command()
@connected
async def describe(
    client: Client, id: IdArgument, run_id: RunIdOption = None, as_json: JsonFlag = False
) -> None:
    """Show a run's status, and what keeps it from moving."""
    run = await (handle := client.get(id, run_id=run_id)).describe(children=True)
    if run.build is None and run.closed_at is None:
        awaited = await interfaces.awaited(client._connection_, client._waiting_, await handle._locate_())
        run = replace(run, signals=awaited[0], updates=awaited[1]) if awaited else run
    if as_json:
        output.json(run)
    else:
        output.table((name, value) for name, value in _facts(run) if value)


@commands.command()
@connected
async def diagnose(client: Client, id: IdArgument, as_json: JsonFlag = False) -> None:
    """Say why a run is not moving, what in its history will hurt, and what to do."""
    run: Run[Any] = Process(client.get(id))  # It may be one, and then has more to tell.
    findings = await run.diagnose()
    if as_json:
        output.json_array(findings)
    elif findings:
        output.table(row for each in findings for row in ((each.kind, each.message), ("", each.mitigation)))
    else:
        output.line(f"run {run.id!r} is {(await run.describe()).status}, with no findings")


@commands.command()
@connected
async def history(
    client: Client,
    id: IdArgument,
    run_id: RunIdOption = None,
    earlier: Annotated[
        bool, typer.Option("--earlier", help="Include what came before continue-as-new or a retry.")
    ] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run closes.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's events. With --json, whole and as durabbit.testing.replay reads them."""
    run = client.get(id, run_id=run_id)
    if follow:
        return await _follow(run, earlier, as_json)
    recorded = await run.history(earlier=earlier)
    if as_json:
        return output.json_array(recorded)
    return output.table(map(events.Rows(), recorded), events.HEADER)


async def _follow(run: Run[Any], earlier: bool, as_json: bool) -> None:
    await tell_obstacles(run)
    row_of = events.Rows()
    if not as_json:
        output.line(events.aligned(events.HEADER))
    async for stored in following.follow(run, earlier=earlier, whole=as_json):
        event = ev.shown(stored)
        if as_json:
            output.json(event)
        else:
            output.line(events.aligned(row_of(event)))


def _row(run: RunInfo, is_failing: bool) -> tuple[str, ...]:
    closed = output.local_time(run.closed_at) if run.closed_at else ""
    status = run.status + (" (superseded)" if run.superseded else " (failing)" if is_failing else "")
    return run.id, run.workflow, status, output.local_time(run.started_at), closed, _labels(run)


def _facts(run: RunInfo) -> Iterator[tuple[str, str | None]]:
    yield "id", run.id
    yield "run id", run.run_id
    yield "workflow", run.workflow
    yield "queue", run.queue
    yield "priority", str(run.priority) if run.priority else None
    yield "status", run.status
    yield "reset from", run.reset_from
    yield "superseded by", run.superseded_by
    yield "build", f"{run.build} (pinned)" if run.pinned else run.build
    yield "labels", _labels(run)
    yield "started", output.local_time(run.started_at)
    yield "cron", run.cron
    yield "waits until", output.local_time(run.not_before) if run.not_before else None
    yield "closed", output.local_time(run.closed_at) if run.closed_at else None
    yield "cancel", "requested" if run.cancel_requested else None
    yield "reason", run.reason
    for number, line in enumerate((run.error or "").split("\n")):
        yield "" if number else "error", line
    for activity in run.activities:
        yield "activity", _progress(activity)
        if activity.heartbeat is not None:
            details = msgspec.json.encode(activity.heartbeat).decode()
            yield "heartbeat", storable(details, _HEARTBEAT_CHARACTERS)
    for name in run.signals:
        yield "signal", f"{name}: awaited"
    for name in run.updates:
        yield "update", f"{name}: handled"
    if children := run.children:
        yield "children", f"{children.total}: {_counts(children.statuses)}"
        yield "held up", _counts(children.held_by)
        for child in children.troubled:
            yield "child", f"{child.id}: {(child.held_by or child.status).replace('_', ' ')}"
    for lock in run.locks:
        times = f", {lock.count} times" if lock.count > 1 else ""
        yield "lock", f"{lock.name}: {lock.state} since {output.local_time(lock.since)}{times}"
    for note in run.notes:
        yield "note", note


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())


def _progress(activity: PendingActivity) -> str:
    when = f" at {output.local_time(activity.retry_at)}" if activity.retry_at else ""
    after = f", after {activity.last_error}" if activity.last_error else ""
    state = f"{activity.state}{when}, attempt {activity.attempt}{after}"
    key = "" if activity.key is None else f" for key {activity.key!r}"
    return f"{activity.name}{key} on queue {activity.queue}: {state}"


def _labels(run: RunInfo) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(run.labels.items()))
