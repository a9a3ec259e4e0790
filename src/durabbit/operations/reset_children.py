"""Foresees which children a reset would start again from the top, as `taken_ids.py` decides that later."""

import asyncio
from collections.abc import Sequence

from durabbit.connection.connection import Connection
from durabbit.history import events as ev
from durabbit.history.resets import Division
from durabbit.operations import reads, taken_ids
from durabbit.ports.store import StoredRun
from durabbit.values import OnParentClose, Status


async def started_again(connection: Connection, run: StoredRun, division: Division) -> list[StoredRun]:
    """The latest run of each child that the reset of this run would not join."""
    if not (calls := unanswered([*division.kept, *division.again])):
        return []
    stays_cancelled = division.stays_cancelled
    is_closing_them = await taken_ids.has_close_task(connection, run.run_id)

    async def is_joined(call: ev.ChildScheduled, child: StoredRun) -> bool:
        if child.outcome is None and child.cancel is None:
            is_spared = child.reset_from or call.on_parent_close is OnParentClose.ABANDON
            return bool(is_spared or not is_closing_them or stays_cancelled)
        if child.status == Status.COMPLETED or (stays_cancelled and taken_ids.was_stopped(child)):
            return True
        return await taken_ids.has_failed_unseen(connection, child, run.run_id)

    children = await asyncio.gather(*(connection.find(call.id) for call in calls))
    return [
        child
        for call, child in zip(calls, children, strict=True)
        if child and not await is_joined(call, child)
    ]


def unanswered(events: Sequence[ev.Event]) -> list[ev.ChildScheduled]:
    """The calls of children whose end is not among these events."""
    ended = {each.number for each in events if isinstance(each, ev.ChildClosed | ev.Refused)}
    return [each for each in events if isinstance(each, ev.ChildScheduled) and each.number not in ended]


async def has_done_work(connection: Connection, run: StoredRun) -> bool:
    """Whether a start from the top might repeat something that has taken effect."""
    return run.base > 0 or any(
        isinstance(each, ev.ActivityCompleted | ev.ChildStarted | ev.Delivered)
        or (isinstance(each, ev.ActivityScheduled) and each.chunk is not None)
        for each in await reads.history(connection, run)
    )
