"""Takes a closed run up again from an earlier point, as a new run under its id."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import structs

from durabbit.backend import steering
from durabbit.backend.backend import Backend
from durabbit.backend.launching import new_run_id
from durabbit.errors import AlreadyStarted, ConfigurationError, RunOpen, suggest
from durabbit.history import events as ev
from durabbit.history import limits
from durabbit.ports.store import NewRun, Run


async def reset(backend: Backend, run: Run, to: int | str | None, reason: str | None) -> str:
    if run.outcome is None:
        raise RunOpen(f"run {run.id!r} is {run.status}. Only a closed run can be reset: terminate it first.")
    latest = await steering.locate(backend, run.id, None)
    events, now = await steering.history(backend, run), backend.now()
    kept, again, signals = _split(events, _point(events, to))
    run_id = new_run_id(now)
    marker = ev.RunReset(at=now, run_id=run_id, source=run.run_id, reason=reason)
    new = NewRun(
        run_id=run_id,
        app=backend.app,
        id=run.id,
        generation=latest.generation + 1,
        workflow=run.workflow,
        route=run.route,
        events=[ev.encode(event) for event in (_with_fresh_timeout(kept[0], now), *kept[1:])],
        due=backend.after_grace(),
        room=limits.MAX_UNRECEIVED_SIGNALS,
        labels=run.labels,
        inbox=[(ev.encode(event), None) for event in (*again, marker, *signals)],
    )
    if latest.outcome is None or not await backend.start(new):
        raise AlreadyStarted(f"run {run.id!r} cannot be reset, since a newer run with its id is open")
    backend.wake(run_id, run.route)
    return run_id


def _point(events: Sequence[ev.Event], to: int | str | None) -> int:
    """The position of the first event that is dropped."""
    last = len(events) - 1
    if isinstance(to, str):
        calls = {event.name: index for index, event in enumerate(events) if isinstance(event, ev.Call)}
        if to.strip() not in calls:
            raise ConfigurationError(f"the history has no call of {to!r}. {suggest(to, calls)}")
        return calls[to.strip()]
    if to is not None:
        if isinstance(to, bool) or not isinstance(to, int) or not 0 <= to <= last:
            raise ConfigurationError(f"`to` must be a call's name or a position from 0 to {last}, not {to!r}")
        return max(to, 1)
    causes = [index for index, event in enumerate(events) if isinstance(event, ev.CancelRequested)]
    if isinstance(ending := events[-1], ev.RunFailed):
        failed = [
            index
            for index, event in enumerate(events)
            if isinstance(event, ev.ActivityFailed)
            and (event.failure.type == ending.failure.type or event.failure.type in ending.failure.traceback)
        ]
        causes.extend(failed[-1:])
    return min(causes, default=last)


def _split(events: Sequence[ev.Event], point: int) -> tuple[list[ev.Event], list[ev.Event], list[ev.Event]]:
    """The events to keep, the inputs to feed again since their commands are dropped, and later signals."""
    fed = [index for index, event in enumerate(events) if isinstance(event, ev.Input) and event.seen]
    cut = max((index for index in fed if index <= point), default=1)
    again = [event for event in events[cut:point] if isinstance(event, _FED_AGAIN)]
    signals = [event for event in events[point:] if isinstance(event, ev.SignalReceived)]
    return list(events[:cut]), [*map(_unseen, again)], [*map(_unseen, signals)]


_FED_AGAIN = (ev.Reply, ev.SignalReceived, ev.TimerFired, ev.CancelRequested)


def _unseen(event: ev.Input) -> ev.Event:
    return structs.replace(event, seen=None)


def _with_fresh_timeout(started: ev.Event, now: datetime) -> ev.Event:
    assert isinstance(started, ev.RunStarted)
    if started.timeout is None:
        return started
    elapsed = (now - (started.not_before or started.at)).total_seconds()
    return structs.replace(started, timeout=started.timeout + max(elapsed, 0))
