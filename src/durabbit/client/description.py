"""What a run is doing, for people and scripts."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import msgspec

from durabbit.client import children, locks, missing_keys
from durabbit.client.children import ChildrenInfo
from durabbit.client.deadlocks import Deadlocks
from durabbit.client.locks import LockInfo
from durabbit.client.throttles import ThrottleInfo, of_tasks
from durabbit.connection import task_specs
from durabbit.connection.connection import Connection
from durabbit.connection.routes import BULK_WORKFLOW, Route
from durabbit.diagnostics import findings
from durabbit.errors import MissingKey, UnreadableData
from durabbit.history import events as ev
from durabbit.history import leftovers, payloads, stored
from durabbit.history.payloads import secrets
from durabbit.operations import backoffs
from durabbit.ports.store import LONG_HEARTBEAT, StoredRun, Task
from durabbit.values import FAILURES, Status

_EVENTS_AT_ONCE = 4096
_PREVIEW_BYTES = 200


@dataclass(frozen=True)
class PendingActivity:
    """An activity that a run has called, and that has not ended."""

    name: str
    queue: str
    state: str
    """"queued", "running", "retrying", "cancelling", "lost" with its worker, or "sent" to another program."""
    attempt: int
    retry_at: datetime | None
    last_error: str | None
    heartbeat: Any = field(default=None, hash=False)
    """While it runs: the details of its latest heartbeat that had any, as plain JSON values.

    Of details of 64 KiB or more, it is only the beginning, as text.
    """
    key: str | None = None
    """What its `per` has given."""
    throttle: ThrottleInfo | None = None
    """The one that it waits under."""


@dataclass(frozen=True)
class RunInfo:
    """What the store says of a run, as `describe` and `list` give it."""

    id: str
    run_id: str
    workflow: str
    queue: str
    status: Status
    labels: dict[str, str]
    started_at: datetime
    closed_at: datetime | None
    cancel_requested: bool
    reason: str | None
    """Why it was cancelled or terminated."""
    error: str | None
    """Why it failed or is stalled."""
    activities: list[PendingActivity] = field(default_factory=list)
    """Given by `describe`, and not by `list`."""
    notes: list[str] = field(default_factory=list)
    """What keeps it from moving, or what it has left. Given by `describe`, and not by `list`."""
    cron: str | None = None
    """Given by `describe`, and not by `list`."""
    not_before: datetime | None = None
    """When its delay or backoff ends, or its tick comes, if that is still ahead. Given by `describe`."""
    build: str | None = None
    """The build that took its latest step."""
    reset_from: str | None = None
    """The run id of the run that this one is a reset of."""
    superseded_by: str | None = None
    """The run id of the run that a reset has made of this one."""
    unreceived: dict[str, int] = field(default_factory=dict)
    """How many signals of each name it has closed without receiving. Given by `describe`."""
    pinned: bool = False
    """Whether it stays on its build."""
    locks: list[LockInfo] = field(default_factory=list)
    """Those that it holds or waits for. Given by `describe`."""
    priority: int = 0
    signals: list[str] = field(default_factory=list)
    """The names of those that its code waited for after its latest step. Given by `describe`."""
    updates: list[str] = field(default_factory=list)
    """The names of those that it then had handlers for. Given by `describe`."""
    children: ChildrenInfo | None = None
    """Given by `describe(children=True)`, if it has started any."""
    superseded: bool = False
    """Whether it has been reset, or has failed or timed out and its id has been started again."""


def summary(run: StoredRun) -> RunInfo:
    """What the run's own row says, which is all that `list` gives."""
    cancel, outcome, error = None, None, None if run.outcome else run.stall
    try:
        cancel = run.cancel and ev.decode(run.cancel)
        outcome = run.outcome and ev.decode(run.outcome)
    except UnreadableData as unreadable:  # One such run must not end a list.
        error = str(unreadable)
    if isinstance(outcome, ev.RunFailed):
        error = f"{outcome.failure.type}: {outcome.failure.message}"
    return RunInfo(
        id=run.id,
        run_id=run.run_id,
        workflow=run.workflow,
        queue=Route.parse(run.route).queue,
        status=Status(run.status),
        labels=run.labels,
        started_at=ev.moment(run.created),
        closed_at=None if run.closed is None else ev.moment(run.closed),
        cancel_requested=run.cancel is not None,
        reason=getattr(outcome, "reason", None) or getattr(cancel, "reason", None),
        error=error,
        build=run.build,
        pinned=run.pinned,
        priority=run.priority,
        reset_from=run.reset_from,
        superseded_by=run.superseded_by,
        superseded=bool(run.superseded_by) or (run.superseded and run.status in FAILURES),
    )


