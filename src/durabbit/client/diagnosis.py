"""Why a run is not moving, and what in its history will hurt."""

from itertools import islice

from durabbit.backend import steering
from durabbit.backend.backend import Backend
from durabbit.client import description
from durabbit.diagnostics import antipatterns, findings
from durabbit.diagnostics.findings import Finding
from durabbit.history import bursts
from durabbit.history import events as ev
from durabbit.history.relatives import Relatives
from durabbit.ports.store import Run
from durabbit.values import Status

_FAILURES_WORTH_TELLING = 2
_CHILDREN_LOOKED_AT = 20


async def diagnose(backend: Backend, run: Run) -> list[Finding]:
    """What keeps it from moving comes first."""
    events = await steering.history(backend, run)
    started = events[0]
    assert isinstance(started, ev.RunStarted)
    holding_back = [*await obstacles(backend, run), *await _obstacles_of_children(backend, run, events)]
    holding_back += _set_aside(events) if run.outcome is None else []
    return [*holding_back, *antipatterns.of_history(started, bursts.worst_of(events), len(events))]


def _set_aside(events: list[ev.Event]) -> list[Finding]:
    last = {each.name: each for each in events if isinstance(each, ev.SignalReceived | ev.SignalSetAside)}
    return [findings.signal_set_aside(each) for each in last.values() if isinstance(each, ev.SignalSetAside)]


async def _obstacles_of_children(backend: Backend, run: Run, events: list[ev.Event]) -> list[Finding]:
    relatives, found = Relatives(), []
    for event in events if run.outcome is None else ():
        relatives.observe(event)
    for call in islice(relatives.children.values(), _CHILDREN_LOOKED_AT):
        if child := await backend.store.find(backend.app, call.id):
            found += [findings.in_child(each, call.id) for each in await obstacles(backend, child)]
    return found


async def obstacles(backend: Backend, run: Run) -> list[Finding]:
    if run.outcome is not None:
        return []
    tasks = await backend.store.tasks(run.run_id)
    found = [findings.paused()] if run.status == Status.PAUSED else []
    if run.stall:
        found.append(findings.stalled(run.stall))
    found.extend(map(findings.stalled, description.unreadable_tasks(tasks)))
    for route in await description.unserved(backend, run, tasks):
        found.append(findings.no_worker(route.noun, route.name, route.queue))
    worst_last = sorted(description.pending_activities(tasks), key=lambda activity: activity.attempt)
    for activity in {each.name: each for each in worst_last}.values():
        if activity.attempt > _FAILURES_WORTH_TELLING and activity.last_error:
            found.append(findings.failing_activity(activity.name, activity.attempt - 1, activity.last_error))
    return found
