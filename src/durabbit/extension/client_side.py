"""What a feature's handle may do to a run, beyond the calls of `Run`."""

import asyncio
import time

from msgspec import Raw

from durabbit.connection.connection import Connection
from durabbit.connection.routes import Route
from durabbit.errors import NotFound
from durabbit.history import ciphertext, contents
from durabbit.history import events as ev
from durabbit.operations import control, large_values, reads, starts, taken_ids
from durabbit.ports import store
from durabbit.telemetry import spans
from durabbit.values import IfClosed, Status

_CATCH_UP_SECONDS = 5


async def read_run(
    connection: Connection, run: store.StoredRun, *, at_once: bool = False
) -> tuple[store.StoredRun, list[ev.Event], bool]:
    """The run as it is stored now, its history, and whether its inbox holds anything.

    Only its start and its marks have their large values. A live worker first gets a moment for what was
    acknowledged before, so that a caller sees its own calls, unless it is read `at_once`.
    """
    loaded, deadline, pause = await _load(connection, run), time.monotonic() + _CATCH_UP_SECONDS, 0.002
    posted = loaded.run.posted
    while (
        not at_once
        and loaded.run.status == Status.RUNNING
        and (loaded.run.taken < posted or _is_about_to_enter(loaded))
        and time.monotonic() < deadline
        and run.route in await connection.served_routes()
    ):
        await asyncio.sleep(pause := min(2 * pause, 0.1))
        loaded = await _load(connection, run)
    if any(map(ev.is_stand_in, events := reads.events(loaded))):
        raise ciphertext.hidden(f"the history of run {run.id!r}")
    wanted = {
        (index, *path): reference
        for index, event in enumerate(events)
        if isinstance(event, ev.RunStarted | ev.Marked)
        for path, reference in contents.read_by_replay(event).items()
    }
    return (
        loaded.run,
        await large_values.whole(connection, run.run_id, events, wanted),
        bool(reads.inbox(loaded)),
    )


def _is_about_to_enter(loaded: store.Loaded) -> bool:
    if loaded.run.seq != 1:
        return False
    [started] = reads.events(loaded)
    return isinstance(started, ev.RunStarted) and not started.not_before


async def _load(connection: Connection, run: store.StoredRun) -> store.Loaded:
    if loaded := await connection.load((run.run_id, 0)):
        return loaded
    raise NotFound(f"run {run.id!r} has been deleted")


async def start_again(
    connection: Connection, closed: store.StoredRun, kwargs: dict[str, Raw]
) -> store.StoredRun:
    """Start a closed run's workflow under the same id, with these arguments. Returns the id's latest run.

    The new run keeps the closed one's queue, labels, priority, context, first request and keys. It also
    keeps who typed the arguments, since the closed one may have stalled on a stray that these still hold.
    """
    queue, now = Route.parse(closed.route).queue, connection.now()
    if (last := await taken_ids.opening(connection, closed, closed.base)) is None:
        raise NotFound(f"run {closed.id!r} has been deleted")
    launch = ev.Launch(
        queue=queue,
        kwargs=kwargs,
        context=last.context,
        format=ev.FORMAT,
        typed_by=last.typed_by,
        layout=last.layout,
        if_closed=IfClosed.RESTART,
        labels=closed.labels,
        priority=closed.priority,
    )
    started = starts.first_event(closed.id, starts.new_run_id(now), closed.workflow, launch, now)
    started.origin = await taken_ids.origin_of(connection, closed)
    request = starts.StartRequest(started, launch, keys=await control.lasting_keys(connection, closed, ()))
    request.source = closed.run_id
    await starts.start(connection, request, spans.current())
    return await reads.locate(connection, closed.id, None)
