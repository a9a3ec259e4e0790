"""What an open run waits for."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import IntEnum
from typing import TypeAlias

from durabbit.client import description
from durabbit.client.children import STARTING, ChildrenInfo
from durabbit.client.locks import LockInfo
from durabbit.client.throttles import ThrottleInfo
from durabbit.connection import routes, task_specs
from durabbit.connection.routes import Route
from durabbit.dashboard import formats
from durabbit.dashboard.excerpts import Recent
from durabbit.dashboard.fleet import Fleet
from durabbit.dashboard.timeline import OPEN, TimelineStep
from durabbit.diagnostics import findings
from durabbit.errors import UnreadableData
from durabbit.history import events as ev
from durabbit.machines import offers
from durabbit.machines.process_state import ProcessState
from durabbit.ports.store import StoredRun, Task
from durabbit.runtime import arguments
from durabbit.values import OPEN_STATUSES, ProcessStatus, Status

_LISTED_SINGLY = 3

Throttles: TypeAlias = Mapping[str, ThrottleInfo]
"""By the id of the task that waits under each."""


class Concern(IntEnum):
    """How worrying a wait is. The worst sorts first."""

    BLOCKED = 0
    TROUBLED = 1
    CALM = 2


_CHILD_CAUSES = {
    "stalled": (Concern.BLOCKED, "It is stalled."),
    "no_worker": (Concern.BLOCKED, "It has work that no worker serves."),
    "paused": (Concern.BLOCKED, "It is paused."),
    "failing_activity": (Concern.TROUBLED, "It is retrying an activity."),
    "throttle": (Concern.TROUBLED, "It waits under a throttle."),
    "lock": (Concern.CALM, "It waits for a lock."),
}


@dataclass(frozen=True)
class Wait:
    """One thing that a run waits for."""

    kind: str
    title: str
    detail: str = ""
    concern: Concern = Concern.CALM
    error: str | None = None
    until: tuple[str, datetime] | None = None
    """What will happen, and when."""
    since: datetime | None = None
    other: tuple[str, str | None] | None = None
    alike: int = 0
    """How many more it stands for."""
    action: Mapping[str, str | None] | None = None
    """The query of the dialog in which a person can end it, whose button says `verb`."""
    verb: str = "Send"


def foremost(
    run: StoredRun, tasks: Sequence[Task], throttles: Throttles, fleet: Fleet, now: datetime
) -> Wait | None:
    """What a run chiefly waits for, as far as that shows without its history."""
    waits = [*_of_run(run, fleet), *_of_tasks(tasks, throttles, fleet, now)]
    return min(waits, key=lambda wait: wait.concern, default=None)


def of(
    recent: Recent,
    steps: Sequence[TimelineStep],
    tasks: Sequence[Task],
    throttles: Throttles,
    process_state: ProcessState | None,
    fleet: Fleet,
    locks: Sequence[LockInfo],
    awaited: tuple[list[str], list[str]] | None = None,
    children: ChildrenInfo | None = None,
) -> list[Wait]:
    """All that a run waits for, the most worrying first. `awaited` is for a history that does not say."""
    if recent.run.outcome is not None:
        return []
    waits = [*_of_run(recent.run, fleet), *_of_start(recent), *_of_tasks(tasks, throttles, fleet, recent.now)]
    waits += (_of_lock(each) for each in locks if each.state == "waiting")
    later = [*(_of_process(process_state) if process_state else _of_steps(steps))]
    later = _with_children(later, children) if children else later
    signals, updates = (awaited := awaited or description.awaited_messages(recent.events)) or ([], [])
    since = recent.entries[-1].event.at
    if not (waits or later) and (recent.unseen or tasks or recent.run.seq == recent.run.base + 1):
        waits.append(Wait("worker", "Its next step", "It is queued for a worker."))
    waits += (Wait("signal", f"Signal {name}", action={"act": "signal", "name": name}) for name in signals)
    waits += later
    for name in updates:
        detail = "It has a handler for this."
        waits.append(Wait("message", f"Update {name}", detail, action={"act": "update", "name": name}))
    if not waits and recent.is_whole and awaited:
        detail = "No activity, timer or child is open, and it listens for no signal and no update."
        waits.append(Wait("state", "A condition of its code", detail, since=since))
    elif not waits and recent.is_whole:
        detail = (
            "No activity, timer or child is open. Its history does not name them, and no worker has said."
        )
        waits.append(Wait("signal", "A signal or an update", detail, since=since))
    return sorted(waits, key=lambda wait: wait.concern)


def _with_children(waits: list[Wait], children: ChildrenInfo) -> list[Wait]:
    """Those that are held up are named, wherever they are in the history. Many others become one wait."""
    held = {each.held_by: each for each in reversed(children.troubled) if each.held_by}
    named, ids = [], {child.id for child in held.values()}
    for cause, child in reversed(held.items()):
        concern, detail = _CHILD_CAUSES[cause]
        alike = children.held_by[cause] - 1
        other = child.id, child.run_id
        named.append(Wait("child", f"Child {child.workflow}", detail, concern, other=other, alike=alike))
    rest = sum(children.statuses.get(each, 0) for each in (*OPEN_STATUSES, STARTING))
    rest -= sum(children.held_by.values())
    calm = [each for each in waits if each.kind == "child" and not (each.other and each.other[0] in ids)]
    if rest > _LISTED_SINGLY or rest != len(calm):
        title = f"{rest:,} {'other ' * bool(named)}{'child' if rest == 1 else 'children'}"
        calm = [Wait("child", title)] if rest else []
    return [*named, *calm, *(each for each in waits if each.kind != "child")]


def _of_run(run: StoredRun, fleet: Fleet) -> Iterator[Wait]:
    if run.status == Status.PAUSED:
        yield Wait("pause", "To be resumed", "No code runs and no activity starts.", Concern.BLOCKED)
    if run.stall:
        wait = Wait("alert", "A change to its code", "The run is stalled.", Concern.BLOCKED, run.stall)
        is_acceptable = arguments.is_their_stall(run.stall)
        yield replace(wait, action={"act": "accept"}, verb="Accept") if is_acceptable else wait
    if not fleet.serves(run.route):
        detail = f"None serves it on queue {Route.parse(run.route).queue}."
        yield Wait("worker", f"A worker for {run.workflow}", detail, Concern.BLOCKED)


def _of_start(recent: Recent) -> Iterator[Wait]:
    started = recent.started
    if not recent.is_whole or any(
        isinstance(event, ev.RunEntered | ev.BackoffEnded) for event in recent.events
    ):
        return
    if started.retried and started.not_before and started.not_before > recent.now:
        title = f"Its retry, since attempt {started.retried.attempt - 1} has failed"
        yield Wait("timer", title, concern=Concern.TROUBLED, until=("Starts", started.not_before))
    elif started.not_before and started.not_before > recent.now:
        title = "Its next cron tick" if started.cron else "Its start"
        failing = "".join(each.message for each in findings.failing_cron(started))
        concern = Concern.TROUBLED if failing else Concern.CALM
        yield Wait(
            "timer", title, concern=concern, error=failing or None, until=("Starts", started.not_before)
        )
    elif started.replaces:
        yield Wait("run", "The end of the run that it replaces:", other=(started.id, started.replaces))


def _of_tasks(tasks: Sequence[Task], throttles: Throttles, fleet: Fleet, now: datetime) -> Iterator[Wait]:
    """A fan-out may have thousands that are alike. The worst speaks for them, and only its call is read."""
    groups = defaultdict(list)
    for task in tasks:
        holder = task.holder and task.holder in fleet.workers and not task.lost
        groups[task.route, holder, _has_failed(task), task.cancelled, throttles.get(task.id)].append(task)
    for group in groups.values():
        group.sort(key=lambda task: -task.fence)
        alike = len(group) - 1 if len(group) > _LISTED_SINGLY else 0
        for task in group[: len(group) - alike]:
            for activity in description.pending_activities([task], throttles):
                yield replace(_of_activity(activity, task, fleet, now), alike=alike)


def _has_failed(task: Task) -> bool | None:
    """None if its progress cannot be read."""
    with contextlib.suppress(UnreadableData):
        return task.progress is not None and task_specs.read_progress(task.progress).last_error is not None
    return None


def _of_activity(activity: description.PendingActivity, task: Task, fleet: Fleet, now: datetime) -> Wait:
    attempt, until = f"Attempt {activity.attempt}", None
    concern = Concern.TROUBLED if activity.last_error else Concern.CALM
    if activity.state == "sent" and fleet.serves(task.route):
        detail = f"{attempt} was sent to queue {activity.queue}, and waits for that program's reply."
    elif not task.lost and (worker := fleet.workers.get(task.holder or "")):
        verb = "has been told to stop" if task.cancelled else "is running"
        detail = f"{attempt} {verb} on {worker.host}, pid {worker.pid}."
        if task.heartbeat:
            detail += f" Last heartbeat: {formats.heartbeat(task.heartbeat)}"
    elif task.holder and ev.moment(task.due) > now:
        detail, concern = f"The worker of attempt {activity.attempt} has left.", Concern.TROUBLED
        until = "Its lease ends", ev.moment(task.due)
    elif not fleet.serves(task.route):
        detail, concern = f"No worker serves it on queue {activity.queue}.", Concern.BLOCKED
    elif left := description.undecodable([task]):
        detail, concern = left[0].message, Concern.BLOCKED
    elif task.lost:
        detail, concern = f"{attempt} was lost with its worker, and waits for another.", Concern.TROUBLED
    elif throttle := activity.throttle:
        detail = f"{attempt} waits, since {throttle}."
        concern = Concern.BLOCKED if throttle.limit == 0 else Concern.TROUBLED
        until = ("Not before", activity.retry_at) if activity.retry_at and activity.retry_at > now else None
    elif activity.retry_at:
        detail, until = f"Attempt {activity.attempt - 1} failed.", ("Next attempt", activity.retry_at)
    elif task.cancelled:
        detail = "It is being cancelled."
    elif activity.key is not None:
        detail = f"{attempt} waits its turn under the key {activity.key!r}."
    elif Route.parse(task.route).kind == routes.LIMITED:
        detail = f"{attempt} waits its turn under the activity's limit or rate."
    else:
        detail = f"{attempt} waits its turn on queue {activity.queue}."
    since = ev.moment(task_specs.read_spec(task.body).issued)
    return Wait("activity", f"Activity {activity.name}", detail, concern, activity.last_error, until, since)


def _of_lock(lock: LockInfo) -> Wait:
    wait = Wait("lock", f"Lock {lock.name}", since=lock.since, alike=lock.count - 1)
    if not lock.holders:
        return wait
    first, *others = lock.holders
    detail = f"It is also held by {formats.counted(len(others), 'other run')}." if others else ""
    return replace(wait, title=f"{wait.title}, held by", detail=detail, other=(first.id, first.run_id))


def _of_steps(steps: Sequence[TimelineStep]) -> Iterator[Wait]:
    for step in steps:
        if step.state != OPEN:
            continue
        if isinstance(timer := step.first, ev.TimerStarted):
            detail = "A sleep, or the timeout of another wait, such as that for a signal."
            yield Wait("timer", step.title, detail, until=("Fires", timer.due))
        elif isinstance(step.first, ev.RunAwaited):
            yield Wait("run", "The result of", since=step.since, other=step.other)
        elif step.kind == "child":
            title = f"Child {step.title}" if step.other else "A child"
            yield Wait("child", title, since=step.since, other=step.other)


def _of_process(process_state: ProcessState) -> Iterator[Wait]:
    errors = "".join(process_state.errors[-1:])
    if process_state.root.status is ProcessStatus.ERROR:
        detail = "Its last pass failed. Fix the cause, and then have it proceed, or set its state."
        wait = Wait("alert", "To be told to proceed", detail, Concern.BLOCKED, errors)
        yield replace(wait, action={"act": "proceed"}, verb="Proceed")
    failed = [
        each for each in process_state.branches.values() if each.fork and each.status is ProcessStatus.ERROR
    ]
    for branch in failed[:1]:
        title, detail = f"Subprocess {branch.number}", f"Its last pass failed, in {branch.state}."
        yield Wait("alert", title, detail, Concern.TROUBLED, errors, alike=len(failed) - 1)
    for transition in {each.key: each for _, each in offers.on_offer(process_state)}.values():
        whom = f" For {', '.join(transition.actors)}." if transition.actors else ""
        detail = f"From {transition.source} to {transition.target}.{whom}"
        alike = process_state.definition.leaving(transition.source, transition.trigger)
        via = next((each.key for each in alike if "payload" in each.code), None)
        action = {"act": "command", "name": transition.command, "via": via}
        yield Wait("signal", f"Command “{transition.command}”", detail, action=action, verb="Give")
    for branch in process_state.branches.values():
        for due in branch.deadlines.values():
            yield Wait("timer", f"The deadline of {branch.state}", until=("Fires", due))
