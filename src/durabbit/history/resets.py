"""Divides a closed history for a reset: what is copied, what arrives again, and what is forgotten."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from durabbit.errors import ConfigurationError, Error, suggest
from durabbit.history import events as ev
from durabbit.history.failures import Failure
from durabbit.history.outcomes import result_of
from durabbit.values import quoted

_NAMED_CALLS = (ev.ActivityScheduled, ev.ChildScheduled)
_NAMED_AT_MOST = 10


class Division(NamedTuple):
    """The events that a reset copies, and those that it feeds again."""

    kept: list[ev.Event]
    again: list[ev.Event]
    """To be fed anew: the inputs whose commands are dropped, and what came later and still holds."""

    @property
    def stays_cancelled(self) -> bool:
        """Whether the new run only goes on with its cleanup."""
        return any(isinstance(each, ev.CancelRequested) for each in (*self.kept, *self.again))


def divide(
    id: str, events: Sequence[ev.Event], to: int | str | None, late: Sequence[ev.Event] = ()
) -> Division:
    """Divide a history at the point to which its run is reset, or raise why it cannot be.

    `late` has the outcomes that were committed and never recorded. Each holds unless its call is dropped.
    """
    default, stays_cancelled = _default_point(events)
    point = default if to is None else _named_point(events, to)
    events = [*events[:-1], *late, events[-1]]
    if to is None:
        _refuse_to_repeat_chunks(id, events, default)
        if forgotten := _forgotten(events, default):
            raise ConfigurationError(
                f"run {id!r} was not reset, since going back to position {default}, where its end began, "
                f"would forget work that was done after that: {_listed(forgotten)}. Choose the point "
                f"yourself, with `to`: {default} goes on from there regardless, and 0 does everything again."
            )
        return _divide(events, default, _completed(events, default), stays_cancelled=stays_cancelled)
    earlier = {call.number for index, call in _calls(events) if index < point}
    if isinstance(to, int) and point != default:
        return _divide(events, point, _completed(late, 0) & earlier)
    division = _divide(events, point, _completed(events, point) & earlier)
    _refuse_to_rejoin(id, events, point, len(division.kept))
    return division


def _forgotten(events: Sequence[ev.Event], point: int) -> list[tuple[int, ev.Call]]:
    """The work that began after this position. A child may have done some, however it has ended."""
    started = {reply.number for _, reply in _replies(events, point) if isinstance(reply, ev.ChildStarted)}
    work = _completed(events, point) | started
    return [(index, call) for index, call in _calls(events) if index >= point and call.number in work]


def _refuse_to_repeat_chunks(id: str, events: Sequence[ev.Event], point: int) -> None:
    """Each item of a chunk commits by itself, and the history does not say which have."""
    over = _completed(events, 0) | {each.number for each in events[:point] if isinstance(each, ev.Reply)}
    if chunks := [
        (index, call)
        for index, call in _calls(events)
        if isinstance(call, ev.ActivityScheduled) and call.chunk and call.transaction
        if call.number not in over
    ]:
        raise ConfigurationError(
            f"run {id!r} was not reset, since that would repeat all the items of a chunk that was cut short, "
            f"and some may have committed their transactions: {_listed(chunks)}. Look at your tables. "
            f"With `to` {point}, it goes on regardless."
        )


def _refuse_to_rejoin(id: str, events: Sequence[ev.Event], point: int, cut: int) -> None:
    """A child whose start is copied keeps its id, so one that has completed would not run again."""
    done = _completed(events, point)
    for index, call in _calls(events):
        if point <= index < cut and isinstance(call, ev.ChildScheduled) and call.number in done:
            raise ConfigurationError(
                f"run {id!r} was not reset, since child {call.name!r} at {index} was started in one step "
                f"with earlier calls, and cannot run again without them. To repeat all, give `to` {point}."
            )


def point_before(events: Sequence[ev.Event], position: int) -> int:
    """The latest `to` whose copy leaves out the step that begins at this position."""
    following = position + 1
    return following if following < len(events) and not _was_fed(events[following]) else position


def _named_point(events: Sequence[ev.Event], to: int | str) -> int:
    """The position of the first event that is dropped."""
    if isinstance(to, str):
        calls = {event.name: index for index, event in enumerate(events) if isinstance(event, _NAMED_CALLS)}
        if to.strip() not in calls:
            raise ConfigurationError(f"the history has no call of {to!r}. {suggest(to, calls)}")
        return calls[to.strip()]
    last = len(events) - 1
    if isinstance(to, bool) or not isinstance(to, int) or not 0 <= to <= last:
        raise ConfigurationError(
            f"`to` must be a call's name or a position from 0 to {last}, not {quoted(to)}"
        )
    return max(to, 1)


def _default_point(events: Sequence[ev.Event]) -> tuple[int, bool]:
    """The position of what ended the run, and whether its cancellation stands."""
    last, errors = len(events) - 1, dict(_errors(events))
    cancel = next(
        (index for index, event in enumerate(events) if isinstance(event, ev.CancelRequested)), None
    )
    if isinstance(ending := events[-1], ev.RunFailed):
        told = f"{_summary(ending.failure)}\n{ending.failure.traceback}"
        errors = {index: error for index, error in errors.items() if error in told}
    if cancel is not None:
        cleanup = {call.number for index, call in _calls(events) if _is_cleanup(call, index > cancel)}
        failed = [
            index for index, reply in _replies(events, cancel) if reply.number in cleanup and index in errors
        ]
        if failed:  # The first that the cleanup did not get over.
            untouched = (index for index in failed if not _completed(events, index) & cleanup)
            return next(untouched, failed[-1]), True
        if not isinstance(ending, ev.RunFailed):
            was_cut_short = bool(cleanup) and isinstance(ending, ev.RunTerminated | ev.RunTimedOut)
            return (last, True) if was_cut_short else (cancel, False)
    return _first_together(events, list(errors)) if errors and isinstance(
        ending, ev.RunFailed
    ) else last, True


def _first_together(events: Sequence[ev.Event], failures: Sequence[int]) -> int:
    """The last of these failures, or the first that came while its call was under way, as in a `gather`."""
    made = {call.number: index for index, call in _calls(events)}
    since = made.get(dict(_replies(events, failures[-1]))[failures[-1]].number, failures[-1])
    together = [index for index in failures if index >= since]
    # The later the point, the less it forgets.
    first = bisect_left(together, True, hi=len(together) - 1, key=lambda index: not _forgotten(events, index))
    return together[first]


def _is_cleanup(call: ev.Call, follows_cancel: bool) -> bool:
    if isinstance(call, ev.ActivityScheduled):
        return follows_cancel or call.detached
    return follows_cancel and not isinstance(call, ev.CancelSent | ev.RunAwaited)


def _calls(events: Sequence[ev.Event]) -> list[tuple[int, ev.Call]]:
    return [(index, event) for index, event in enumerate(events) if isinstance(event, ev.Call)]


def _replies(events: Sequence[ev.Event], start: int) -> list[tuple[int, ev.Reply]]:
    return [
        (index, event) for index, event in enumerate(events[start:], start) if isinstance(event, ev.Reply)
    ]


def _completed(events: Sequence[ev.Event], point: int) -> set[int]:
    """The numbers of the calls that took effect from this position on. A child that was left running has."""
    done: set[int] = set()
    for _, reply in _replies(events, point):
        if isinstance(reply, ev.ActivityCompleted | ev.Delivered | ev.ChildStarted):
            done.add(reply.number)
    for _, reply in _replies(events, point):
        if isinstance(reply, ev.ChildClosed):
            (done.add if isinstance(reply.outcome, ev.RunCompleted) else done.discard)(reply.number)
    harmless = ev.CancelSent | ev.RunAwaited
    return done - {call.number for _, call in _calls(events) if isinstance(call, harmless)}


def _listed(calls: Sequence[tuple[int, ev.Call]]) -> str:
    nouns = {ev.ActivityScheduled: "activity", ev.ChildScheduled: "child", ev.SignalSent: "signal"}
    named = [f"{nouns[type(call)]} {call.name!r} at {index}" for index, call in calls[:_NAMED_AT_MOST]]
    return ", ".join(named) + (f" and {len(calls) - len(named)} more" if len(calls) > len(named) else "")


def _errors(events: Sequence[ev.Event]) -> Iterator[tuple[int, str]]:
    """The position of each call's failure, and a line by which a traceback that holds it shows that."""
    ids = {event.number: event.id for event in events if isinstance(event, ev.ChildScheduled | ev.RunAwaited)}
    awaited = {event.number for event in events if isinstance(event, ev.RunAwaited)}
    for index, event in enumerate(events):
        if isinstance(event, ev.ActivityGaveUp) or (
            isinstance(event, ev.Refused) and event.number in awaited
        ):
            yield index, _summary(event.failure)
        elif isinstance(event, ev.ChildClosed) and event.number in ids:
            if isinstance(outcome := event.outcome, ev.RunFailed) and outcome.failure.answer:
                yield index, _summary(outcome.failure)  # An activity alone has it raised as itself.
                continue
            try:
                result_of(ids[event.number], event.outcome)
            except Error as error:
                yield index, str(error).partition("\n")[0]


