"""Tasks that belong to a client or a worker, not to whoever happened to set them off."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from durabbit.errors import Unavailable
from durabbit.ports.interrupts import is_from_signal
from durabbit.ports.logs import log

T = TypeVar("T")

RESTART_SECONDS = 1.0

_last_failures: WeakKeyDictionary[asyncio.AbstractEventLoop, float] = WeakKeyDictionary()


class Background:
    """A set of tasks that can be waited for, or cancelled, together. An error in one is logged."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._for_callers: set[object] = set()
        self._duties: set[asyncio.Task[Any]] = set()
        self._restarts: dict[object, asyncio.TimerHandle] = {}
        self._on_cancel: list[Callable[[], None]] = []

    def __len__(self) -> int:
        return len(self._tasks)

    def spawn(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """Run the coroutine in a task of its own, with an empty context."""
        # Not through the loop's factory, which could start it eagerly, in the middle of the caller's work.
        task = asyncio.Task(coroutine, loop=asyncio.get_running_loop(), context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def spawn_for_caller(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """Start work that a caller relies on after its call has returned, such as a token's relay."""
        self._for_callers.add(coroutine)
        self.spawn(coroutine)

    @property
    def serves_callers(self) -> bool:
        """Whether such work is under way, so that the connection is not idle."""
        return bool(self._for_callers)

    def shield(self, coroutine: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """As `spawn`, for a caller that wants the result. Cancelling the caller leaves the task running."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[T] = loop.create_future()

        def pass_back(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            error = closed_error() if task.cancelled() else task.exception()
            if answer.done():
                return
            if error:
                answer.set_exception(error)
            else:
                answer.set_result(task.result())

        self._tasks.add(task := asyncio.Task(coroutine, loop=loop))
        task.add_done_callback(pass_back)
        return answer

    def keep_running(self, duty: Callable[[], Awaitable[None]]) -> None:
        """Spawn a loop that nothing else would make up for. Only its return, or `cancel`, ends it.

        After an error of any kind, or a cancellation by someone else, it is started again.
        """
        loop = asyncio.get_running_loop()

        async def perform() -> BaseException | None:
            try:
                await duty()
            except (SystemExit, KeyboardInterrupt) as error:  # Out of a task, these stop its whole loop.
                if is_from_signal(error):
                    raise
                return error
            return None

        def start() -> None:
            self._restarts.pop(duty, None)
            self._duties.add(task := asyncio.Task(perform(), loop=loop, context=Context()))
            self._tasks.add(task)
            task.add_done_callback(ended)

        def ended(task: asyncio.Task[BaseException | None]) -> None:
            is_wanted = task in self._duties
            self._tasks.discard(task)
            self._duties.discard(task)
            error = None if task.cancelled() else task.exception() or task.result()
            if error:
                log.error("a background task failed, and is started again", exc_info=error)
            # A timer and not a task, since `asyncio.run` ends by cancelling every task and waiting for it.
            if is_wanted and (error or task.cancelled()):
                _last_failures[loop] = loop.time()
                self._restarts[duty] = loop.call_later(RESTART_SECONDS, start)

        start()

    def on_cancel(self, callback: Callable[[], None]) -> None:
        """Have `cancel` call this first."""
        self._on_cancel.append(callback)

    async def drain(self, timeout: float) -> None:
        """Wait until no task is left, for at most this long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._tasks:
                    await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        """Cancel every task, again and again, until none is left."""
        while self._on_cancel:
            self._on_cancel.pop()()
        while self._restarts:
            self._restarts.popitem()[1].cancel()
        while self._tasks:
            self._duties.clear()
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=1)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        self._for_callers.discard(task.get_coro())
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed; the sweeper will take its work up again", exc_info=error)


def is_failing() -> bool:
    """Whether any loop of `keep_running` on this event loop is down, or has only just been started again."""
    loop = asyncio.get_running_loop()
    return loop.time() - _last_failures.get(loop, -math.inf) < 2 * RESTART_SECONDS


def closed_error() -> Unavailable:
    """The error for a caller whose work was cancelled in the background."""
    return Unavailable("the client or worker has been closed")


async def wait_or_timeout(event: asyncio.Event, timeout: float) -> None:
    """Wait until the event is set, for at most this long."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()


def ignore_outcome(future: asyncio.Future[Any]) -> None:
    """A callback for a future that nobody awaits, whose error or cancellation needs no report."""
    if not future.cancelled():
        future.exception()
