"""The store's time, as well as this process can tell it. Its own wall clock is never read."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType
from typing import Protocol, TypeVar, cast

F = TypeVar("F")

# Unlike `time.monotonic`, it goes on while the machine is suspended. On macOS the second one does.
_SINCE_BOOT = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def unredirected(function: F) -> F:
    """One of `time`'s functions, less the check that a worker adds to it for workflow code's sake."""
    is_builtin = isinstance(function, BuiltinFunctionType)
    return cast(F, BuiltinFunctionType.__call__.__get__(function)) if is_builtin else function


class Alarm(Protocol):
    """A callback that is set for later."""

    def cancel(self) -> None: ...


class Clock:
    """The store's clock: this machine's uptime plus an offset, which each reading of the store corrects."""

    def __init__(self) -> None:
        self._offset = 0.0
        self.uptime: Callable[[], float] = partial(unredirected(time.clock_gettime), _SINCE_BOOT)
        self._monotonic = unredirected(time.monotonic)

    def observe(self, store_time: float, asked: float) -> None:
        """Correct the offset. The store read its clock between `asked`, an uptime, and now."""
        self._offset = min(max(self._offset, store_time - self.uptime()), store_time - asked)

    def set(self, store_time: float) -> None:
        """Take the time from a process that reads the store's."""
        self._offset = store_time - self.uptime()

    def now(self) -> float:
        """The store's time in epoch seconds."""
        return self.uptime() + self._offset

    def monotonic(self) -> float:
        """The time that alarms go by."""
        return self._monotonic()

    def alarm(self, seconds: float, callback: Callable[[], object]) -> Alarm:
        """Call back after this many seconds."""
        return asyncio.get_running_loop().call_later(seconds, callback)
