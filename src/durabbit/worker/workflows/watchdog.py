"""Runs workflow code in slices, and stalls code that does real I/O, starts a thread, or does not yield."""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import cache, wraps
from typing import TypeVar

from durabbit import cpython, redirects
from durabbit.connection.clock import unredirected
from durabbit.errors import NondeterminismError
from durabbit.history import stalls
from durabbit.ports.interrupts import is_from_signal
from durabbit.redirects import callers, connections
from durabbit.runtime import frames
from durabbit.runtime.frames import Site
from durabbit.runtime.instance import Instance
from durabbit.runtime.loop import Halted
from durabbit.runtime.observers import Deed
from durabbit.telemetry.logs import log
from durabbit.worker.workflows.loopers import Loopers

T = TypeVar("T")

_SLICE_SECONDS = 0.02
_LONG_INPUT_SECONDS = 0.1
_LONGEST_COUNTED_SLICE = 0.1
_LONGEST_SOLO = 1.0
_TICKS = 10
_FINE_TICK = 0.025
_MOST_TASKS_SAMPLED = 1000
_FORBIDDEN = {
    "open": "open",
    "builtins.input": "input",
    "_thread.start_new_thread": "Thread.start",
    "_thread.start_joinable_thread": "Thread.start",
    **{
        f"os.{call}": f"os.{call}" for call in ("system", "exec", "fork", "posix_spawn", "listdir", "scandir")
    },
    **{f"os.{call}": f"os.{call}" for call in ("remove", "rename", "mkdir", "rmdir")},
    **{
        f"socket.{call}": f"socket.{call}"
        for call in ("connect", "bind", "sendto", "getaddrinfo", "gethostbyname")
    },
    **{call: call for call in ("subprocess.Popen", "sqlite3.connect")},
}


def _audit(event: str, arguments: tuple[object, ...]) -> None:
    caller = callers.current(Deed.IO) if event in _FORBIDDEN else None
    if caller and not (event == "open" and _is_time_zone(*arguments)):
        caller.instance.loop.forbid(_FORBIDDEN[event])


def _is_time_zone(path: object, mode: object, _: object) -> bool:
    """A zone is read on first use, so one worker would stall where the next has it loaded."""
    return mode == "r" and ("/zoneinfo" in str(path) or str(path) in ("/etc/localtime", "/etc/timezone"))


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit)
    if sys.version_info < (3, 12):  # It has no audit event for a new thread.
        start = threading.Thread.start

        @wraps(start)
        def audited_start(self: threading.Thread) -> None:
            _audit("_thread.start_new_thread", ())
            start(self)

        threading.Thread.start = audited_start  # type: ignore[method-assign]


def _leave(lane: asyncio.Lock | None) -> asyncio.Lock | None:
    if lane:
        lane.release()
    return None


class _Stretch:
    """One run's code from a wait to the next. It may be run in many slices."""

    forbidden_sites: Collection[Site] = ()
    """Where it is stopped early."""
    position = -1
    """That of the input in which its last slice ended."""
    seconds = 0.0
    """For how long it has run, by the clock, less what may have been a freeze of the process."""
    watched = -1.0
    """The same by the watchdog's ticks, from the first that has seen it."""
    sites: tuple[Site, ...] = ()
    """Where those have seen it."""
    is_flagged = False

    def __init__(self, instance: Instance) -> None:
        self.instance = instance


