"""Short ways to make and read a store's rows. A run's id is its run id, unless a test says otherwise."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from durabbit.ports.registry import store_for
from durabbit.ports.store import (
    CancelRequest,
    Changed,
    Loaded,
    NewRun,
    NewTask,
    Post,
    Step,
    Store,
    StoredRun,
    Task,
    Termination,
)

APP = "shop"
HOME = "shop/default/runs/order"
WORK = "shop/default/activities/charge"
ELSEWHERE = "shop/other/activities/ship"

HOUR = 3600.0
PAST = 1_000_000_000.0
FUTURE = 4_000_000_000.0
NEVER = 2 * FUTURE


@contextlib.asynccontextmanager
async def opened(url: str) -> AsyncIterator[Store]:
    """The store at this URL, open for the length of the block."""
    store = store_for(url)
    try:
        await store.open()
        yield store
    finally:
        await store.close()


def new_run(run_id: str, **changes: Any) -> NewRun:
    """A plain run to start, with these changes."""
    plain = NewRun(
        run_id=run_id,
        app=APP,
        id=run_id,
        generation=1,
        workflow="order",
        route=HOME,
        events=[b"started"],
        due=FUTURE,
        capacity=1000,
    )
    return replace(plain, **changes)


def new_task(id: str, **changes: Any) -> NewTask:
    """A plain task to add, with these changes."""
    return replace(NewTask(id=id, route=WORK, body=b"spec", due=FUTURE), **changes)


async def start(store: Store, *run_ids: str, **changes: Any) -> None:
    """Start a plain run for each id."""
    assert all(await store.start([new_run(run_id, **changes) for run_id in run_ids]))


async def start_with(store: Store, *tasks: NewTask, run_id: str = "r") -> None:
    """Start a run, and give it these tasks."""
    await start(store, run_id)
    await advance(store, run_id, new_tasks=list(tasks))


async def loaded(store: Store, run_id: str, position: int = 0) -> Loaded:
    """Load a run that must exist."""
    [found] = await store.load([(run_id, position)])
    assert found is not None, f"the store has no run {run_id!r}"
    return found


async def run_of(store: Store, run_id: str) -> StoredRun:
    """A run's row."""
    return (await loaded(store, run_id)).run


async def inbox(store: Store, run_id: str) -> list[bytes]:
    """The bodies in a run's inbox."""
    return (await loaded(store, run_id)).inbox


async def post(store: Store, run_id: str, body: bytes = b"signal", due: float = FUTURE, **more: Any) -> str:
    """Post to a run, and return the store's answer."""
    [answer] = await store.post([Post(run_id, body, due, **more)])
    return answer


def step_after(run: StoredRun, **changes: Any) -> Step:
    """The step that fits this row, with these changes."""
    fitting = Step(run_id=run.run_id, seq=run.seq, taken=run.taken, saw_cancel=run.cancel is not None)
    return replace(fitting, **changes)


async def try_step(store: Store, run_id: str, **changes: Any) -> Changed | None:
    """Commit a run's next step, which may be refused."""
    [changed] = await store.commit([step_after(await run_of(store, run_id), **changes)])
    return changed


async def advance(store: Store, run_id: str, **changes: Any) -> Changed:
    """Commit a run's next step, which must be accepted."""
    changed = await try_step(store, run_id, **changes)
    assert changed is not None, f"a step of run {run_id!r} was refused"
    return changed


async def finish(store: Store, run_id: str, **changes: Any) -> Changed:
    """Commit the step that completes a run."""
    return await advance(store, run_id, status="completed", outcome=b"done", **changes)


async def terminate(store: Store, run_id: str) -> Changed | None:
    """Terminate a run, with a close task that is named after it."""
    [changed] = await store.terminate([termination(run_id)])
    return changed


def termination(run_id: str) -> Termination:
    """What `terminate` asks of the store."""
    return Termination(
        run_id, "terminated", b"terminated", new_task(f"{run_id}-close", route=HOME, system=True)
    )


async def request_cancel(
    store: Store, run_id: str, event: bytes = b"cancel", due: float = PAST
) -> Changed | None:
    """Ask one run to cancel."""
    [changed] = await store.request_cancel([CancelRequest(run_id, event, due)])
    return changed


async def find(store: Store, app: str, id: str, run_id: str | None = None) -> StoredRun | None:
    """Find one run."""
    [found] = await store.find(app, [(id, run_id)])
    return found


async def set_paused(store: Store, run_id: str, paused: bool, event: bytes = b"pause") -> bool | None:
    """Pause or resume a run, by a request that is not late."""
    return await store.set_paused(run_id, paused, event, (await run_of(store, run_id)).control_requests)


async def due_of(store: Store, run_id: str) -> float | None:
    """When a run is due, if it is."""
    return next((row.due for row in await store.due_runs([HOME], NEVER, 1000) if row.id == run_id), None)


async def is_now(store: Store, time: float | None, later: float = 0) -> bool:
    """Whether the time is a reading of the store's clock from this test, plus `later`."""
    now = await store.now()
    return time is not None and now - 300 < time - later <= now + 0.001


async def tasks_of(store: Store, run_id: str = "r") -> dict[str, Task]:
    """A run's tasks, by id."""
    return {task.id: task for task in await store.tasks(run_id)}


async def claim(store: Store, *task_ids: str, holder: str = "ada", lease: float = HOUR) -> dict[str, Task]:
    """Claim these tasks, and return those that were won, by id."""
    return {task.id: task for task in await store.claim_tasks(task_ids, [HOME, WORK], holder, lease)}
