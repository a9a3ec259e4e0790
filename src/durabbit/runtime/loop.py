"""The event loop that workflow code runs on: first in, first out, with no I/O and the history's clock."""

import asyncio
import sys
from asyncio.tasks import _enter_task, _leave_task
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import Context, copy_context
from typing import Any, NoReturn
from weakref import WeakSet

from durabbit.errors import NondeterminismError
from durabbit.runtime import frames, ordered_sets
from durabbit.runtime.frames import Purpose
from durabbit.runtime.journal import Journal
from durabbit.runtime.scopes import Scope
from durabbit.runtime.tasks import WorkflowFuture, WorkflowTask
from durabbit.runtime.timers import Callback, Timer, Timers


class Halted(BaseException):
    """Stops code that cannot be replayed. Catching it does not help: the run stalls all the same."""


class WorkflowLoop(asyncio.AbstractEventLoop):
    def __init__(self, journal: Journal, root: Scope, scope: Scope, salt: int, owner: object) -> None:
        """`scope` takes the tasks that plain callbacks make."""
        self.journal = journal
        self.root = root
        self.owner = owner
        self.timers = Timers(journal)
        self.running_task: WorkflowTask | None = None
        self.live_tasks: dict[WorkflowTask, None] = {}
        self.failed_tasks: WeakSet[WorkflowTask] = WeakSet()
        self.reached: list[asyncio.Future[Any]] | None = None
        self.halted: str | None = None
        self._scope = scope
        self._ready: deque[Callback] = deque()
        self._generators: list[AsyncGenerator[Any, Any]] = []
        # Without the salt, all runs' tasks would collide in asyncio's one set of tasks.
        self._last_hash = salt << 32

    # What the runtime calls

    def __enter__(self) -> None:
        """Become the running loop of this thread, in place of the worker's."""
        outer = asyncio._get_running_loop()
        task = outer and asyncio.current_task(outer)
        self._outside = outer, task, sys.get_asyncgen_hooks()
        self._handled_outside = sys.exception()
        if outer and task:
            _leave_task(outer, task)
        sys.set_asyncgen_hooks(self._generators.append, None)
        asyncio._set_running_loop(self)

    def __exit__(self, *_: object) -> None:
        outer, task, hooks = self._outside
        del self._outside, self._handled_outside
        asyncio._set_running_loop(outer)
        sys.set_asyncgen_hooks(*hooks)
        if outer and task:
            _enter_task(outer, task)

    def run_until_idle(self) -> None:
        ready = self._ready
        while ready and self.halted is None:
            callback = ready.popleft()
            if callback.function is None:
                continue
            try:
                callback.context.run(callback.function, *callback.args)
            except KeyboardInterrupt:
                raise
            except (Halted, SystemExit):
                pass  # `halted` holds the one, and its task the other.
            except BaseException as error:
                self.call_exception_handler({"message": "a callback failed", "exception": error})
        if self.halted is not None:
            raise NondeterminismError(self.halted)

    @property
    def idle(self) -> bool:
        return not self._ready

    @property
    def busy_site(self) -> frames.Site | None:
        """Where a task stands that keeps the loop from falling idle. Read from another thread."""
        tasks = sorted(self.live_tasks.copy(), key=lambda task: task.asleep)
        return next(filter(None, (frames.waiting_site(task.coroutine) for task in tasks)), None)

    def fire_timer(self, number: int) -> None:
        if timer := self.timers.remove(number):
            self._ready.append(timer)

    def note_halt(self, reason: str) -> None:
        self.halted = self.halted or reason

    def halt(self, reason: str) -> NoReturn:
        self.note_halt(reason)
        raise Halted(reason)

    def forbid(self, call: str) -> NoReturn:
        self.halt(
            f"workflow code called {call} at {frames.calling_site()}, which cannot be replayed. "
            "Move I/O and threads into an activity."
        )

    def next_hash(self) -> int:
        self._last_hash += 1
        return self._last_hash

    def spawn(
        self,
        coroutine: Coroutine[Any, Any, Any],
        scope: Scope,
        context: Context | None = None,
        name: str | None = None,
    ) -> WorkflowTask:
        self.journal.check_writable()
        return WorkflowTask(self, coroutine, scope, copy_context() if context is None else context, name)

    def close_generators(self) -> None:
        """They are held until now, since the moment of their collection would differ on replay."""
        for generator in self._take_open_generators():
            self.spawn(_close(generator), self._scope)

    def warn_of_lost_failures(self) -> None:
        """asyncio does so when a task is collected, which is often after its run has closed."""
        for task in self.failed_tasks:
            if getattr(task, "_log_traceback", False):
                self.journal.warn(f"{task.get_name()} failed, and nothing awaited it: {task.exception()!r}")

    def unwind(self) -> None:
        """End every task by an exception. Nothing that the code asks for meanwhile is recorded."""
        self.journal.quiet = True
        with self:
            while self.live_tasks or self._generators:
                for task in list(self.live_tasks):
                    task.unwind()
                for generator in self._take_open_generators():
                    self.spawn(generator.aclose(), self._scope).unwind()
        self._ready.clear()

    def _take_open_generators(self) -> list[AsyncGenerator[Any, Any]]:
        generators = [each for each in self._generators if getattr(each, "ag_frame", None)]
        self._generators.clear()
        return generators

    @property
    def current_scope(self) -> Scope:
        return self.running_task.strand.scope if self.running_task else self._scope

    def _warn_of_refused_cleanup(self) -> None:
        if not self.journal.quiet and frames.in_cleanup(self._handled_outside):
            self.journal.warn(
                f"the cleanup at {frames.calling_site()} was refused, since its scope is cancelled. "
                "Wrap it in durabbit.detached(...) to have it run."
            )

    # What asyncio calls

    def create_future(self) -> asyncio.Future[Any]:
        future = WorkflowFuture(self)
        future.purpose, future.subject = frames.purpose_of(sys._getframe(1))
        if future.purpose is Purpose.PLAIN and self.current_scope.cancelled:
            self._warn_of_refused_cleanup()
        return future

    def create_task(self, coro: Any, *, name: Any = None, context: Any = None, **_: Any) -> Any:
        if not asyncio.iscoroutine(coro):
            raise TypeError(f"a coroutine was expected, got {coro!r}")
        if self.current_scope.cancelled:
            self._warn_of_refused_cleanup()
        return self.spawn(coro, self.current_scope, context, name)

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        handle = Callback(callback, args, copy_context() if context is None else context)
        self._ready.append(handle)
        return handle

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        timer = Timer(callback, args, copy_context() if context is None else context)
        timer.deadline, timer.number, timer.timers = when, None, self.timers
        timer.site = frames.calling_site()
        if when <= self.time():
            self._ready.append(timer)
        else:
            if not self.current_scope.sheltered:
                self.journal.check_room()
            self.timers.add(timer)
        return timer

    def time(self) -> float:
        return self.journal.now.timestamp()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if "exception" in context:
            self.journal.warn(f"{context['message']}: {context['exception']!r}")

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False


async def _close(generator: AsyncGenerator[Any, Any]) -> None:
    await generator.aclose()


def _forbidden(name: str) -> Callable[..., NoReturn]:
    call = "loop.run_in_executor (or asyncio.to_thread)" if name == "run_in_executor" else f"loop.{name}"
    return lambda loop, *args, **kwargs: WorkflowLoop.forbid(loop, call)


for _name in vars(asyncio.AbstractEventLoop).keys() - vars(WorkflowLoop).keys():
    if not _name.startswith("_"):
        setattr(WorkflowLoop, _name, _forbidden(_name))

ordered_sets.install(WorkflowLoop)
