"""Takes activity tasks from the queues and from sweeps, as many as there are free slots.

A worker whose slots stay full gives back the tasks that it was sent, and stops consuming until one is free.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from durabbit.backend.backend import Backend
from durabbit.backend.background import wait_or_timeout
from durabbit.backend.messages import Work
from durabbit.ports.transport import Delivery
from durabbit.worker.tasks import Tasks

HOLD_SECONDS = 0.1


@dataclass
class _Parcel:
    delivery: Delivery
    hints: deque[Work]


class Intake:
    def __init__(
        self,
        backend: Backend,
        tasks: Tasks,
        consume: Callable[[bool], Awaitable[None]],
        sweep_now: Callable[[], None],
    ) -> None:
        self._backend = backend
        self._tasks = tasks
        self._consume = consume
        self._sweep_now = sweep_now
        self._parcels: deque[_Parcel] = deque()
        self._found: deque[str] = deque()
        self._more_in_store = False
        self._consuming = True
        self._claiming = False
        self._last_claim = 0.0
        self._stirred = asyncio.Event()
        tasks.slots.on_release = self._stirred.set

    @property
    def idle(self) -> bool:
        return not self._claiming and (self._tasks.slots.free <= 0 or not (self._parcels or self._found))

    def deliver(self, delivery: Delivery, hints: list[Work]) -> None:
        self._parcels.append(_Parcel(delivery, deque(hints)))
        self._stirred.set()

    def found(self, task_ids: list[str], *, more: bool) -> None:
        self._found, self._more_in_store = deque(task_ids), more
        self._stirred.set()

    def stir(self) -> None:
        self._stirred.set()

    async def run(self) -> None:
        """Returns once the worker takes no more tasks."""
        slots = self._tasks.slots
        while self._tasks.accepting:
            self._stirred.clear()
            if slots.free > 0 and (self._parcels or self._found):
                await self._claim(slots.free)
            elif slots.free > 0:
                await self._look_for_more()
                await self._stirred.wait()
            elif not self._parcels:
                await self._stirred.wait()
            elif (patience := self._last_claim + HOLD_SECONDS - time.monotonic()) > 0:
                await wait_or_timeout(self._stirred, patience)
            else:
                await self._give_back()
        await self._give_back()

    async def _claim(self, room: int) -> None:
        task_ids = [self._found.popleft() for _ in range(min(room, len(self._found)))]
        emptied = []
        while self._parcels and len(task_ids) < room:
            hints = self._parcels[0].hints
            task_ids.extend(hints.popleft().task_id for _ in range(min(room - len(task_ids), len(hints))))
            if not hints:
                emptied.append(self._parcels.popleft().delivery)
        self._claiming = True
        try:
            if task_ids:
                await self._tasks.claim_activities(task_ids)
        finally:
            self._claiming, self._last_claim = False, time.monotonic()
            for delivery in emptied:
                self._backend.background.spawn(delivery.ack())

    async def _look_for_more(self) -> None:
        if not self._consuming:
            self._consuming = self._more_in_store = True
            await self._consume(True)
        if self._more_in_store:
            self._more_in_store = False
            self._sweep_now()

    async def _give_back(self) -> None:
        if self._consuming:
            self._consuming = False
            await self._consume(False)
        while self._parcels:
            parcel = self._parcels.popleft()
            for hint in parcel.hints:
                self._backend.outbox.publish(hint)
            await parcel.delivery.ack()
