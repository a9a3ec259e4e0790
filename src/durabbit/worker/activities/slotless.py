"""How much a worker has in hand on its runs' routes: system tasks, and activities that are only to be ended.

Those take no slot. They are bounded for each run and for all, and the runs take turns at what is left, so one
run's thousands do not hold up another's one. Of those that must wait, only the ids are kept.
"""

from collections import Counter
from itertools import islice

from durabbit.ports.store import Task
from durabbit.worker.activities.claiming import Claimer
from durabbit.worker.activities.slots import InHand

RUN_TASKS = 250
"""Enough to keep a worker busy 20 ms from its store. More would only lengthen the turns of its loop."""
MOST_TASKS = 1000
MOST_BYTES = 32 * 2**20
_CLAIMED_AT_ONCE = 250
_MOST_WAITING = 50_000
"""For one run. The sweeper finds the rest."""


class Slotless:
    """Counts the tasks in hand that have no slot, and claims more as there is room."""

    def __init__(self, claimer: Claimer, routes: list[str]) -> None:
        self._claimer = claimer
        self._routes = routes
        self._in_hand: dict[InHand, str] = {}
        """Each with its run's id."""
        self._counts: Counter[str] = Counter()
        self._bytes = 0
        self._waiting: dict[str, dict[str, None]] = {}
        """The ids of tasks by their run's id, with the run whose turn it is first."""

    @property
    def is_behind(self) -> bool:
        """Whether any task waits to be claimed."""
        return bool(self._waiting)

    def room(self, run_id: str) -> int:
        """How many more of the run's tasks may be in hand. One that has none may pass the common bounds."""
        own, count = self._counts[run_id], len(self._in_hand)
        if count < MOST_TASKS and self._bytes < MOST_BYTES:
            return min(RUN_TASKS - own, MOST_TASKS - count)
        return int(not own and count < 2 * MOST_TASKS and self._bytes < 2 * MOST_BYTES)

    def take(self, holder: InHand, run_id: str) -> None:
        """Count a task."""
        self._in_hand[holder] = run_id
        self._counts[run_id] += 1
        self._bytes += len(holder.task.body)

    def forget(self, holder: InHand) -> None:
        """Undo `take`, if the task was counted."""
        if (run_id := self._in_hand.pop(holder, None)) is not None:
            self._bytes -= len(holder.task.body)
            self._counts[run_id] -= 1
            if not self._counts[run_id]:
                del self._counts[run_id]

    def offer(self, task_id: str) -> None:
        """Have a task wait for its run's turn."""
        if len(waiting := self._waiting.setdefault(task_id.partition(":")[0], {})) < _MOST_WAITING:
            waiting[task_id] = None

    async def claim_next(self) -> list[Task] | None:
        """Make one claim, or return None if no task that waits has room."""
        if not (task_ids := self._next_ids()):
            return None
        won = await self._claimer.by_id(
            task_ids, self._routes, max(MOST_BYTES - self._bytes, MOST_BYTES // 32)
        )
        if won.may_be_cut:
            claimed = {task.id for task in won.tasks}
            for task_id in (each for each in task_ids if each not in claimed):
                self.offer(task_id)
        return won.tasks

    def _next_ids(self) -> list[str]:
        """Take the ids for one claim, in equal shares from the runs that have room."""
        runs = list(islice((each for each in self._waiting if self.room(each) > 0), _CLAIMED_AT_ONCE))
        left = min(_CLAIMED_AT_ONCE, max(MOST_TASKS - len(self._in_hand), len(runs)))
        task_ids: list[str] = []
        for served, run_id in enumerate(runs):
            waiting = self._waiting.pop(run_id)
            share = min(self.room(run_id), (left - len(task_ids)) // (len(runs) - served))
            for task_id in list(islice(waiting, share)):
                del waiting[task_id]
                task_ids.append(task_id)
            if waiting:
                self._waiting[run_id] = waiting
        return task_ids
