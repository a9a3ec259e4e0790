"""A client's handle on a machine's process."""

import asyncio
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw

from durabbit import extension
from durabbit.errors import (
    CommandRefused,
    InvalidPayload,
    ProcessClosed,
    ProcessExecutionError,
    RemoteError,
    RunClosed,
    UpdateRejected,
)
from durabbit.extension import (
    POLL_SECONDS,
    ByName,
    Codec,
    Finding,
    Run,
    StartRequest,
    StoredRun,
    SyncRun,
    blocking,
    checked_key,
    failures,
)
from durabbit.extension import events as ev
from durabbit.machines import offers, protocol, snapshots
from durabbit.machines.code import NO_CODE, MachineCode
from durabbit.machines.definition import spelled
from durabbit.machines.pass_tokens import LinkedToken
from durabbit.machines.process_state import STATE_ARGUMENT, Declined
from durabbit.machines.protocol import ProcessRequest, ProcessResponse, Setback
from durabbit.machines.snapshots import Snapshot
from durabbit.values import Status, identifier

D = TypeVar("D")

_PAYLOAD: Codec[Any] = Codec(ByName, "the command's payload")


class Process(Run[D], Generic[D]):
    """A client's handle on a machine's process, as `client.start` and `client.get` return it.

    It always means the latest run with its id, since reviving a process makes a new run.
    """

    def __init__(self, run: Run[D], code: MachineCode = NO_CODE) -> None:
        super().__init__(
            run._connection_, run._waiting_, run._coding_, run.id, run._result_, None, run.created
        )
        self._code = code.under(run._coding_)

    def __repr__(self) -> str:
        return f"<Process {self.id!r}>"

    async def snapshot(self) -> Snapshot[D]:
        """Return what the process has persisted. It needs no worker."""
        return await snapshots.take(self._connection_, await self._locate_(), self._code)

    async def diagnose(self) -> list[Finding]:
        """Why the process is not moving, such as after a failed pass, and the antipatterns in its history."""
        return [
            *await snapshots.failed_passes(self._connection_, await self._locate_()),
            *await super().diagnose(),
        ]

    async def command(
        self,
        name: str,
        payload: object = None,
        *,
        actor: str | None = None,
        token: object = None,
        key: str | None = None,
        wait: bool = True,
    ) -> None:
        """Give the process a command, and return when it rests.

        The command waits its turn behind the pass in progress. It raises `CommandRefused` if it is not on
        offer to this `actor` or its payload does not fit, and `ProcessExecutionError` if its pass fails.
        `token` is a token or a source, which cancels this pass. A command that is repeated with the same
        `key` takes effect once. With `wait=False` the call returns once the command is committed.
        """
        try:
            raw = _PAYLOAD.encode(payload, self._coding_)
        except InvalidPayload as error:
            raise CommandRefused(f"run {self.id!r}: {error}") from None
        actor = None if actor is None else identifier(actor, "an actor's name")
        request = ProcessRequest("command", identifier(name, "a command's name"), raw, actor)
        if _PAYLOAD.holds_instance(payload, self._coding_):
            request.classes = self._code.payload_classes(request.name)
        run = await self._locate_()
        if not wait:
            await self._refuse_early(run, request, may_be_a_repeat=key is not None)
        await self._ask(run, request, token, key, wait=wait)

    async def request_break(self) -> None:
        """Have the process rest at its next checkpoint, short of any automatic transition."""
        await self.signal(protocol.BREAK)

    async def proceed(self, *, token: object = None, key: str | None = None) -> None:
        """Go on from the current state's checkpoint, and return when the process rests.

        A closed process is revived first. `token` and `key` are as for `command`.
        """
        await self._ask_reviving(ProcessRequest("proceed"), token, key)

    async def set_state(
        self, name: str, *, run_actions: bool = True, token: object = None, key: str | None = None
    ) -> None:
        """Enter a state by hand, go on from there, and return when the process rests.

        A closed process is revived first. With `run_actions=False` the state's actions are left out. `token`
        and `key` are as for `command`.
        """
        request = ProcessRequest("set_state", identifier(name, "a state's name"), run_actions=run_actions)
        await self._ask_reviving(request, token, key)

    async def migrate(self, states: Mapping[str, str] | None = None) -> None:
        """Move the process to the definition that the worker has now.

        `states` maps the old names of states to new ones. It raises `CommandRefused` if the process does not
        fit that definition.
        """
        renamed = {
            identifier(old, "a state's name"): identifier(new, "a state's name")
            for old, new in (states or {}).items()
        }
        await self._ask(await self._locate_(), ProcessRequest("migrate", states=renamed))

    async def _refuse_early(self, run: StoredRun, request: ProcessRequest, *, may_be_a_repeat: bool) -> None:
        """For a caller that will not hear the verdict."""
        process_state, settled = await snapshots.read(self._connection_, run)
        commands = process_state.definition.commands
        unknown = process_state.definition.initial and spelled(request.name, commands) not in commands
        if unknown or (settled and not may_be_a_repeat):
            verdict = offers.consider(process_state, self._code, request)
            if isinstance(verdict, Declined):
                raise CommandRefused(f"run {self.id!r}: {verdict.reason}")

    async def _ask_reviving(self, request: ProcessRequest, source: object, key: str | None) -> None:
        run = await self._locate_()
        try:  # Also if it is closed, since it may hold the answer to a call with this key.
            return await self._ask(run, request, source, key)
        except ProcessClosed:
            was_open, run = run.outcome is None, await self._locate_()
            if was_open and run.status not in (Status.COMPLETED, Status.FAILED):
                raise  # Someone has stopped it since this call began, and that stands.
        return await self._ask(await self._revived(run, request.name), request, source, key)

    async def _revived(self, run: StoredRun, state: str) -> StoredRun:
        if run.outcome is None:
            return run
        process_state, _ = await snapshots.read(self._connection_, run)
        definition = process_state.definition
        if state and definition.initial and spelled(state, definition.states) not in definition.states:
            raise CommandRefused(f"run {self.id!r}: {definition.no_such_state(state)}")
        process_state.revive()
        return await extension.start_again(
            self._connection_, run, {STATE_ARGUMENT: Raw(ev.encode(process_state))}
        )

    async def _ask(
        self,
        run: StoredRun,
        request: ProcessRequest,
        source: object = None,
        key: str | None = None,
        *,
        wait: bool = True,
    ) -> None:
        key = checked_key(key) or uuid.uuid4().hex
        linked = None if source is None else LinkedToken(source, self.id, run.run_id, key)
        request.token = linked.as_it_is() if linked else None
        event = self._event_of(request, key)
        event.unattended = not wait
        if linked:
            self._connection_.background.spawn_for_caller(
                linked.relay(self._connection_, partial(self._answer_to_, event, run))
            )
        try:
            if not wait:
                await extension.post(self._connection_, run, event, event.key)
                return
            answer = self._value_of_(await self._answer_to_(event, run), "the request")
        except UpdateRejected:
            raise CommandRefused(
                f"run {self.id!r} has not begun, or {run.workflow!r} is no state machine. On offer: nothing."
            ) from None
        except RunClosed:
            raise ProcessClosed(
                f"run {self.id!r} has ended. On offer: nothing. Revive it with set_state or proceed."
            ) from None
        response = msgspec.json.decode(answer, type=ProcessResponse)
        if response.refusal:
            raise CommandRefused(f"run {self.id!r}: {response.refusal}")
        if setback := response.setback:
            message = f"run {self.id!r} is in status {response.status}: {setback.text}"
            raise ProcessExecutionError(message, response.status) from self._cause_of(setback)

    def _cause_of(self, setback: Setback) -> BaseException:
        failure = setback.failure
        if failure.type == asyncio.CancelledError.__name__:
            return asyncio.CancelledError(*filter(None, [failure.message]))
        if setback.activity is None:
            return RemoteError(setback.summary, failure.type, failure.message, failure.traceback)
        raises = self._code.raises_of(setback.activity)
        return failures.error_of(failure, setback.activity, setback.attempts, raises, self._coding_)

    async def _start_(self, request: StartRequest, source: object, delay: float | None) -> None:
        """Commit the process's start. `source` fires the token of its first pass."""
        connection, started = self._connection_, request.started
        if source is None:
            await extension.start(connection, request, extension.current_trace())
            return
        linked = LinkedToken(source, self.id, started.run_id, key=started.run_id)
        with ExitStack() as unless_started:
            unless_started.callback(linked.unlink)
            started.origin = started.first_start  # The token is no part of the request.
            started.kwargs = {"token": Raw(ev.encode(linked.as_it_is()))}
            await extension.start(connection, request, extension.current_trace())
            if request.joined is None:
                unless_started.pop_all()
                pass_ends = partial(self._first_pass_ends, started.run_id, delay)
                connection.background.spawn_for_caller(linked.relay(connection, pass_ends))

    async def _first_pass_ends(self, run_id: str, delay: float | None) -> None:
        run = await extension.locate(self._connection_.retrying, self.id, run_id)
        # A process that has not begun refuses every request.
        while (await self._answer_to_(self._event_of(ProcessRequest("wait"), None), run)).refused:
            await asyncio.sleep(delay or POLL_SECONDS)

    def _event_of(self, request: ProcessRequest, key: str | None) -> ev.UpdateRequested:
        return self._update_event_(protocol.REQUEST, Raw(ev.encode(request)), key)


class SyncProcess(SyncRun[D], Generic[D]):
    """A `Process` whose calls block."""

    def snapshot(self) -> Snapshot[D]:
        """Return what the process has persisted. It needs no worker."""
        return self._call(Process[D].snapshot)

    diagnose = blocking(Process.diagnose)
    command = blocking(Process.command)
    request_break = blocking(Process.request_break)
    proceed = blocking(Process.proceed)
    set_state = blocking(Process.set_state)
    migrate = blocking(Process.migrate)


Process._sync_class_ = SyncProcess