async def describe(connection: Connection, run: StoredRun, *, with_children: bool = False) -> RunInfo:
    """The run's summary, with what its tasks and the end of its history add. Children need all of that."""
    tail = await _from_last_input(connection, run)
    recorded = tail[0].build if tail and isinstance(tail[0], ev.Input) else None
    info = replace(summary(run), build=run.build or recorded)  # A reset's row has none at first.
    requests = await connection.store.lock_requests(run.run_id)
    info = replace(info, locks=await locks.describe(connection, requests))
    if with_children and children.may_have_relatives(tail):
        with contextlib.suppress(UnreadableData):  # Then it is stalled, and says so.
            census = await children.census(connection, run, await connection.served_routes())
            info = replace(info, children=census.children)
    if run.outcome is not None:
        return await _with_leftovers(connection, run, info, tail)
    signals, updates = awaited_messages(tail) or ([], [])
    info = replace(info, signals=signals, updates=updates)
    tasks = await tasks_of(connection, run.run_id)
    throttles = await of_tasks(connection, tasks)
    notes = [
        *(each.message for each in throttled(throttles)),
        *map(_no_worker, unserved(run, tasks, await connection.served_routes())),
        *unreadable_tasks(tasks),
        *(each.message for each in await missing_keys.findings_of(connection, run)),
        *(f"{each.message} {each.mitigation}" for each in undecodable(tasks)),
        *(each.message for each in await Deadlocks(connection).behind(requests)),
        *(each.message for each in await locks.findings_of(connection, info.locks)),
    ]
    info = replace(info, activities=pending_activities(tasks, throttles), notes=notes)
    with contextlib.suppress(UnreadableData):  # Then it is stalled, and says so.
        for started in map(ev.decode, await connection.store.events(run.run_id, run.base, 1)):
            if isinstance(started, ev.RunStarted):
                ahead = started.not_before if (started.not_before or started.at) > connection.now() else None
                retry = await awaited_retry(connection, run, started)
                info = replace(
                    info,
                    cron=str(started.cron.calendar) if started.cron else None,
                    not_before=ahead if retry or not started.retried else None,
                    notes=[*notes, *(each.message for each in (*retry, *findings.failing_cron(started)))],
                )
    return info


async def awaited_retry(
    connection: Connection, run: StoredRun, started: ev.RunStarted
) -> list[findings.Finding]:
    """The finding of a run that has failed, if it is in the backoff before its next attempt."""
    is_ahead = started.not_before and started.not_before > connection.now()
    if not (started.retried and is_ahead and await backoffs.awaits_retry(connection, run)):
        return []
    error = None
    with contextlib.suppress(UnreadableData):  # Retention, too, may have taken the failed attempt's history.
        for ending in map(ev.decode, await connection.store.events(run.run_id, run.base - 1, 1)):
            if isinstance(ending, ev.RunFailed):
                error = f"{ending.failure.type}: {ending.failure.message}"
    return [findings.failing_workflow(started.retried.attempt - 1, error)]


async def tasks_of(connection: Connection, run_id: str) -> list[Task]:
    """A run's tasks, with `lost` set on each whose lease has ended, and whose `holder` is thus dead."""
    tasks = await connection.store.tasks(run_id)
    now = connection.clock.now()
    for task in tasks:
        task.lost = task.holder is not None and task.due <= now
    return tasks


def awaited_messages(events: Sequence[ev.Event]) -> tuple[list[str], list[str]] | None:
    """The signals and the updates that a history waits for after these events. None if they do not say."""
    for event in reversed(events):
        if isinstance(event, ev.RunStarted):
            return [], []
        if isinstance(event, ev.Input) and event.seen:
            names = sorted({*(event.awaits or ())}), sorted(event.handles or ())
            return names if event.is_described else None
    return None


async def awaited_now(connection: Connection, run: StoredRun) -> tuple[list[str], list[str]] | None:
    """`awaited_messages` of the run's history."""
    return awaited_messages(await _from_last_input(connection, run))


async def _from_last_input(connection: Connection, run: StoredRun) -> list[ev.Event]:
    """The events from the last input that was fed, which is seldom far from the end. With none, all."""
    backwards: list[ev.Event] = []
    end, size = run.seq, 4
    while end > 0 and (
        bodies := await connection.store.events(run.run_id, max(end - size, 0), min(size, end))
    ):
        with contextlib.suppress(UnreadableData):
            for event in ev.salvage(reversed(bodies)):
                backwards.append(event)
                if isinstance(event, ev.Input) and event.seen:
                    return backwards[::-1]
        end, size = end - size, min(4 * size, _EVENTS_AT_ONCE)
    return backwards[::-1]


