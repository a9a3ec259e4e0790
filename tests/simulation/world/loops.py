"""Virtual time, and one event loop for each simulated process, all in one thread."""

import asyncio
import heapq
import itertools
from collections import deque
from contextvars import copy_context

_MAX_CALLBACKS = 500_000
_MOST_CANCELS = 1000


class Livelock(Exception):
    pass


class Timeline:
    """Runs whatever is ready, and then jumps to the next moment at which something is planned."""

    def __init__(self):
        self.now = 0.0
        self.callbacks = 0
        self.current = None
        """The process that runs."""
        self.runnable = deque()
        self.ranks = itertools.count(1)
        self._planned = []

    def after(self, seconds, function, *args):
        heapq.heappush(self._planned, (self.now + seconds, next(self.ranks), function, args))

    def run_until(self, future):
        planned, runnable = self._planned, self.runnable
        while not future.done():
            if runnable:
                runnable.popleft().take_turn()
            else:
                self.now, _, function, args = heapq.heappop(planned)
                function(*args)
        return future.result()


class _Handle:
    __slots__ = ("args", "context", "deadline", "function")

    def __init__(self, function, args, context):
        self.function = function
        self.args = args
        self.context = copy_context() if context is None else context

    def cancel(self):
        self.function = self.args = None

    def when(self):
        return self.deadline


class Future(asyncio.Future):
    """Hashes by its order of birth, not by its address, so that a set of them iterates alike each time."""

    __slots__ = ("rank",)

    def __hash__(self):
        return self.rank


class Task(asyncio.Task):
    def __init__(self, coroutine, *, loop, **options):
        self.rank = next(loop.timeline.ranks)
        super().__init__(coroutine, loop=loop, **options)
        loop.tasks.append(self)

    def __hash__(self):
        return self.rank


class Process(asyncio.AbstractEventLoop):
    """Its clock has an origin and a rate of its own. A dead one never runs again, not even a `finally`."""

    def __init__(self, timeline, name, on_error, *, origin=0.0, rate=1.0):
        self.timeline = timeline
        self.name = name
        self.alive = True
        self.frozen = False
        self.tasks = []
        """Also keeps those of a dead process from the collector, which would run their code."""
        self._on_error = on_error
        self._origin = origin
        self._rate = rate
        self._suspended = 0.0
        self._ready = deque()
        self._has_turn = False
        self._overdue = []

    def freeze(self, seconds, *, clock_stops):
        """A stopped process's clock goes on. That of a suspended machine does not."""
        self.frozen = True
        self.timeline.after(seconds, self._thaw, seconds * clock_stops)

    def _thaw(self, missed):
        self.frozen = False
        self._origin -= missed * self._rate
        self._suspended += missed * self._rate
        overdue, self._overdue = self._overdue, []
        for timer in overdue:
            self._arm(timer)
        self._want_turn()

    def _want_turn(self):
        if not self._has_turn:
            self._has_turn = True
            self.timeline.runnable.append(self)

    def take_turn(self):
        timeline, ready = self.timeline, self._ready
        timeline.current = self
        asyncio._set_running_loop(self)
        try:
            while ready and self.alive and not self.frozen:
                handle = ready.popleft()
                if handle.function is not None:
                    timeline.callbacks += 1
                    if timeline.callbacks > _MAX_CALLBACKS:
                        raise Livelock(f"{self.name} spins in {handle.function}")
                    try:
                        handle.context.run(handle.function, *handle.args)
                    except Exception as error:
                        self.call_exception_handler({"message": "a callback failed", "exception": error})
        finally:
            asyncio._set_running_loop(None)
            self._has_turn = False

    def dismantle(self):
        """Unwind every task, once the simulation's verdict is in."""
        self.alive, self.frozen, self._on_error = True, False, lambda text: None
        for _ in range(_MOST_CANCELS):  # A broken engine may have a task that never ends.
            self.tasks = [task for task in self.tasks if not task.done()]
            if not self.tasks:
                return
            for task in list(self.tasks):
                task.cancel()
            self.take_turn()

    def _arm(self, timer):
        # A real timer is never exact, and code that waits for "what is left" relies on that.
        self.timeline.after(max(timer.deadline - self.time(), 0) / self._rate + 1e-6, self._ring, timer)

    def _ring(self, timer):
        if timer.function is None:
            return
        if self.frozen:
            self._overdue.append(timer)
        elif self.time() < timer.deadline:
            self._arm(timer)
        else:
            self._ready.append(timer)
            self._want_turn()

    def _ignore(self, *_):
        """No generated activity forks or exits, so a worker's guards against that have nothing to do."""

    add_reader = remove_reader = get_task_factory = set_task_factory = _ignore

    def time_since_boot(self):
        return self.time() + self._suspended

    # What asyncio calls

    def time(self):
        return self._origin + self.timeline.now * self._rate

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := _Handle(callback, args, context))
        if not self._has_turn:
            self._want_turn()
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        timer = _Handle(callback, args, context)
        timer.deadline = when
        self._arm(timer)
        return timer

    def create_future(self):
        future = Future(loop=self)
        future.rank = next(self.timeline.ranks)
        return future

    def create_task(self, coro, **options):
        return Task(coro, loop=self, **options)

    def call_exception_handler(self, context):
        self._on_error(f"{context['message']}: {context.get('exception')!r}")

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False
