"""All that a run's page shows."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from durabbit.client import children, description, diagnosis, interfaces, locks, throttles
from durabbit.client.children import Census, ChildrenInfo
from durabbit.client.description import RunInfo
from durabbit.client.run import Run
from durabbit.client.search import label_text
from durabbit.connection.connection import Connection
from durabbit.dashboard import axis, cancellation, diagram, excerpts, processes, timeline, waits
from durabbit.dashboard.cancellation import CancellationPath
from durabbit.dashboard.diagram import Diagram
from durabbit.dashboard.excerpts import Recent
from durabbit.dashboard.fleet import Fleet
from durabbit.dashboard.timeline import OPEN, TimelineStep
from durabbit.dashboard.waits import Concern, Wait
from durabbit.diagnostics.findings import Finding
from durabbit.history import chunks
from durabbit.history import events as ev
from durabbit.machines.process_state import ProcessState
from durabbit.ports.store import StoredRun, Task
from durabbit.telemetry import spans

_LASTING_STEPS = 10
_CALM_WAITS = 8
_MOST_WAITS = 100


@dataclass(frozen=True)
class TimelinePage:
    """One page of a run's timeline."""

    steps: list[TimelineStep]
    axis: dict[datetime, float]
    end: datetime
    """Where an open step's bar ends."""
    start: int
    stop: int | None
    """With `start`, the range of its positions. None on the latest page."""


@dataclass(frozen=True)
class RunView:
    """All that is shown about one run."""

    recent: Recent
    info: RunInfo
    outcome: ev.Event | None
    waits: list[Wait]
    findings: list[Finding]
    cancellation: CancellationPath | None
    process_state: ProcessState | None
    diagram: Diagram | None
    timeline: TimelinePage
    signals: list[str]
    updates: list[str]
    """These two are the names of those that it waits for."""
    children: ChildrenInfo | None
    can_retry: bool
    """Whether anything of it may be in a backoff."""
    trace_id: str | None

    @property
    def takes_messages(self) -> bool:
        return self.process_state is None and self.recent.started.activity is None

    @property
    def label_text(self) -> str:
        return label_text.write(dict(sorted(self.info.labels.items())), "\n")

    @property
    def shown_waits(self) -> list[Wait]:
        """Only calm ones that offer nothing to do are cut short, unless there are very many others."""
        shown = [
            each
            for place, each in enumerate(self.waits)
            if place < _CALM_WAITS or each.concern < Concern.CALM or each.action
        ]
        return shown[:_MOST_WAITS]


async def read(handle: Run[Any], run: StoredRun, *, before: int | None, whole: bool) -> RunView:
    """Read all that a run's page shows. Raises `UnreadableData` if its rows are damaged."""
    connection = handle._connection_
    recent = await excerpts.recent(connection, run, None if whole else excerpts.RECENT)
    if not recent.is_whole and processes.is_process(recent):
        recent = await excerpts.recent(connection, run, None)  # It continues as new often, so that is short.
    process_state = await processes.read_state(connection, recent)
    run, steps = recent.run, timeline.steps(recent.entries)
    tasks = await description.tasks_of(connection, run.run_id) if run.outcome is None else []
    fleet, length = await Fleet.read(connection), run.seq - run.base + recent.unseen
    events, served, census = recent.events, fleet.serving, Census()
    if recent.is_whole or children.may_have_relatives(events):
        census = await children.census(connection, run, served, events if recent.is_whole else None)
    findings = await diagnosis.findings_of(
        connection, run, recent.started, events, length=length, tasks=tasks, served=served, census=census
    )
    awaited = ([], []) if run.outcome else description.awaited_messages(events)
    if awaited is None and run.build is None:
        awaited = await interfaces.awaited(connection, handle._waiting_, run)
    signals, updates = awaited or ([], [])
    family = census.children
    own_locks = await locks.describe(connection, await connection.store.lock_requests(run.run_id))
    throttled = await throttles.of_tasks(connection, tasks)
    return RunView(
        recent=recent,
        info=description.summary(run),
        outcome=ev.decode(run.outcome) if run.outcome else None,
        waits=waits.of(recent, steps, tasks, throttled, process_state, fleet, own_locks, awaited, family),
        findings=findings,
        cancellation=cancellation.path_of(recent, steps),
        process_state=process_state,
        diagram=diagram.draw(process_state.definition) if process_state else None,
        timeline=_latest_page(recent, steps) if before is None else await _page(connection, recent, before),
        signals=signals,
        updates=updates,
        children=family,
        can_retry=_can_retry(recent, tasks, census),
        trace_id=_trace_id(recent),
    )


def _can_retry(recent: Recent, tasks: list[Task], census: Census) -> bool:
    started = recent.started
    in_parts = (each.call.name for each in census.relatives if each.call and each.failures)
    return bool(
        recent.run.stall
        or any(task.progress and not task.holder for task in tasks)
        or (started.retried and (started.not_before or started.at) > recent.now)
        or chunks.PART_WORKFLOW in in_parts
    )


def _latest_page(recent: Recent, steps: list[TimelineStep]) -> TimelinePage:
    """With the steps that began earlier and are open, or that ended on it."""
    start = max(recent.run.seq - excerpts.PAGE, recent.run.base)
    touched = [step for step in steps if step.entries[-1].position >= start]
    lasting = [step for step in steps if step.entries[-1].position < start and step.state == OPEN]
    lasting.sort(key=lambda step: -len(step.failed_attempts))
    shown = sorted([*lasting[:_LASTING_STEPS], *touched], key=lambda step: step.position)
    return _with_axis(shown, recent.now, start, None)


async def _page(connection: Connection, recent: Recent, before: int) -> TimelinePage:
    before = min(before, recent.run.seq)
    entries = await excerpts.page(connection, recent.run, before)
    end = entries[-1].event.at if entries else recent.now
    return _with_axis(timeline.steps(entries), end, before - len(entries), before)


def _with_axis(steps: list[TimelineStep], end: datetime, start: int, stop: int | None) -> TimelinePage:
    moments = [event.at for step in steps for _, event in step.entries]
    moments += [moment for step in steps for moment in (step.since, step.until or end)]
    return TimelinePage(steps, axis.percentages(moments), end, start, stop)


def _trace_id(recent: Recent) -> str | None:
    entered = (event.trace for event in recent.events if isinstance(event, ev.RunEntered))
    return spans.trace_id(recent.started.trace or next(entered, None))
