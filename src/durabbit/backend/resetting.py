"""Takes a closed run up again from an earlier point, as a new run under its id."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from durabbit.backend import steering
from durabbit.backend.backend import Backend
from durabbit.backend.launching import new_run_id
from durabbit.errors import AlreadyStarted, ConfigurationError, Error, RunOpen, suggest
from durabbit.history import events as ev
from durabbit.history import limits
from durabbit.history.failures import Failure
from durabbit.history.outcomes import result_of
from durabbit.ports.store import NewRun, Run
from durabbit.values import quoted

_NAMED_CALLS = (ev.ActivityScheduled, ev.ChildScheduled)


async def reset(backend: Backend, run: Run, to: int | str | None, reason: str | None) -> str:
    if run.outcome is None:
        raise RunOpen(f"run {run.id!r} is {run.status}. Only a closed run can be reset: terminate it first.")
    latest = await steering.locate(backend, run.id, None)
    events, now = await steering.history(backend, run), backend.now()
    kept, again = _split(events, _point(events, to))
    run_id = new_run_id(now)
    marker = ev.RunReset(at=now, run_id=run_id, source=run.run_id, reason=reason)
    # The marker precedes all new work, which takes its ids from it.
    if any(isinstance(event, ev.RunEntered) for event in kept):
        # Timers and arrivals are fed in the order of their times, so an overdue timer would overtake `now`.
        again.insert(0, structs.replace(marker, at=kept[0].at))
    else:
        kept.append(structs.replace(marker, seen=now))
    new = NewRun(
        run_id=run_id,
        app=backend.app,
        id=run.id,
        generation=latest.generation + 1,
        workflow=run.workflow,
        route=run.route,
        events=[ev.encode(event) for event in (structs.replace(kept[0], timeout_from=now), *kept[1:])],
        due=backend.after_grace(),
        room=limits.MAX_UNRECEIVED_SIGNALS,
        labels=run.labels,
        inbox=[(ev.encode(event), None) for event in again],
    )
    if latest.outcome is None or not await backend.start(new):
        raise AlreadyStarted(f"run {run.id!r} cannot be reset, since a newer run with its id is open")
    backend.wake(run_id, run.route)
    return run_id


def read_point(typed: str) -> int | str | None:
    """A position, with or without the # that a timeline puts before it, or a call's name."""
    digits = typed.strip().removeprefix("#")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else typed.strip() or None


def _point(events: Sequence[ev.Event], to: int | str | None) -> int:
    """The position of the first event that is dropped."""
    last = len(events) - 1
    if isinstance(to, str):
        calls = {event.name: index for index, event in enumerate(events) if isinstance(event, _NAMED_CALLS)}
        if to.strip() not in calls:
            raise ConfigurationError(f"the history has no call of {to!r}. {suggest(to, calls)}")
        return calls[to.strip()]
    if to is not None:
        if isinstance(to, bool) or not isinstance(to, int) or not 0 <= to <= last:
            raise ConfigurationError(
                f"`to` must be a call's name or a position from 0 to {last}, not {quoted(to)}"
            )
        return max(to, 1)
    causes = [index for index, event in enumerate(events) if isinstance(event, ev.CancelRequested)]
    if isinstance(ending := events[-1], ev.RunFailed):
        told = f"{_summary(ending.failure)}\n{ending.failure.traceback}"
        causes.extend([index for index, error in _errors(events) if error in told][-1:])
    return min(causes, default=last)


def _errors(events: Sequence[ev.Event]) -> Iterator[tuple[int, str]]:
    """The position of each call's failure, and a line by which a traceback that holds it shows that."""
    ids = {event.number: event.id for event in events if isinstance(event, ev.ChildScheduled)}
    for index, event in enumerate(events):
        if isinstance(event, ev.ActivityFailed):
            yield index, _summary(event.failure)
        elif isinstance(event, ev.ChildClosed) and event.number in ids:
            try:
                result_of(ids[event.number], event.outcome)
            except Error as error:
                yield index, str(error).partition("\n")[0]


def _summary(failure: Failure) -> str:
    return f"{failure.type}: {failure.message}".partition("\n")[0].rstrip(": ")


def _split(events: Sequence[ev.Event], point: int) -> tuple[list[ev.Event], list[ev.Event]]:
    """The events to keep, and those to feed again: inputs whose commands are dropped, and later messages."""
    fed = [index for index, event in enumerate(events) if isinstance(event, ev.Input) and event.seen]
    cut = max((index for index in fed if index <= point), default=1)
    made = {event.number for event in events[cut:point] if isinstance(event, ev.Call)}
    if any(isinstance(event, ev.Reply) and event.number in made for event in events[cut:point]):
        # The run was closed before it saw these. They answer the calls as they were made, so those must stay.
        cut = next(index for index in range(cut + 1, point) if isinstance(events[index], ev.Input))
    # A timer is not among them, since it is overdue and fires by itself.
    again = [
        event
        for event in events[cut:point]
        if _is_message(event) or isinstance(event, ev.Reply | ev.CancelRequested)
    ]
    return list(events[:cut]), [_unseen(event) for event in (*again, *filter(_is_message, events[point:]))]


def _is_message(event: ev.Event) -> bool:
    """The sender of an update that the run never saw was told that it came too late."""
    return isinstance(event, ev.SignalReceived) or (
        isinstance(event, ev.UpdateRequested) and bool(event.seen)
    )


def _unseen(event: ev.Event) -> ev.Event:
    return structs.replace(event, seen=None)
