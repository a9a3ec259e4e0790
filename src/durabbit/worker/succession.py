"""Whether a history that has ended is followed by another, through continue-as-new or a retry."""

from datetime import datetime, timedelta

from msgspec import structs

from durabbit.backend import launching
from durabbit.definitions import retries, stored_policies
from durabbit.history import events as ev
from durabbit.runtime.execution import Execution
from durabbit.telemetry.logs import log


def successor(
    execution: Execution, run_id: str, declared: retries.Policy, now: datetime
) -> ev.RunStarted | None:
    """`run_id` is the successor's, and `declared` the policy on the workflow's decorator."""
    previous, ending = execution.started, execution.ending
    if isinstance(ending, ev.RunContinued):
        started = launching.first_event(previous.id, run_id, ending.workflow, ending.launch, now)
    elif isinstance(ending, ev.RunFailed) and (retry := _retry(execution, declared, now)):
        wait, state = retry
        not_before = now + timedelta(seconds=wait) if wait else None
        started = structs.replace(previous, at=now, run_id=run_id, not_before=not_before, retried=state)
    else:
        return None
    return structs.replace(
        started,
        parent=previous.parent,
        replaces=None,
        continues=execution.instance.run_id,
        numbered=execution.instance.journal.numbered,
        trace=previous.trace,
    )


def inheritance(execution: Execution, now: datetime) -> list[ev.Event]:
    """What goes back into the inbox for the successor."""
    joined = [each for each in execution.relatives.followers if each != execution.started.parent]
    unreceived = [structs.replace(event, seen=None) for event in execution.instance.mailbox.leftovers()]
    return [*(ev.RunFollowed(at=now, follower=follower) for follower in joined), *unreceived]


def _retry(
    execution: Execution, declared: retries.Policy, now: datetime
) -> tuple[float, ev.RetryState] | None:
    started, instance = execution.started, execution.instance
    if instance.cancel or (started.retry is None and declared is retries.NEVER):
        return None
    state = started.retried or ev.RetryState(first_started=(started.not_before or started.at).timestamp())
    try:
        policy = declared if started.retry is None else stored_policies.load(started.retry)
        wait = policy.next_wait(instance.error, state, now.timestamp())
    except Exception:
        log.exception("run %r is not retried, because its retry policy raised an exception", started.id)
        return None
    return None if wait is None else (wait, retries.following(state, wait))
