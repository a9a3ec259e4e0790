"""A cancellation that any thread can fire and any thread or task can observe."""

import asyncio
import contextlib
import threading
from collections.abc import Callable


class CancellationToken:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cancelled = False
        self._reason: str | None = None
        self._callbacks: dict[object, Callable[[], object]] = {}

    def __repr__(self) -> str:
        return f"<CancellationToken {f'cancelled: {self._reason!r}' if self._cancelled else 'not cancelled'}>"

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    @property
    def reason(self) -> str | None:
        """The reason given to the first `cancel`."""
        return self._reason

    def cancel(self, reason: str | None = None) -> None:
        with self._lock:
            if self._cancelled:
                return
            self._reason = reason
            self._cancelled = True
            callbacks, self._callbacks = self._callbacks, {}
        for callback in callbacks.values():
            callback()

    def raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise asyncio.CancelledError(*([] if self._reason is None else [self._reason]))

    async def wait(self) -> None:
        """Return once the token has fired."""
        loop, fired = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The waiter's loop has closed.
                loop.call_soon_threadsafe(fired.set)

        with self._lock:
            if self._cancelled:
                return
            self._callbacks[fired] = wake
        try:
            await fired.wait()
        finally:
            with self._lock:
                self._callbacks.pop(fired, None)
