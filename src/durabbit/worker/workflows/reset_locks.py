"""Holds back a run that was reset into a lock's block, until it has that lock again.

The copied history says that the code holds the lock, but the store has freed it. So the run is fed nothing,
not even its `run_reset`, while it asks for each such lock in the order in which its code did.

Tasks that ran side by side may have held locks of which neither lay within the other. To keep one of those
while it waits for the other could make a deadlock that the code never had. So the run gives it up, and asks
again later. It first waits as long as it has taken so far, so that it outlasts any line in the end.
"""

import math
from collections.abc import Sequence

from durabbit.connection import task_specs
from durabbit.connection.connection import Connection
from durabbit.history import events as ev
from durabbit.operations import control
from durabbit.ports.locks import LockChanges
from durabbit.ports.store import Loaded
from durabbit.worker.workflows import lock_changes
from durabbit.worker.workflows.cached_run import CachedRun
from durabbit.worker.workflows.deferrals import Deferrals, step_after

_SHORTEST_PAUSE = 1.0


async def hold_back(
    connection: Connection, deferrals: Deferrals, run: CachedRun, loaded: Loaded, arrivals: Sequence[ev.Event]
) -> bool:
    """Put the run off if its reset has yet to be fed and it lacks a lock, and say whether it did."""
    assert run.execution and run.execution.instance.locks
    started, locks, stored = run.execution.started, run.execution.instance.locks, loaded.run
    if not (arrivals and isinstance(arrivals[0], ev.RunReset)):
        return False
    known = {each.id: each for each in await connection.store.lock_requests(stored.run_id)}
    wanted = [(each, known.get(task_specs.task_id(stored.run_id, each.number))) for each in locks.held]
    if not (lacking := [(event, each) for event, each in wanted if each is None or each.granted is None]):
        return False
    event, request = next((each for each in lacking if each[1]), lacking[0])
    times_out = started.deadline.timestamp() if started.deadline and not started.cron else math.inf
    if times_out <= loaded.now:
        await control.close(connection, stored, ev.RunTimedOut(at=ev.moment(loaded.now)), "timed out", None)
        return True
    step = step_after(stored)
    if request is None:
        new = lock_changes.new_request(started, event, stored.run_id, stored.route)
        step.locks = LockChanges(connection.app, connection.after_grace(), [new])
    elif loaded.now - request.asked >= max(request.asked - arrivals[0].at.timestamp(), _SHORTEST_PAUSE):
        # A second grant could not add its task while that of the first is there.
        kept = {task.id for task in await connection.store.tasks(stored.run_id)}
        kept |= {task_specs.task_id(stored.run_id, number) for number in event.within}
        if given_up := [(id, each.name) for id, each in known.items() if each.granted and id not in kept]:
            step.locks = LockChanges(connection.app, connection.after_grace(), released=given_up)
    # The grant wakes it. This is for one that comes during this step, and whose message is lost.
    pause = _SHORTEST_PAUSE + (max(loaded.now - request.asked, 0) / 10 if request else 0)
    await deferrals.snooze(run, step, min(loaded.now + pause, times_out))
    return True
