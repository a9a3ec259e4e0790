"""Tells whether a child's parent has gone on without it, and so may have made up for its failure."""

import asyncio
from typing import NamedTuple

from durabbit.connection.connection import Connection
from durabbit.errors import ConfigurationError
from durabbit.history import events as ev
from durabbit.operations import reads, resets, taken_ids
from durabbit.operations.reset_children import unanswered
from durabbit.ports.store import StoredRun
from durabbit.values import OnParentClose, Status


class _Parent(NamedTuple):
    """What the latest history of a run says of its children, which it names by their ids."""

    run: StoredRun
    started: ev.RunStarted
    called: set[str]
    awaited: set[str]
    """Those that its reset would wait for again."""
    abandoned: set[str]
    """Those that it has left running when it closed."""


class Parents:
    """Reads each parent once, since it may have thousands of children."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._read: dict[str, asyncio.Future[_Parent | None]] = {}

    async def gone_on_without(self, child: StoredRun, started: ev.RunStarted) -> str | None:
        """The id of the parent, or of one further up, that no reset would give the child's new result."""
        seen = {child.id}
        while started.parent and started.parent.id not in seen:  # Ids that are used again can form a circle.
            seen.add(parent_id := started.parent.id)
            if (parent := await self._parent(parent_id)) is None or child.id in parent.abandoned:
                return None
            if child.id not in parent.called:  # It has begun anew, and may have left the child running.
                began = max(parent.run.created, parent.started.at.timestamp())
                return None if (child.closed or 0) > began and not taken_ids.was_stopped(child) else parent_id
            if child.id not in parent.awaited:
                return parent_id
            child, started = parent.run, parent.started
        return None

    async def _parent(self, id: str) -> _Parent | None:
        if id not in self._read:
            self._read[id] = asyncio.ensure_future(self._load(id))
        return await self._read[id]

    async def _load(self, id: str) -> _Parent | None:
        if (run := await self._connection.find(id)) is None:
            return None
        events = await reads.history(self._connection, run)
        started = events[0]
        assert isinstance(started, ev.RunStarted)
        left = unanswered(events) if run.outcome else []
        return _Parent(
            run,
            started,
            called={each.id for each in events if isinstance(each, ev.ChildScheduled)},
            awaited=await self._awaited(run, events),
            abandoned={each.id for each in left if each.on_parent_close is OnParentClose.ABANDON},
        )

    async def _awaited(self, run: StoredRun, events: list[ev.Event]) -> set[str]:
        if run.outcome is None or run.status == Status.COMPLETED:
            return set()
        try:
            division, _ = await resets.divide(self._connection, run, None, None)
        except ConfigurationError:  # It has done other work since.
            return set()
        return {each.id for each in unanswered([*division.kept, *division.again])}
