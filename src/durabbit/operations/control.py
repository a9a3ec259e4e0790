"""Changes to a run from outside its code. Each is committed first, and only then told to anyone."""

import contextlib
from collections.abc import Sequence

import msgspec
from msgspec import Raw

from durabbit.connection import routes, task_specs
from durabbit.connection.connection import Connection
from durabbit.connection.messages import CancelTask, TaskReady
from durabbit.connection.routes import Route
from durabbit.errors import NotStalled, RunClosed, RunFull
from durabbit.history import ciphertext, limits
from durabbit.history import events as ev
from durabbit.history.payloads import references
from durabbit.operations import large_values, reads
from durabbit.ports.store import INBOX, CancelRequest, LargeValue, NewTask, Post, StoredRun, Termination
from durabbit.runtime import arguments
from durabbit.telemetry import metrics, names, spans

_SHORTEST_PAUSE = 0.002
_LONGEST_PAUSE = 0.1


async def post(
    connection: Connection,
    run: StoredRun,
    event: ev.Event,
    key: str | None = None,
    reply: bytes | None = None,
    *,
    source: str | None = None,
) -> bool:
    """Add an event to the run's inbox. Returns False if the run has had a post with this key.

    `source` is the run id of the run that has the large values to which it refers.
    """
    bounded = isinstance(event, ev.SignalReceived | ev.UpdateRequested)
    # A start's signal can go on to the next run, and an update's sender hears what became of it.
    needs_receiver = isinstance(event, ev.SignalReceived) and event.joined is None
    body, trace, pause = ev.encode(event), getattr(event, "trace", None), _SHORTEST_PAUSE
    values: list[LargeValue] = []
    if len(body) >= references.THRESHOLD or body.find(references.MARK) >= 0:
        body, values = await _packed(connection, run, body, source)
    while True:
        entry = Post(run.run_id, body, connection.after_grace(), key, bounded, reply, needs_receiver, values)
        match await connection.post(entry, run, trace):
            case "sealed":
                await connection.wait_out_seal(run.id, pause := min(2 * pause, _LONGEST_PAUSE))
            case "closed":
                raise RunClosed(f"run {run.id!r} has ended, so it takes no more messages")
            case "full":
                raise full(run)
            case answer:
                return answer == "posted"


def full(run: StoredRun) -> RunFull:
    """The error for a post to a run that is at its capacity."""
    return RunFull(
        f"run {run.id!r} has reached its limit of {limits.MAX_UNRECEIVED_SIGNALS} unreceived signals, "
        f"{limits.MAX_UNRECEIVED_BYTES >> 20} MiB of them, or {limits.MAX_EVENTS} events, so this message "
        "was not stored. Send it again once the workflow has received some, or has continued as new."
    )


async def _packed(
    connection: Connection, run: StoredRun, body: bytes, source: str | None
) -> tuple[bytes, list[LargeValue]]:
    """A run that only the first release has stepped keeps getting what that can read."""
    is_old = await reads.is_of_first_release(connection, run)
    packer = large_values.Packer(connection, [source] if source else [])
    body = await packer.event(body, INBOX, whole_up_to=large_values.FIRST_RELEASE_BYTES if is_old else 0)
    return body, packer.values


async def lasting_keys(
    connection: Connection, run: StoredRun, events: Sequence[ev.Event]
) -> dict[str, bytes | None]:
    """The keys of the run's messages that hold in its reset or revival, which has these events."""
    stored = await connection.store.keys(run.run_id)
    # An update that was never answered, and does not come again, may be sent anew.
    keys = {
        key: reply
        for key, reply in stored.items()
        if key.startswith(("signal/", "token/")) or (key.startswith("update/") and reply)
    }
    ended = {event.key for event in events if isinstance(event, ev.UpdateEnded)}
    unanswered = {event.key for event in events if isinstance(event, ev.UpdateRequested)} - ended
    return keys | dict.fromkeys(sorted(unanswered))


