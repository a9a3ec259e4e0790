"""Why a run is not moving, and what in its history will hurt."""

from collections import Counter
from collections.abc import Collection, Iterable

from durabbit.client import children, description, locks, missing_keys, throttles
from durabbit.client.children import Census
from durabbit.client.deadlocks import Deadlocks
from durabbit.connection.connection import Connection
from durabbit.diagnostics import antipatterns, findings
from durabbit.diagnostics.findings import Finding
from durabbit.errors import UnreadableData, WorkerLost
from durabbit.history import bursts, contents, leftovers
from durabbit.history import events as ev
from durabbit.history.payloads.references import MARK
from durabbit.operations import reads
from durabbit.operations.children import is_lost
from durabbit.ports.store import StoredRun, Task
from durabbit.values import Status

_FAILURES_WORTH_TELLING = 2
_LOSSES_WORTH_TELLING = 2


async def diagnose(connection: Connection, run: StoredRun) -> list[Finding]:
    """Read the run's history and tasks, and give their findings."""
    tasks = await description.tasks_of(connection, run.run_id) if run.outcome is None else []
    served = await connection.served_routes()
    try:
        events = await reads.history(connection, run)
    except UnreadableData as error:
        others = _obstacles(run, tasks, served) if run.outcome is None else []
        as_stall = findings.stalled(str(error))
        others = [*await missing_keys.findings_of(connection, run), *others]
        return [findings.unreadable_history(str(error)), *(each for each in others if each != as_stall)]
    started = events[0]
    assert isinstance(started, ev.RunStarted)
    census = await children.census(connection, run, served, events) if run.outcome is None else Census()
    return await findings_of(
        connection, run, started, events, length=len(events), tasks=tasks, served=served, census=census
    )


async def findings_of(
    connection: Connection,
    run: StoredRun,
    started: ev.RunStarted,
    events: list[ev.Event],
    *,
    length: int,
    tasks: list[Task],
    served: Collection[str],
    census: Census,
) -> list[Finding]:
    """The findings, first those that keep the run from moving.

    `events` may be only the last of a history of this `length`.
    """
    size = sum(map(_size_in_a_replay, events))
    hurting = antipatterns.of_history(started, bursts.worst_of(events), length, size)
    hurting += _past_suspects(events)
    if run.outcome is not None:
        left = leftovers.unreceived(events)
        return [*([findings.unreceived_signals(left)] if left else []), *_set_aside(events), *hurting]
    retry = await description.awaited_retry(connection, run, started)
    hurting = [*retry, *findings.failing_cron(started), *hurting]
    deadlocks = Deadlocks(connection)
    waits = await _of_waits(connection, run, tasks, deadlocks)
    if census.relatives:
        waits += await Deadlocks.of_results(connection, run)
    in_others = await _obstacles_of_others(connection, census, served, deadlocks)
    lost = await _lost_children(connection, run, census)
    return [*_obstacles(run, tasks, served), *waits, *lost, *in_others, *_set_aside(events), *hurting]


async def _of_waits(
    connection: Connection, run: StoredRun, tasks: list[Task], deadlocks: Deadlocks
) -> list[Finding]:
    """The findings about the encryption keys, the locks and the throttles that a run waits for."""
    requests = await connection.store.lock_requests(run.run_id)
    waits = await locks.findings_of(connection, await locks.describe(connection, requests))
    throttled = description.throttled(await throttles.of_tasks(connection, tasks))
    keys = await missing_keys.findings_of(connection, run)
    return [*keys, *await deadlocks.behind(requests), *waits, *throttled]


def _size_in_a_replay(event: ev.Event) -> int:
    body = ev.encode(event)
    return len(body) + (contents.bytes_read_by_replay(event) if body.find(MARK) >= 0 else 0)


def _set_aside(events: list[ev.Event]) -> list[Finding]:
    last = {each.name: each for each in events if isinstance(each, ev.SignalReceived | ev.SignalSetAside)}
    commands = [each for each in events if isinstance(each, ev.CommandSetAside)]
    return [
        *(findings.signal_set_aside(each) for each in last.values() if isinstance(each, ev.SignalSetAside)),
        *map(findings.command_set_aside, commands[-1:]),
    ]


def _past_suspects(events: list[ev.Event]) -> list[Finding]:
    """The calls that have ended after losing several workers. `_obstacles` has the open ones."""
    failures = (each for each in events if isinstance(each, ev.ActivityAttemptFailed | ev.ActivityGaveUp))
    losses = Counter(each.number for each in failures if each.failure.type == WorkerLost.__name__)
    ends = [each for each in events if isinstance(each, ev.ActivityEnded)]
    return _suspects((end.name, losses[end.number]) for end in ends if end.number in losses)


def _suspects(losses: Iterable[tuple[str, int]]) -> list[Finding]:
    worst = dict(sorted(losses))
    return [findings.suspect_activity(*each) for each in worst.items() if each[1] >= _LOSSES_WORTH_TELLING]


async def _obstacles_of_others(
    connection: Connection, census: Census, served: Collection[str], deadlocks: Deadlocks
) -> list[Finding]:
    """What holds up a run's open children, and the other runs whose results it waits for."""
    found, looked_at = [], census.worth_a_look
    for relative, other in ((each, each.run) for each in looked_at if each.run):
        tasks = await description.tasks_of(connection, other.run_id)
        own = [*_obstacles(other, tasks, served), *await _of_waits(connection, other, tasks, deadlocks)]
        placed = findings.in_child if relative.call else findings.in_awaited_run
        found += [placed(each, relative.id) for each in own]
    rest = Counter(each.cause for each in census.relatives if each.cause and each not in looked_at)
    return [*found, *(findings.more_held_up(cause, count) for cause, count in rest.items())]


async def _lost_children(connection: Connection, run: StoredRun, census: Census) -> list[Finding]:
    return [
        findings.lost_child(each.id)
        for each in census.silent
        if each.call and each.run_id and await is_lost(connection, run, each.call, each.run_id)
    ]


def _obstacles(run: StoredRun, tasks: list[Task], served: Collection[str]) -> list[Finding]:
    found = [findings.paused()] if run.status == Status.PAUSED else []
    if run.stall:
        found.append(findings.stalled(run.stall))
    found.extend(map(findings.stalled, description.unreadable_tasks(tasks)))
    for route in description.unserved(run, tasks, served):
        found.append(findings.no_worker(route.noun, route.name, route.queue))
    found += description.undecodable(tasks)
    worst_last = sorted(description.pending_activities(tasks), key=lambda activity: activity.attempt)
    for activity in {each.name: each for each in worst_last}.values():
        if activity.attempt > _FAILURES_WORTH_TELLING and activity.last_error:
            found.append(findings.failing_activity(activity.name, activity.attempt - 1, activity.last_error))
    return found + _suspects(description.losses(tasks))
