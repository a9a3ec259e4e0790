"""Whether a worker can really work, and if not, why."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from durabbit.connection.connection import Connection
from durabbit.errors import Error
from durabbit.ports import background
from durabbit.worker.activities.worker import ActivityWorker
from durabbit.worker.maintenance import Maintenance

STORE_SECONDS = 2.0


class Health:
    """Answers for one worker. Anyone may read an answer, so none names a host, a user or a run."""

    def __init__(self, connection: Connection, activities: ActivityWorker, maintenance: Maintenance) -> None:
        self._store = connection.once.store
        self._activities = activities
        self._maintenance = maintenance

    @property
    def hung(self) -> Counter[str]:
        """How many attempts of each activity were given up and still run."""
        return Counter(claim.call.name for claim in self._activities.slots.hung)

    async def problem(self) -> str | None:
        """What keeps the worker from working just now, if anything does."""
        activities = self._activities
        if not activities.accepting:
            return "it is stopping"
        writes, reads = await asyncio.gather(
            _succeeds(self._maintenance.try_register), _succeeds(self._store.now)
        )
        if not writes:
            return "the store takes no writes" if reads else "the store does not answer"
        if background.is_failing():
            return "one of its loops has failed, and is being started again"
        if not activities.renewer.is_renewing:
            return "it has not renewed its leases in time"
        if activities.executor.processes.cannot_start:
            return "it cannot start an activity process"
        if activities.slots.is_clogged:
            return "it takes no more of an activity, because too many of its attempts hang"
        return None


async def _succeeds(call: Callable[[], Awaitable[object]]) -> bool:
    try:
        async with asyncio.timeout(STORE_SECONDS):
            await call()
    except (Error, TimeoutError):
        return False
    return True
