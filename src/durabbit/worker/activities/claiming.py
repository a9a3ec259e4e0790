"""The tasks that the store may have given to this worker, which has yet to hear so.

The answer to a claim, or to a step that reserves tasks, can be slow or lost. Meanwhile the `Renewer` keeps
their leases, and afterwards this worker asks the store what it holds. So nobody is charged for either.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from durabbit.connection.connection import Connection
from durabbit.ports.store import NewTask, Store, Task
from durabbit.worker.settings import Settings

Ask: TypeAlias = Callable[[Store, int], Awaitable[list[Task]]]
"""Makes a claim in this store, under this number."""

_FIRST_PAUSE = 0.05


@dataclass(eq=False, slots=True)
class Reservation:
    """A task that a step claims for its own worker, until the store has answered the step."""

    run_id: str
    task: NewTask
    since: float
    in_doubt: bool = False
    """Whether the step was refused, which is also the answer to the repeat of one that was committed."""

    def as_claimed(self, lease: float) -> Task:
        """The task's row, once the step is committed."""
        new = self.task
        return Task(
            id=new.id,
            run_id=self.run_id,
            route=new.route,
            body=new.body,
            fence=1,
            holder=new.holder,
            due=self.since + lease,
            expires=new.expires,
            progress=None,
            heartbeat=None,
            cancelled=new.cancelled,
            run_cancel=None,
        )


@dataclass(eq=False, slots=True)
class Tries:
    """The tries at one claim. Each has a number of its own, so its tasks are found either all or none."""

    since: float
    unanswered: list[int] = field(default_factory=list)


class Claimer:
    """Makes claims in the store, and finds the tasks of those whose answers were lost."""

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.reserved: dict[str, Reservation] = {}
        """By the task's id."""
        self.under_way: dict[Tries, None] = {}
        self._connection = connection
        self._lease = settings.lease
        # A task that is cancelled meanwhile moves to its run's route.
        self._routes = [*settings.activity_routes, *settings.pulled_routes, *settings.run_routes]
        self._numbers = itertools.count(1)

    @contextlib.contextmanager
    def claiming(self) -> Iterator[Tries]:
        """A claim, whose leases are renewed until the block ends. By then its tasks must be held."""
        self.under_way[tries := Tries(self._connection.clock.now())] = None
        try:
            yield tries
        finally:
            del self.under_way[tries]

    async def claim(self, tries: Tries, ask: Ask) -> list[Task]:
        """Ask until the store answers. The tries that stay unanswered may still land: see `late_tasks`."""
        store = self._connection.once.store

        async def try_once() -> list[Task]:
            if tries.unanswered and (tasks := await self.reclaim(store, tries.unanswered[-1])):
                tries.unanswered.pop()
                return tasks
            tries.unanswered.append(number := next(self._numbers))
            tasks = await ask(store, number)
            tries.unanswered.pop()
            return tasks

        return await self._connection.retry(try_once)

    async def late_tasks(self, number: int) -> list[Task]:
        """Watch for a lease's length whether a try lands after all, and give its tasks if it does."""
        pause, waited = _FIRST_PAUSE, 0.0
        while waited < self._lease:
            await asyncio.sleep(pause)
            if tasks := await self.reclaim(self._connection.store, number):
                return tasks
            pause, waited = min(2 * pause, self._lease / 3), waited + pause
        return []

    async def reclaim(self, store: Store, number: int) -> list[Task]:
        """Renew the leases that the try with this number has won, and give their tasks."""
        return await store.reclaim(self._routes, self._connection.address, number, self._lease)

    def may_have_lapsed(self, task_id: str) -> bool:
        """Whether the task has been reserved for so long that the store may show its lease as ended."""
        reservation = self.reserved.get(task_id)
        return reservation is not None and self._connection.clock.now() >= reservation.since + self._lease

    async def committed_tasks(self, run_id: str) -> dict[str, Task]:
        """The run's tasks that this worker has held since they were made, by their ids."""
        connection = self._connection
        tasks = await connection.store.tasks(run_id)
        return {task.id: task for task in tasks if task.holder == connection.address and task.fence == 1}