def signal_key(name: str, key: str | None) -> str | None:
    """The key under which a signal with the sender's key is posted."""
    return None if key is None else f"signal/{name}/{key}"


async def has_had_signal(connection: Connection, run: StoredRun, name: str, key: str) -> bool:
    """Whether a signal with this name and key would be dropped as a repeat."""
    return signal_key(name, key) in await connection.store.keys(run.run_id)


def update_key(name: str, key: str) -> str:
    """The key under which an update is posted, and its answer is kept."""
    return f"update/{name}/{key}"


async def signal(
    connection: Connection,
    run: StoredRun,
    name: str,
    value: Raw,
    key: str | None,
    parent: ev.Carrier | None,
    *,
    layout: str | None,
    source: str | None = None,
) -> None:
    """Send the run a signal. `source` is as for `post`."""
    span = spans.begin(f"signal {name}", parent, {names.ID: run.id})
    event = ev.SignalReceived(
        at=connection.now(), name=name, value=value, trace=spans.carrier_of(span), layout=layout
    )
    try:
        await post(connection, run, event, signal_key(name, key), source=source)
    finally:
        spans.end(span)


async def fire_token(
    connection: Connection, run: StoredRun, signal: str, token: ev.PassToken, parent: ev.Carrier | None
) -> None:
    """Tell a process, and those of its running activities that have the token. Later ones ask the store."""
    span = spans.begin("fire token", parent, {names.ID: run.id, names.REASON: token.reason})
    spans.end(span)
    value, trace = ev.encode(token), spans.carrier_of(span)
    event = ev.SignalReceived(at=connection.now(), name=signal, value=Raw(value), trace=trace)

    async def post_and_tell() -> None:
        await post(connection, run, event, _token_key(token), value)
        for task in await connection.store.tasks(run.run_id):
            if task.holder and (held := task_specs.read_spec(task.body).pass_token) and held.key == token.key:
                connection.notifier.send(
                    task.holder, CancelTask(task.id, token.reason, trace, token_only=True), trace
                )

    await connection.shield(post_and_tell())


async def token_now(connection: Connection, run_id: str, token: ev.PassToken) -> ev.PassToken:
    """The token of a machine's pass, fired if the store has its firing."""
    stored = None if token.fired else await connection.store.reply(run_id, _token_key(token))
    ciphertext.check(stored or b"", "the token of a pass")
    return msgspec.json.decode(stored, type=ev.PassToken) if stored else token


def _token_key(token: ev.PassToken) -> str:
    return f"token/{token.key}"


async def cancel(
    connection: Connection, run: StoredRun, reason: str | None, parent: ev.Carrier | None
) -> None:
    """Ask the run to cancel its root scope, and end a pause. A closed run is left alone."""
    if run.cancel is not None:  # The store ends a pause only for the first.
        await _set_paused(connection, run, False)
    if run.outcome is not None or run.cancel is not None:
        return
    span = spans.begin(f"cancel {run.workflow}", parent, {names.ID: run.id, names.REASON: reason})
    event = ev.CancelRequested(at=connection.now(), reason=reason, trace=spans.carrier_of(span))

    async def request_and_tell() -> None:
        request = CancelRequest(run.run_id, ev.encode(event), connection.after_grace())
        if changed := await connection.request_cancel(request):
            connection.notifier.tell_cancelled(changed, None, reason, event.trace, event.at)
            connection.notifier.wake(run.run_id, run.route, event.trace, run.worker, run.priority)

    try:
        await connection.shield(request_and_tell())
    finally:
        spans.end(span)


async def terminate(
    connection: Connection, run: StoredRun, reason: str | None, parent: ev.Carrier | None
) -> None:
    """Close the run as terminated, with no cleanup."""
    span = spans.begin(f"terminate {run.workflow}", parent, {names.ID: run.id, names.REASON: reason})
    event = ev.RunTerminated(at=connection.now(), reason=reason)
    try:
        await close(connection, run, event, reason or "terminated", spans.carrier_of(span))
    finally:
        spans.end(span)


