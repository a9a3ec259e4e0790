"""Finds in the store what is owed: timers, ticks, retries, ended leases, and work whose message was lost."""

import asyncio
import math
from collections.abc import Callable, Sequence

from durabbit.backend.backend import Backend
from durabbit.backend.background import wait_or_timeout
from durabbit.ports.store import Due
from durabbit.worker.firing import Firing
from durabbit.worker.intake import Intake
from durabbit.worker.runs import Runs
from durabbit.worker.settings import Settings
from durabbit.worker.tasks import Tasks

PERIOD = 1.0
_SPACING = 0.01
_PAGE = 256


class Agenda:
    """When the next sweep is."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._next = math.inf
        self._moved = asyncio.Event()

    def expect(self, due: float) -> None:
        if due < self._next:
            self._next = due
            self._moved.set()

    def sweep_now(self) -> None:
        self.expect(self._now())

    async def wait(self) -> None:
        """Until something is expected, and at most one period."""
        loop = asyncio.get_running_loop()
        latest = loop.time() + PERIOD
        await asyncio.sleep(_SPACING)
        while (left := min(self._next - self._now(), latest - loop.time())) > 0:
            self._moved.clear()
            await wait_or_timeout(self._moved, left + 0.001)
        self._next = math.inf


class Sweeper:
    def __init__(
        self, backend: Backend, settings: Settings, agenda: Agenda, runs: Runs, tasks: Tasks, intake: Intake
    ) -> None:
        self._backend = backend
        self._settings = settings
        self._agenda = agenda
        self._runs = runs
        self._tasks = tasks
        self._intake = intake
        self._firing = Firing(backend)

    async def run(self) -> None:
        while True:
            await self._backend.persist(self.sweep)
            await self._agenda.wait()

    async def sweep(self) -> int:
        """Set off all that is due, and count it."""
        store, settings, found = self._backend.store, self._settings, 0
        horizon = self._backend.clock.now() + PERIOD
        if settings.run_routes:
            await self._runs.room()
            if expiry := await store.expire_tasks(self._backend.app):
                self._agenda.expect(expiry)
            runs = self._due_now(await store.due_runs(settings.run_routes, horizon, _PAGE))
            for run_id in runs:
                self._runs.wake(run_id)
            chores = self._due_now(await store.due_tasks(settings.run_routes, horizon, _PAGE))
            await asyncio.gather(*map(self._tasks.claim_chore, chores))
            if _PAGE in (len(runs), len(chores)):
                self._agenda.sweep_now()
            found += len(runs) + len(chores)
        schedules = self._due_now(await store.due_schedules(self._backend.app, horizon, _PAGE))
        if fired := await self._firing.fire(schedules):
            self._agenda.sweep_now()  # To learn of their next ticks.
            found += fired
        if named := [*settings.activity_routes, *settings.deferred_routes]:
            activities = self._due_now(await store.due_tasks(named, horizon, _PAGE))
            self._intake.found(activities, more=len(activities) == _PAGE)
            lines = await self._intake.pulls.look()
            found += len(activities) + lines if self._tasks.slots.free > 0 else 0
        return found

    def _due_now(self, rows: Sequence[Due]) -> list[str]:
        now = self._backend.clock.now()
        if upcoming := [row.due for row in rows if row.due > now]:
            self._agenda.expect(upcoming[0])
        return [row.id for row in rows if row.due <= now]
