"""The store's time, as well as this process can tell it. Its own wall clock is never read."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol


class Alarm(Protocol):
    def cancel(self) -> None: ...


class Clock:
    def __init__(self) -> None:
        self._offsets: deque[float] = deque(maxlen=4)
        self._offset = 0.0

    def observe(self, store_time: float) -> None:
        """A reading is always late by its trip, so the highest of the last few is the best."""
        self._offsets.append(store_time - time.monotonic())
        self._offset = max(self._offsets)

    def now(self) -> float:
        return time.monotonic() + self._offset

    def monotonic(self) -> float:
        """The time that alarms go by."""
        return time.monotonic()

    def alarm(self, seconds: float, callback: Callable[[], object]) -> Alarm:
        return asyncio.get_running_loop().call_later(seconds, callback)
