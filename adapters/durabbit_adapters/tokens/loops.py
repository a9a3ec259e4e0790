"""Sources that live on an event loop: events, futures and deadlines."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta

from durabbit.errors import WrongContext
from durabbit.ports.token_sources import Unlink
from durabbit.tokens import CancellationToken

_DEADLINE = "the deadline has passed"


def link_event(event: asyncio.Event, token: CancellationToken) -> Unlink:
    if event.is_set():
        token.cancel()
        return lambda: None
    if (loop := asyncio._get_running_loop()) is None:
        raise WrongContext(
            "an asyncio.Event can be linked only on its loop. In a thread, use a threading.Event."
        )

    async def watch() -> None:
        await event.wait()
        token.cancel()

    return _on(loop, loop.create_task(watch()).cancel)


def link_future(future: "asyncio.Future[object]", token: CancellationToken) -> Unlink:
    """Fires however the future ends. Its result, or exception, is left for its owner."""

    def fire(_: object) -> None:
        token.cancel()

    if future.done():
        token.cancel()
        return lambda: None
    _on(future.get_loop(), lambda: future.add_done_callback(fire))()
    return _on(future.get_loop(), lambda: future.remove_done_callback(fire))


def link_deadline(delay: timedelta, token: CancellationToken) -> Unlink:
    seconds = min(delay.total_seconds(), threading.TIMEOUT_MAX)
    if seconds <= 0:
        token.cancel(_DEADLINE)
        return lambda: None
    if loop := asyncio._get_running_loop():
        return _on(loop, loop.call_later(seconds, token.cancel, _DEADLINE).cancel)
    timer = threading.Timer(seconds, token.cancel, [_DEADLINE])
    timer.daemon = True
    timer.start()
    return timer.cancel


def _on(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> Callable[[], None]:
    """Wraps a function that only the loop's thread may call."""

    def call() -> None:
        if asyncio._get_running_loop() is loop:
            function()
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(function)

    return call
