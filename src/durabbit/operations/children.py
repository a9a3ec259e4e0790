"""Starts a run's children, and tells its relatives of its end. All of it is safe to repeat."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import TypeVar

from durabbit.connection import task_specs
from durabbit.connection.batcher import MAX_ITEMS
from durabbit.connection.connection import Connection
from durabbit.connection.task_specs import Choice, CloseTask, TaskSpec
from durabbit.diagnostics import findings
from durabbit.errors import AlreadyStarted, NotFound, RunClosed, RunOpen, UnreadableData
from durabbit.history import events as ev
from durabbit.history import leftovers
from durabbit.history.relatives import Relatives
from durabbit.operations import control, locks, reads, scheduling, starts
from durabbit.operations.taken_ids import KnownWorkflow, StillStarting
from durabbit.ports.store import StoredRun, Task
from durabbit.telemetry.logs import RunLog, fields_of
from durabbit.values import OnParentClose

T = TypeVar("T")
R = TypeVar("R")


async def check_deletable(connection: Connection, run: StoredRun) -> list[Task]:
    """Raise `RunOpen` unless the run can be deleted. Gives the tasks that it still has."""
    if run.outcome is None:
        raise RunOpen(f"run {run.id!r} is {run.status}. Cancel or terminate it before you delete it.")
    tasks = await connection.store.tasks(run.run_id)
    await locks.check_deletable(connection, run, tasks)
    return tasks


async def delete(connection: Connection, run: StoredRun) -> None:
    """Delete a closed run. A terminated run's relatives are known only from its history, and hear first."""
    task_id, spec = control.close_task_of(connection, run)
    tasks = await check_deletable(connection, run)
    if any(task.id == task_id for task in tasks):
        try:
            await Children(connection, run.run_id, spec).after_close(CloseTask())
        except StillStarting:
            raise RunOpen(
                f"run {run.id!r} is still starting a child. Delete it once a worker has done that."
            ) from None
    await connection.store.delete([run.run_id])


async def is_lost(connection: Connection, parent: StoredRun, child: ev.ChildScheduled, run_id: str) -> bool:
    """Whether the child has ended, has not told its parent, and never will."""
    run = await connection.find(child.id, run_id)
    if run and run.outcome is None:
        return False
    # In this order, since the child's last task posts the news before it ends.
    return not (
        await connection.store.tasks(run_id)
        or await connection.store.reply(parent.run_id, _end_key(child.number))
    )


def _end_key(number: int) -> str:
    return f"child/{number}"


async def _leave_to_its_task(choice: Choice) -> None:
    """Only the system task that starts a child can store a choice, so only it may make one."""
    raise StillStarting