def _summary(failure: Failure) -> str:
    return f"{failure.type}: {failure.message}".partition("\n")[0].rstrip(": ")


def _divide(
    events: Sequence[ev.Event], point: int, done: Collection[int] = (), *, stays_cancelled: bool = False
) -> Division:
    """`done` numbers the calls whose replies hold, although they came after the point."""
    cut = max((index for index, event in enumerate(events[: point + 1]) if _was_fed(event)), default=1)
    made = {event.number for event in events[cut:point] if isinstance(event, ev.Call)}
    unseen = [event.number for event in events[cut:point] if isinstance(event, ev.Reply)]
    if not made.isdisjoint((*unseen, *done)):
        # These replies answer the calls as they were made, so the step that made them must stay.
        cut = next(index for index in range(cut + 1, len(events)) if isinstance(events[index], ev.Input))

    # A timer is not among them, since it is overdue and fires by itself.
    def comes_again(index: int, event: ev.Event) -> bool:
        if isinstance(event, ev.LockAcquired):  # It was the old run that had the lock.
            return False
        if isinstance(event, ev.Reply):
            return index < point or event.number in done
        if isinstance(event, ev.CancelRequested):
            return index < point or stays_cancelled
        return _is_message(event)

    again = [event for index, event in enumerate(events[cut:], cut) if comes_again(index, event)]
    return Division(list(events[:cut]), [structs.replace(event, seen=None) for event in again])


def _was_fed(event: ev.Event) -> bool:
    return isinstance(event, ev.Input) and event.seen is not None


def _is_message(event: ev.Event) -> bool:
    """The sender of an update that the run never saw was told that it came too late."""
    if isinstance(event, ev.UpdateRequested):
        return _was_fed(event) or event.unattended
    return isinstance(event, ev.SignalReceived | ev.RunLabelled)
