"""Keeps each task and each wait within its own run or attempt, however the code has made it."""

import asyncio
import gc
import weakref
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

from durabbit import cpython
from durabbit.definitions.direct_calls import DirectCall, current_attempt
from durabbit.redirects import callers, ordered_sets
from durabbit.redirects.callers import Caller, in_workflows
from durabbit.redirects.in_place import Function, replace_builtins, replace_function
from durabbit.runtime import frames
from durabbit.runtime.loop import WorkflowLoop
from durabbit.runtime.observers import Deed
from durabbit.runtime.tasks import WorkflowTask


def install() -> None:
    """Redirect asyncio's ways to make and to list tasks, and watch its locks."""
    ordered_sets.install(WorkflowLoop)
    for kind in cpython.task_classes():
        cpython.set_constructor(kind, _task_constructor(kind.__mro__[1].__new__))
    replace_function(asyncio.run_coroutine_threadsafe, _kept_from_other_loops)
    replace_function(asyncio.set_event_loop, in_workflows(_set_event_loop))
    narrow_all_tasks()
    _watch_locks()
    gc.callbacks.append(_Collections())


@cache
def narrow_all_tasks() -> None:
    """Have `asyncio.all_tasks` give a run, or an attempt, only its own tasks."""

    def replacer(real: Function) -> Function:
        return in_workflows(_all_tasks)(_in_attempts(real))

    if isinstance(asyncio.all_tasks, FunctionType):
        replace_function(asyncio.all_tasks, replacer)
    else:  # From Python 3.14.
        replace_builtins({(cpython.asyncio_in_c(), "all_tasks"): replacer})


def _task_constructor(allocate: Function) -> Function:
    """`asyncio.Task(...)`, which task factories call too, gives workflow code a task of its run."""
    running_loop, workflow_loop = cpython.running_loop, WorkflowLoop  # At exit, globals go before callers do.

    def new(cls: Any, /, *args: Any, **options: Any) -> Any:
        running = running_loop()
        if type(running) is not workflow_loop or issubclass(cls, WorkflowTask):
            return allocate(cls)
        if options.get("loop") not in (None, running):
            _refuse_other_loop(running)
            return allocate(cls)
        if running.journal.format > 1 and WorkflowTask.__base__ in cls.__mro__:
            return allocate(_for_workflows(cls))
        running.plain_tasks.append(task := allocate(cls))
        return task

    return new


@lru_cache(maxsize=64)
def _for_workflows(cls: Any) -> type[Any]:
    return WorkflowTask if cls in WorkflowTask.__mro__ else type(cls.__name__, (cls, WorkflowTask), {})


def _all_tasks(caller: Caller, real: Function, loop: object = None) -> Any:
    """asyncio's own order depends on the other tasks of the process."""
    own = caller.instance.loop
    if loop not in (None, own) or own.journal.format == 1:
        return real(loop)
    return ordered_sets.OrderedSet([*own.live_tasks, *(task for task in own.plain_tasks if not task.done())])


def _in_attempts(real: Function) -> Function:
    """Code that cancels or awaits every task would reach its neighbours, its worker and their program."""
    current, direct_call, context_of = current_attempt, DirectCall, cpython.context_of

    def call(loop: object = None) -> Any:
        attempt = current.get(None)
        if attempt is None or type(attempt) is direct_call:
            return real(loop)
        return {task for task in real(loop) if context_of(task).get(current) is attempt}

    return call


def _set_event_loop(caller: Caller, real: Function, loop: object) -> None:
    """langgraph would leave the run's loop behind as the default one of the worker's thread."""
    if loop is not caller.instance.loop:
        real(loop)


def _kept_from_other_loops(real: Function) -> Function:
    def call(coro: Any, loop: Any) -> Any:
        if type(running := cpython.running_loop()) is WorkflowLoop and loop is not running:
            _refuse_other_loop(running)
        return real(coro, loop)

    return call


def _refuse_other_loop(running: WorkflowLoop) -> None:
    journal = running.journal
    is_recorded = journal.format == 1 and journal.quiet
    if not is_recorded and callers.current(Deed.IO):
        running.halt(
            f"workflow code made a task on another event loop at {frames.calling_site()}, where it would "
            "outlive the run and start again on each replay. Use asyncio.create_task, or an activity."
        )


def _watch_locks() -> None:
    """Stall code that has to wait for a lock, an event or a queue which is not its run's own."""
    running_loop, workflow_loop = cpython.running_loop, WorkflowLoop

    def on_made(lock: Any) -> None:
        if type(running := running_loop()) is workflow_loop:
            lock._made_in_ = weakref.ref(running)

    def on_wait(lock: Any) -> None:
        if type(running := running_loop()) is workflow_loop:
            is_own = hasattr(lock, "_made_in_") and lock._made_in_() is running
            if not is_own and (caller := callers.current(Deed.IO)) and not caller.instance.replaying:
                caller.instance.loop.refuse_shared(f"waited for an asyncio.{type(lock).__name__}")

    cpython.watch_locks(on_made, on_wait)


class _Collections:
    """The collector finalizes objects from anywhere. Meanwhile no run is the running one."""

    _running_loop, _set_loop = staticmethod(cpython.running_loop), staticmethod(cpython.set_running_loop)
    _workflow_loop = WorkflowLoop
    _interrupted: WorkflowLoop | None = None

    def __call__(self, phase: str, _: object) -> None:
        if phase == "start":
            if type(running := self._running_loop()) is self._workflow_loop:
                self._interrupted = running
                self._set_loop(running.outer)
        elif interrupted := self._interrupted:
            self._interrupted = None
            self._set_loop(interrupted)