async def _for_each(items: Collection[T], work: Callable[[T], Awaitable[R]]) -> list[R]:
    """Work on as many items at once as one batch takes, so that they share their statements."""
    left, results = iter(items), []

    async def work_off() -> None:
        for item in left:
            results.append(await work(item))

    tasks = [asyncio.create_task(work_off()) for _ in range(min(len(items), MAX_ITEMS))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return results


class Children:
    """What the system tasks of one run do for its children and its other relatives."""

    def __init__(self, connection: Connection, run_id: str, spec: TaskSpec) -> None:
        self._connection = connection
        self._run_id = run_id
        self._spec = spec

    def _child_run_id(self, child: ev.ChildScheduled) -> str:
        unique = hashlib.blake2b(task_specs.task_id(self._run_id, child.number).encode()).hexdigest()
        return starts.new_run_id(child.at, unique)

    async def start_child(
        self,
        child: ev.ChildScheduled,
        choice: Choice | None,
        keep: Callable[[Choice], Awaitable[None]],
        code: KnownWorkflow,
    ) -> ev.Reply:
        """Start or join the child. `choice` is what an earlier try decided, and `keep` stores a new one."""
        connection = self._connection
        started = starts.first_event(
            child.id, self._child_run_id(child), child.name, child.launch, connection.now()
        )
        started.parent = ev.Parent(self._spec.id, self._run_id, child.number)
        request = starts.StartRequest(
            started, child.launch, code, choice=choice, keep=keep, source=self._run_id
        )
        await starts.start(connection, request, self._spec.trace)
        if request.joined:
            await self.follow(request.joined, started.parent)
        run_id = (request.joined or started).run_id
        return ev.ChildStarted(
            at=connection.now(), number=child.number, run_id=run_id, created=request.joined is None
        )

    async def ended_child(self, child: ev.ChildScheduled, choice: Choice | None) -> ev.Reply | None:
        """The news of a start whose child has since ended, and so may have been deleted."""
        if await self._connection.store.reply(self._run_id, _end_key(child.number)) is None:
            return None
        joined = choice.run_id if choice and choice.joins else None
        run_id = joined or self._child_run_id(child)
        return ev.ChildStarted(
            at=self._connection.now(), number=child.number, run_id=run_id, created=not joined
        )

    async def follow(self, run: StoredRun, follower: ev.Parent) -> None:
        """Have the run tell the follower of its end, or tell of that now if it has closed."""
        followed = ev.RunFollowed(at=self._connection.now(), follower=follower)
        key = f"follower/{task_specs.task_id(follower.run_id, follower.number)}"
        try:
            await control.post(self._connection, run, followed, key)
        except RunClosed:
            closed = await reads.locate(self._connection, run.id, run.run_id)
            assert closed.outcome is not None
            await self._report(follower, ev.decode(closed.outcome), closed.run_id)

    async def _report(self, follower: ev.Parent, outcome: ev.Event, source: str) -> None:
        assert isinstance(outcome, ev.AnyOutcome)
        news = ev.ChildClosed(at=self._connection.now(), number=follower.number, outcome=outcome)
        with contextlib.suppress(NotFound, RunClosed):
            run = await reads.locate(self._connection, follower.id, follower.run_id)
            await control.post(
                self._connection, run, news, _end_key(follower.number), bytes(ev.NULL), source=source
            )

    async def after_close(self, job: CloseTask) -> None:
        """Tell the followers and the schedule that the run has ended, and close its children."""
        relatives, outcome = (job.relatives, job.outcome) if job.relatives else await self._read_relatives()
        if outcome is not None:
            await _for_each(relatives.followers, partial(self._report, outcome=outcome, source=self._run_id))
            if relatives.schedule:
                with contextlib.suppress(NotFound):
                    await scheduling.change(self._connection, relatives.schedule)
        tasks = await self._connection.store.tasks(self._run_id) if relatives.children else []
        close = partial(self._close_child, starting={task.id: task for task in tasks})
        if not all(await _for_each(relatives.children.values(), close)):
            raise StillStarting  # Only now, so that one child does not hold up the closing of the others.

    async def _read_relatives(self) -> tuple[Relatives, ev.Event | None]:
        relatives, loaded = Relatives(), await self._connection.load((self._run_id, 0))
        if loaded is None or loaded.run.outcome is None:
            return relatives, None
        outcome = None
        # To terminate is the way out of a damaged history. The outcome is stored twice, and either will do.
        for event in (events := [*ev.salvage((*loaded.events, *loaded.inbox, loaded.run.outcome))]):
            relatives.observe(event)
            if isinstance(event, ev.Outcome):
                outcome = event
        if left := leftovers.unreceived(events):  # No step has closed this run, so none has said so.
            log = RunLog(fields_of(self._spec.id, self._run_id, None))
            log.warning("run %r: %s", self._spec.id, findings.unreceived_signals(left))
        return relatives, outcome

    async def _close_child(self, child: ev.ChildScheduled, starting: dict[str, Task]) -> bool:
        """Returns False if it must be done again, once the child's own system task has got further."""
        task = starting.get(task_specs.task_id(self._run_id, child.number))
        close = control.terminate if child.on_parent_close is OnParentClose.TERMINATE else control.cancel
        try:
            if task:  # Else its own system task could start it after this one ends.
                choice = task_specs.read_choice(task.heartbeat)
                await self.start_child(child, choice, _leave_to_its_task, KnownWorkflow())
            run = await reads.locate(self._connection, child.id, self._child_run_id(child))
            await close(self._connection, run, f"its parent {self._spec.id!r} has ended", self._spec.trace)
        except (StillStarting, AlreadyStarted, NotFound):
            return task is None
        except UnreadableData:
            left = {each.id for each in await self._connection.store.tasks(self._run_id)}
            if task is None or task.id in left:
                raise
            return False  # Its own task has just ended, and the large values of its call went with that.
        return True