def close_task_of(connection: Connection, run: StoredRun) -> tuple[str, task_specs.TaskSpec]:
    """The id and spec of the task that tells the relatives of a run that is closed without its code."""
    return task_specs.task_id(run.run_id, "terminated"), task_specs.TaskSpec(
        version=1, id=run.id, home=run.route, issued=connection.clock.now(), job=task_specs.CloseTask()
    )


def close_task(connection: Connection, run: StoredRun) -> NewTask:
    """That task, as it is stored."""
    task_id, spec = close_task_of(connection, run)
    return NewTask(
        id=task_id, route=run.route, body=ev.encode(spec), due=connection.after_grace(), system=True
    )


async def close(
    connection: Connection, run: StoredRun, event: ev.Outcome, reason: str, trace: ev.Carrier | None
) -> None:
    """Close a run without its code. Its running activities are told the reason."""
    task, outcome = close_task(connection, run), ev.encode(event)

    async def close_and_tell() -> None:
        if changed := await connection.terminate(Termination(run.run_id, event.status, outcome, task)):
            connection.notifier.tell_cancelled(changed, None, reason, trace, event.at)
            own = {names.APP: connection.app, names.WORKFLOW: run.workflow}
            metrics.runs.add(1, own | {names.OUTCOME: str(event.status)})
            connection.notifier.tell_closed(changed, run.run_id, outcome)
            connection.notifier.dispatch(TaskReady(task.id, run.route), trace)

    await connection.shield(close_and_tell())


def check_acceptable(run: StoredRun) -> None:
    """Raise `NotStalled` unless the run is stalled over arguments that differ on replay."""
    if run.outcome is not None or not arguments.is_their_stall(run.stall):
        raise NotStalled(
            f"run {run.id!r} is {run.status}, and not held up by a difference in arguments, "
            "so there is nothing to accept. `durabbit diagnose` says what it waits for."
        )


async def accept_arguments(
    connection: Connection, run: StoredRun, reason: str | None, key: str | None = None
) -> None:
    """End such a stall. Requests with one key take effect once."""
    check_acceptable(run)
    with contextlib.suppress(RunClosed):
        await post(connection, run, ev.ArgumentsAccepted(at=connection.now(), reason=reason), key)


async def set_paused(connection: Connection, run: StoredRun, paused: bool) -> None:
    """Pause or resume the run."""
    if not await _set_paused(connection, run, paused):
        raise RunClosed(f"run {run.id!r} has ended, so it cannot be {'paused' if paused else 'resumed'}")


async def _set_paused(connection: Connection, run: StoredRun, paused: bool) -> bool:
    """Returns False if the run is closed. The store refuses a try that lands after a later request."""
    while run.outcome is None:
        if await try_to_set_paused(connection, run, paused):
            return True
        run = await reads.locate(connection, run.id, run.run_id)
    return False


async def try_to_set_paused(connection: Connection, run: StoredRun, paused: bool) -> bool:
    """Pause or resume the run, unless it has closed or had another request since this row was read."""
    return await connection.shield(_set_paused_and_tell(connection, run, paused))


async def _set_paused_and_tell(connection: Connection, run: StoredRun, paused: bool) -> bool:
    event = (ev.RunPaused if paused else ev.RunResumed)(at=connection.now())
    changed = await connection.store.set_paused(run.run_id, paused, ev.encode(event), run.control_requests)
    if not paused and (changed or run.stall):  # To resume a stalled run has it tried at once.
        connection.notifier.wake(run.run_id, run.route, worker=run.worker, priority=run.priority)
    if changed and not paused:
        for task in await connection.store.tasks(run.run_id):
            if task.holder is None and Route.parse(task.route).kind != routes.DEFERRED:
                connection.notifier.publish(TaskReady(task.id, task.route))
    return changed is not None
