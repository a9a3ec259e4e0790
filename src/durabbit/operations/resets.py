"""Takes a closed run up again from an earlier point, once, as a new run under its id."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeAlias

from msgspec import structs

from durabbit.connection import routes
from durabbit.connection.connection import Connection
from durabbit.errors import AlreadyStarted, ConfigurationError, NondeterminismError, RunOpen
from durabbit.history import ciphertext, labels, leftovers, limits, resets
from durabbit.history import events as ev
from durabbit.operations import commits, control, large_values, reads, taken_ids
from durabbit.operations.starts import new_run_id
from durabbit.ports.store import Loaded, NewReset, NewRun, StoredRun
from durabbit.runtime import large_calls
from durabbit.values import Status


class Mismatch(NamedTuple):
    """The first step of a history that a worker's code cannot replay."""

    position: int
    text: str


Replay: TypeAlias = Callable[[list[int]], Awaitable[Mismatch | None]]
"""Has a worker look for a mismatch, also in the large arguments of the calls with these numbers."""


class Reset(NamedTuple):
    """The run that a reset has made, and whether this request made it."""

    run_id: str
    created: bool


async def repeated(
    connection: Connection, run: StoredRun, to: int | str | None, *, by_id: bool
) -> Reset | None:
    """The reset that was asked for before, if this request repeats it.

    A request that names only the id meets the run that it made. That is reset in turn only if it went wrong.
    """
    if run.superseded_by:
        return await _earlier_reset(connection, run, to)
    may_be_its_own = by_id and run.reset_from and (run.outcome is None or run.status == Status.COMPLETED)
    if may_be_its_own and await _was_reset_to(connection, run, to):
        return Reset(run.run_id, created=False)
    if run.outcome is None:
        raise RunOpen(f"run {run.id!r} is {run.status}. Only a closed run can be reset: terminate it first.")
    return None


async def divide(
    connection: Connection, run: StoredRun, to: int | str | None, replay: Replay | None
) -> tuple[resets.Division, list[int]]:
    """What a reset to `to` keeps and feeds again, and the calls that it reopens. It may be refused."""
    if run.workflow == routes.BULK_WORKFLOW:
        raise ConfigurationError(f"run {run.id!r} is a bulk job, which cannot be reset. Start another.")
    events = await reads.history(connection, run)
    if any(map(ev.is_stand_in, events)):
        raise ciphertext.hidden(f"the history of run {run.id!r}")
    kept, again = resets.divide(run.id, events, to, await commits.unrecorded(connection, run.run_id, events))
    reopens = large_calls.reopened_by([*kept, *again])
    if replay and (mismatch := await replay(reopens)) and mismatch.position < len(kept):
        raise NondeterminismError(
            f"run {run.id!r} was not reset, since today's code cannot replay what the reset would keep. "
            f"{_way_out(events, mismatch)}"
        )
    again = [*leftovers.after_reset(events, again), *labels.since_close(events, run.labels, connection.now())]
    return resets.Division(kept, again), reopens


