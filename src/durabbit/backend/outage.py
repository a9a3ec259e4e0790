"""Rides out a store that is away, with one log line for the outage and one for its end."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import ParamSpec, TypeVar

from durabbit.errors import Unavailable
from durabbit.telemetry.logs import log

P = ParamSpec("P")
T = TypeVar("T")

_REMINDER_SECONDS = 60
_LONGEST_PAUSE = 1.0


class Persistence:
    def __init__(self) -> None:
        self._logged_at: float | None = None

    async def __call__(self, call: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
        """Repeat the call until the store answers it."""
        pause = 0.05
        while True:
            try:
                result = await call(*args, **kwargs)
            except Unavailable as error:
                if self._logged_at is None or time.monotonic() - self._logged_at > _REMINDER_SECONDS:
                    self._logged_at = time.monotonic()
                    log.warning("waiting for the store: %s", error)
            else:
                if self._logged_at is not None:
                    self._logged_at = None
                    log.warning("the store is back")
                return result
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