async def _with_leftovers(
    connection: Connection, run: StoredRun, info: RunInfo, tail: list[ev.Event]
) -> RunInfo:
    if run.posted > run.taken and (loaded := await connection.load((run.run_id, run.seq))):
        tail = [*tail, *ev.salvage(loaded.inbox)]
    left = leftovers.unreceived(tail)
    notes = [findings.unreceived_signals(left).message] if left else []
    for note in (each for each in tail if isinstance(each, ev.SignalsPassedOn)):
        notes.append(f"The signals that came with starts as it closed have begun the run {note.run_id}.")
    return replace(info, unreceived=left, notes=notes)


def unserved(run: StoredRun, tasks: list[Task], served: Iterable[str]) -> list[Route]:
    """The routes that the run waits on, and that no live worker serves."""
    if run.workflow == BULK_WORKFLOW:  # Any worker drives it, and so does whoever waits for it.
        return []
    needed = {run.route, *(task.route for task in tasks if task.holder is None or task.lost)}
    missing = {Route.parse(route).announced for route in needed}.difference(map(Route.parse, served))
    # An activity alone needs two routes, which one worker serves.
    return sorted({(route.queue, route.noun, route.name): route for route in sorted(missing)}.values())


def pending_activities(
    tasks: list[Task], throttles: Mapping[str, ThrottleInfo] | None = None
) -> list[PendingActivity]:
    """The activities among these tasks, less those that cannot be read."""
    found = []
    for task in tasks:
        with contextlib.suppress(UnreadableData):
            found.append(_pending(task, throttles.get(task.id) if throttles else None))
    return [pending for pending in found if pending]


def throttled(throttles: Mapping[str, ThrottleInfo]) -> list[findings.Finding]:
    """A finding for each of the throttles that a run's tasks wait under."""
    return [
        findings.throttled(str(throttle), throttle.activity, throttle.per, calls)
        for throttle, calls in Counter(throttles.values()).items()
    ]


def losses(tasks: list[Task]) -> Iterator[tuple[str, int]]:
    """The name of each activity among these tasks that is a suspect, and how many workers it has lost."""
    for task in tasks:
        with contextlib.suppress(UnreadableData):
            if suspicion := task_specs.read_progress(task.progress).suspicion:
                yield getattr(task_specs.read_spec(task.body).job, "name", ""), suspicion.losses


def undecodable(tasks: list[Task]) -> list[findings.Finding]:
    """A finding for each activity among these tasks that every build on its route has left."""
    found = []
    for route, task in {Route.parse(each.route): each for each in tasks}.items():
        if route.is_for_nobody:
            with contextlib.suppress(UnreadableData):
                caller, left = (
                    task_specs.read_spec(task.body).caller,
                    task_specs.read_progress(task.progress).left,
                )
                found.append(
                    findings.undecodable_call(route.name, route.queue, caller.name if caller else None, left)
                )
    return found


def unreadable_tasks(tasks: list[Task]) -> list[str]:
    """Why each of these tasks that cannot be read is so."""
    causes = set()
    for task in tasks:
        try:
            _pending(task)
            with contextlib.suppress(MissingKey):  # A worker may have the key.
                task_specs.check_attachments(task)
        except UnreadableData as error:
            causes.add(str(error))
    return sorted(causes)


def _pending(task: Task, throttle: ThrottleInfo | None = None) -> PendingActivity | None:
    call, progress = task_specs.read_spec(task.body).job, task_specs.read_progress(task.progress)
    if not isinstance(call, ev.ActivityScheduled):
        return None
    idle = "retrying" if progress.last_error else "queued"
    state = "lost" if task.lost else "cancelling" if task.cancelled else "running" if task.holder else idle
    retry_at = ev.moment(task.due) if state == "retrying" else None
    sent = task_specs.read_sent(task.heartbeat, progress.retry.attempt)
    return PendingActivity(
        call.name,
        sent.queue if sent else call.queue,
        "sent" if sent and not task.cancelled else state,
        progress.retry.attempt,
        retry_at,
        progress.last_error,
        _details(task.heartbeat) if task.holder and task.heartbeat and not (sent or task.lost) else None,
        task_specs.key_of(call, progress.items),
        throttle,
    )


def _details(heartbeat: bytes) -> Any:
    def decode(body: bytes) -> Any:
        return msgspec.json.decode(payloads.plain(msgspec.Raw(body)))

    if len(heartbeat) >= LONG_HEARTBEAT:  # The store has given only its beginning.
        return f"{secrets.masked(heartbeat[:_PREVIEW_BYTES]).decode(errors='ignore')}…"
    with contextlib.suppress(UnreadableData):  # The activity runs all the same.
        return stored.read(decode, heartbeat, "a heartbeat")
    return None


def _no_worker(route: Route) -> str:
    return f"no worker knows {route.noun} {route.name!r} on queue {route.queue!r}. It waits until one starts."