async def reset(
    connection: Connection,
    run: StoredRun,
    to: int | str | None,
    reason: str | None,
    replay: Replay | None,
    *,
    only_latest: bool = False,
) -> Reset:
    """Make a new run of the closed run's history up to `to`. It is refused if it would keep a mismatch.

    With `only_latest`, it is also refused once a later run has had the id.
    """
    division, reopens = await divide(connection, run, to, replay)
    (kept, again), now = division, connection.now()
    marker = ev.RunReset(
        at=now, run_id=new_run_id(now), source=run.run_id, reason=reason, to=_spelled(to), reopens=reopens
    )
    # The marker precedes all new work, which takes its ids from it.
    if any(isinstance(event, ev.RunEntered) for event in kept):
        # A worker of format 1 goes only by times, and would let an overdue timer overtake `now`.
        again.insert(0, structs.replace(marker, at=kept[0].at) if _has_format_1(kept) else marker)
    else:
        kept.append(structs.replace(marker, seen=now))
    started = kept[0]
    assert isinstance(started, ev.RunStarted)
    origin = await taken_ids.origin_of(connection, run) if run.base else started.first_start
    kept[0] = structs.replace(started, timeout_from=now, origin=origin)
    new = NewRun(
        run_id=marker.run_id,
        app=connection.app,
        id=run.id,
        generation=0,
        workflow=run.workflow,
        route=run.route,
        events=[ev.encode(event) for event in kept],
        due=connection.after_grace(),
        capacity=limits.MAX_UNRECEIVED_SIGNALS,
        labels=labels.after(labels.at_start(kept, run.labels), [*kept, *again]),
        inbox=[(ev.encode(event), None) for event in again],
        keys=await control.lasting_keys(connection, run, [*kept, *again]),
    )
    await large_values.Packer(connection, [run.run_id]).new_run(new, as_it_is=True)
    cancel = run.cancel if division.stays_cancelled else None
    while True:
        # In this order: a reset that the second read misses has taken the generation after `latest`.
        latest = await reads.locate(connection, run.id, None)
        if (run := await reads.locate(connection, run.id, run.run_id)).superseded_by:
            return await _earlier_reset(connection, run, to)
        if only_latest and latest.run_id != run.run_id:
            raise started_again(run)
        if latest.outcome is None:
            raise AlreadyStarted(f"run {run.id!r} cannot be reset, since a newer run with its id is open")
        new.generation = latest.generation + 1
        if await connection.reset(NewReset(new, run.run_id, cancel)):
            return Reset(new.run_id, created=True)


def started_again(run: StoredRun) -> AlreadyStarted:
    """The error for a run whose work a later one has taken over, so that a reset would do that twice."""
    return AlreadyStarted(f"run {run.id!r} has been started again since, so this earlier run is not reset")


def _has_format_1(events: Sequence[ev.Event]) -> bool:
    return not any(isinstance(each, ev.RunStarted | ev.RunUpgraded) and each.format > 1 for each in events)


def stall_of(loaded: Loaded, mismatch: Mismatch) -> str:
    """Why a run is stalled. A reset that no worker could check beforehand is told where it can go on from."""
    if not (loaded.run.reset_from and any(isinstance(each, ev.RunReset) for each in reads.inbox(loaded))):
        return mismatch.text
    return (
        "today's code cannot replay what the reset has kept, so nothing has run. Terminate this run first. "
        f"{_way_out(reads.events(loaded), mismatch)}"
    )


def read_point(typed: str) -> int | str | None:
    """A position, with or without the # that a timeline puts before it, or a call's name."""
    digits = typed.strip().removeprefix("#")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else typed.strip() or None


def _way_out(events: Sequence[ev.Event], mismatch: Mismatch) -> str:
    point = resets.point_before(events, mismatch.position)
    return f"Reset it to {point}, and what follows that position is done again. The cause: {mismatch.text}"


def _spelled(to: int | str | None) -> int | str | None:
    return to.strip() if isinstance(to, str) else to


async def _earlier_reset(connection: Connection, run: StoredRun, to: int | str | None) -> Reset:
    new = await connection.find(run.id, run.superseded_by)
    if new and await _was_reset_to(connection, new, to):
        return Reset(new.run_id, created=False)
    raise AlreadyStarted(
        f"run {run.id!r} has been reset already, and is superseded by the run {run.superseded_by}. "
        + (
            "To go back to another point, reset that one."
            if new
            else "That one has been deleted. To do the work again, start a new run."
        )
    )


async def _was_reset_to(connection: Connection, new: StoredRun, to: int | str | None) -> bool:
    return any(
        isinstance(event, ev.RunReset) and (event.run_id, event.to) == (new.run_id, _spelled(to))
        for event in await reads.history(connection, new, earlier=True)
    )