class Watchdog:
    """Shares the worker's loop among the code of its runs, and halts code that outlasts the step timeout.

    Workflow code gets about one slice of each turn of the loop. A run's first slice goes before the further
    slices of others, so a small step waits for no long one. The watchdog's thread counts ticks, not seconds,
    so that a frozen process is not taken for a stuck step.
    """

    def __init__(self, step_timeout: float) -> None:
        self.loopers = Loopers()
        self._timeout = step_timeout
        self._monotonic = unredirected(time.monotonic)
        self._running: _Stretch | None = None
        self._paused: dict[Instance, _Stretch] = {}
        """Those whose last slice ended within an input."""
        self._turn_ends: float | None = None
        """When the slice is spent that workflow code has in this turn of the loop."""
        self._further_slice = asyncio.Lock()
        self._long_input = asyncio.Lock()
        self._solo: tuple[str, asyncio.Event] | None = None
        self._stopped = threading.Event()
        self._guarded_thread = threading.get_ident()

    def __enter__(self) -> None:
        _install_audit_hook()
        redirects.install()
        threading.Thread(target=self._watch, name="durabbit-watchdog", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    # Whose turn it is

    @property
    def is_spent(self) -> bool:
        """Whether the loop must turn before more workflow code runs."""
        return self._turn_ends is not None and self._monotonic() > self._turn_ends

    def holds_back(self, instance: Instance) -> bool:
        """Whether this run's code must wait for more than a turn of the loop."""
        if self._solo and self._solo[0] != instance.started.id and not self._solo[1].is_set():
            return True
        return bool(self.loopers.known) and self._rest_of(instance) > 0

    @contextlib.contextmanager
    def only(self, id: str) -> Iterator[None]:
        """Hold back the code of all other runs until the block ends, or for a second."""
        self._solo = solo = id, asyncio.Event()
        alarm = asyncio.get_running_loop().call_later(_LONGEST_SOLO, solo[1].set)
        try:
            yield
        finally:
            alarm.cancel()
            solo[1].set()

    def _rest_of(self, instance: Instance) -> float:
        return self.loopers.rest_of(instance.started.workflow, self._monotonic())

    async def _wait_for_turn(self, instance: Instance) -> None:
        while True:
            if not self.holds_back(instance):
                if not self.is_spent:
                    return
                await asyncio.sleep(0)
            elif (rest := self._rest_of(instance)) > 0:
                await asyncio.sleep(rest)
            elif self._solo:
                await self._solo[1].wait()

    def _end_turn(self) -> None:
        self._turn_ends = None

    # Running code

    async def drive(
        self, instance: Instance, work: Iterator[T], check: Callable[[], None] = lambda: None
    ) -> T | None:
        """Exhaust the iterator in slices, and call `check` after each. Returns the iterator's last item."""
        last: list[T] = []
        lane: asyncio.Lock | None = None
        try:
            while True:
                if self.is_spent or self.holds_back(instance):
                    if lane is self._further_slice and self.holds_back(instance):
                        lane = _leave(lane)
                    await self._wait_for_turn(instance)
                has_ended = self.run_slice(instance, work, last)
                check()
                if has_ended:
                    return last[0] if last else None
                # One long input at a time, or a hundred loops would take a hundred timeouts to find.
                wanted = self._long_input if self._is_in_long_input(instance) else self._further_slice
                if not (lane is wanted is self._long_input):
                    lane = _leave(lane)
                    await wanted.acquire()
                    lane = wanted
                await self.give_way()
        finally:
            _leave(lane)

    async def give_way(self) -> None:
        """Pause long work. Another run's step needs many turns of the loop, and each only for a moment."""
        await asyncio.sleep(max(_SLICE_SECONDS / 10, 0))

    def _is_in_long_input(self, instance: Instance) -> bool:
        return instance in self._paused and self._paused[instance].seconds > _LONG_INPUT_SECONDS

    def unload(self, instance: Instance) -> None:
        """Unwind the tasks of a run that leaves memory."""
        self._paused.pop(instance, None)
        while True:
            self._running = _Stretch(instance)
            try:
                instance.loop.unwind()
                return
            except Halted:  # It came between two tasks, in a run with very many. The rest are still to do.
                continue
            finally:
                self._running = None

    def run_slice(self, instance: Instance, work: Iterator[T], last: list[T]) -> bool:
        """Advance the iterator for one slice, keeping its latest item in `last`. Returns whether it ended."""
        connections.watch()
        began = self._monotonic()
        deadline = began + _SLICE_SECONDS
        if self._turn_ends is None:
            self._turn_ends = deadline
            asyncio.get_running_loop().call_soon(self._end_turn)
        stretch = self._paused.pop(instance, None) or _Stretch(instance)
        if self.loopers.known:
            stretch.forbidden_sites = self.loopers.sites_for(
                instance.started.workflow, instance.started.id, began
            )
        self._running = stretch
        try:
            for item in work:
                last[:] = [item]
                if self._monotonic() > deadline:
                    self._running = None
                    self._pause(stretch, self._monotonic() - began)
                    return False
        except Halted:
            raise NondeterminismError(instance.loop.halted) from None
        except Exception:
            raise
        except BaseException as error:  # It would end the step loop, which all runs share.
            if isinstance(error, KeyboardInterrupt) and is_from_signal(error):
                raise
            raise NondeterminismError(f"workflow code raised {error!r} outside any of its tasks") from error
        finally:
            self._running = None
            if stretch.is_flagged:
                started, now = instance.started, self._monotonic()
                self.loopers.note(started.workflow, started.id, stretch.sites, stretch.watched, now)
        return True

    def _pause(self, stretch: _Stretch, seconds: float) -> None:
        """Keep the count of a stretch that is not over, so that pauses do not save it from the timeout."""
        instance = stretch.instance
        if instance.loop.idle:
            return
        if stretch.position != instance.journal.position:  # It has waited since the last pause.
            stretch.position, stretch.seconds, stretch.watched = instance.journal.position, 0.0, -1.0
        stretch.seconds += min(seconds, _LONGEST_COUNTED_SLICE)
        stretch.watched = max(stretch.watched, stretch.seconds)  # Ticks tend to fall into the pauses.
        if stretch.seconds > _FINE_TICK and not stretch.is_flagged and self._judge(stretch, None):
            raise NondeterminismError(instance.loop.halted)
        self._paused[instance] = stretch

    # In the watchdog's thread

    def _watch(self) -> None:
        coarse = tick = self._timeout / _TICKS
        while not self._stopped.wait(tick):
            if stretch := self._running:
                self._tick(stretch, tick)
            is_alert = self.loopers.known or (stretch and stretch.is_flagged)
            tick = min(coarse, _FINE_TICK) if is_alert else coarse

    def _site_in_slice(self) -> Site | None:
        """The line of workflow code that is running. What has called the worker is no such code."""
        innermost = cpython.frame_in_thread(self._guarded_thread)
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code in (Watchdog.run_slice.__code__, Watchdog.unload.__code__):
                return frames.innermost_site(innermost, frame)
        return None

    def _tick(self, stretch: _Stretch, tick: float) -> None:
        if stretch.is_flagged:
            if self._running is stretch:
                # The flag stops code between its waits. Only this stops a loop that never waits.
                cpython.raise_in_thread(self._guarded_thread, Halted)
            return
        if stretch.watched < 0:
            stretch.watched = 0.0
            return
        stretch.watched += tick
        site = self._site_in_slice()
        if self._running is stretch:
            self._judge(stretch, site)

    def _judge(self, stretch: _Stretch, site: Site | None) -> bool:
        """Flag the code if it has run for too long, and say whether it has. A pause calls this too."""
        loop = stretch.instance.loop
        is_overdue = stretch.watched > self._timeout * (1 - 0.5 / _TICKS)
        if site is None and (is_overdue or len(loop.live_tasks) < _MOST_TASKS_SAMPLED):
            site = loop.busy_site
        if site and site not in stretch.sites:
            stretch.sites += (site,)
        if is_overdue:
            reason = (
                f"{stalls.LOOPING} {self._timeout:g} s without waiting, at {site}. "
                "Move slow or blocking work into an activity, or raise the worker's step_timeout."
            )
            log.warning("run %r has blocked this worker: %s", stretch.instance.started.id, reason)
        elif site in stretch.forbidden_sites and stretch.watched > 1.5 * _FINE_TICK:
            reason = (
                f"{stalls.LOOPING} {2 * _FINE_TICK:g} s without waiting, at {site}, where this worker has "
                f"already timed that code out after {self._timeout:g} s. It gets that long when it is tried "
                "again. Move slow or blocking work into an activity."
            )
        else:
            return False
        loop.note_halt(reason)
        stretch.is_flagged = True
        return True
