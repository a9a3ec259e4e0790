"""Keeps two things that activities do from reaching their worker: forks, and exits in their own tasks."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import stat
import weakref
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

from durabbit.definitions.direct_calls import current_attempt
from durabbit.errors import Error
from durabbit.ports import forks
from durabbit.ports.interrupts import is_from_signal

_STOP_HANDLERS: dict[signal.Signals, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
_WATCHED = re.compile(r"^tfd:\s*(\d+).* ino:(\w+)", re.MULTILINE)

_markers: set[int] = set()
"""For each worker, the inode of an idle socket, by which its loop's epoll is known."""
_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


@contextlib.contextmanager
def from_activities() -> Iterator[None]:
    """Protect the running loop and this process for the length of the block."""
    loop = asyncio.get_running_loop()
    current = loop.get_task_factory()
    factory = current if isinstance(current, _TaskFactory) else _TaskFactory(current)
    loop.set_task_factory(factory)
    marker, other_end = socket.socketpair()
    with marker, other_end:
        loop.add_reader(marker.fileno(), int)
        _markers.add(inode := os.fstat(marker.fileno()).st_ino)
        factory.users += 1
        try:
            yield
        finally:
            factory.users -= 1
            _markers.discard(inode)
            loop.remove_reader(marker.fileno())
            if not factory.users and loop.get_task_factory() is factory:
                loop.set_task_factory(factory.earlier)


def keep_from_forks(private: socket.socket) -> None:
    """Have forks let go of this socket too, though the worker's loop does not watch it."""
    _private.add(private)


# Forks


@forks.guard
def _around_fork() -> Iterator[None]:
    """A fork would pass its signals on to the worker's loop, and keep a dead worker's connections open."""
    if not _markers:
        yield
        return
    parent = os.getpid()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # One may come at once.
    try:
        yield
        if os.getpid() != parent:
            _forget_signals()
            _let_go_of_sockets()
            _markers.clear()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _forget_signals() -> None:
    signal.set_wakeup_fd(-1)
    for number, default in _STOP_HANDLERS.items():
        if callable(signal.getsignal(number)):
            signal.signal(number, default)


def _let_go_of_sockets() -> None:
    """Each number stays taken, since an object here still has it, and may close it."""
    descriptors = [*(each.fileno() for each in _private), *_of_the_loops()]
    with open(os.devnull, "r+b") as nothing:
        for descriptor in descriptors:
            if descriptor >= 0:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _of_the_loops() -> Iterator[int]:
    """The epoll of each worker's loop, and the sockets that it watches. Only Linux tells."""
    for path in Path("/proc/self/fdinfo").glob("*"):
        watched: dict[int, int] = {}
        with contextlib.suppress(OSError):
            watched = {int(number): int(inode, 16) for number, inode in _WATCHED.findall(path.read_text())}
        if _markers.intersection(watched.values()):
            yield int(path.name)
            for descriptor, inode in watched.items():
                with contextlib.suppress(OSError):  # The list is the parent's, which has gone on meanwhile.
                    if (found := os.fstat(descriptor)).st_ino == inode and stat.S_ISSOCK(found.st_mode):
                        yield descriptor


# Exits


class _TaskFactory:
    """Makes a loop's tasks as before, except that an exit in an activity's task is an ordinary error.

    asyncio would pass it on to whoever runs the loop, which ends the worker.
    """

    def __init__(self, earlier: Callable[..., Any] | None) -> None:
        self.earlier = earlier
        self.users = 0

    def __getattr__(self, name: str) -> Any:
        """anyio knows an eager factory by its code, and must still know one below this."""
        return getattr(self.earlier, name)

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        context = options.get("context")
        in_activity = current_attempt.get(None) if context is None else context.get(current_attempt)
        if not in_activity or not asyncio.iscoroutine(coroutine):
            return self._make(loop, coroutine, options)
        contained: Any = _contained(coroutine)
        contained.__qualname__ = getattr(coroutine, "__qualname__", contained.__qualname__)
        task = self._make(loop, contained, options)
        task.add_done_callback(lambda _: coroutine.close())  # The task may be cancelled before it begins.
        return task

    def _make(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> Any:
        if self.earlier:
            return self.earlier(loop, coroutine, **options)
        return asyncio.Task(coroutine, loop=loop, **options)


async def _contained(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        if is_from_signal(error):
            raise
        raise Error(f"a task of the activity raised {error!r}") from error
