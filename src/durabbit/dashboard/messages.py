"""The forms and the answers of what a person sends to a run: signals, updates and a machine's requests."""

import asyncio
import contextlib
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any

import msgspec
from msgspec import Raw

from durabbit.client import interfaces
from durabbit.client.run import Run
from durabbit.connection.connection import Connection
from durabbit.connection.messages import Answer
from durabbit.dashboard import forms, processes
from durabbit.dashboard.forms import Control
from durabbit.definitions.interfaces import Kind
from durabbit.errors import (
    ConfigurationError,
    HandlerFailed,
    InvalidPayload,
    NotFound,
    ProcessExecutionError,
    RunClosed,
)
from durabbit.history import ciphertext, stored
from durabbit.history import events as ev
from durabbit.history.payloads.value_types import ANY, ValueType
from durabbit.machines import protocol
from durabbit.machines.handle import Process
from durabbit.machines.process_state import STATE_ARGUMENT
from durabbit.operations import control, reads, taken_ids
from durabbit.ports.store import StoredRun

ANSWER_SECONDS = 3
"""How long a form waits for its answer. After that, the run's page does."""

_read_answer = msgspec.json.Decoder(Answer).decode


class Doubtful(ConfigurationError):
    """A message was not sent, since it seems wrong. Its sender may know better."""


@dataclass(frozen=True)
class Composer:
    """The form of one message."""

    name: str
    """Empty until one is chosen."""
    type: ValueType | None
    """None if it is not known."""
    as_json: bool
    source: str | None = None
    """Who has said what the run takes: "worker" or "published"."""
    names: Mapping[str, bool] = field(default_factory=dict)
    """Those that can be chosen, each with whether the run waits for it now."""

    @property
    def control(self) -> Control:
        return Control("value", "Value", self.type or ANY, as_json=self.as_json or self.type is None)

    def value(self, form: Mapping[str, str], zone: tzinfo) -> Raw:
        """The JSON of what has been typed."""
        if self.type is None and not self.as_json:
            raise ConfigurationError(f"the type of {self.name!r} is no longer known. Give its value as JSON.")
        return forms.read([self.control], form, zone)["Value"]


async def composer(run: Run[Any], kind: Kind, name: str, *, as_json: bool) -> Composer:
    """The form for a signal or an update."""
    known = await interfaces.of_run(run._connection_, run._waiting_, await run._locate_())
    types, report = known.messages(kind), known.report
    awaited = (report.signals if kind == "signal" else report.updates) if report else []
    names = {each: each in awaited for each in sorted(types, key=lambda each: (each not in awaited, each))}
    source = "worker" if report else "published" if known.published else None
    return Composer(name, types.get(name), as_json, source, names)


async def command_composer(run: Run[Any], name: str, transition: str, *, as_json: bool) -> Composer:
    """The form for a machine's command. `transition` is the key of one that declares its payload."""
    if not transition:
        return Composer(name, ValueType("null", "null", nullable=True), as_json)
    interface = await interfaces.published(run._connection_, (await run._locate_()).workflow)
    return Composer(name, interface.commands.get(transition) if interface else None, as_json)


async def check(run: Run[Any], kind: Kind, name: str, value: Raw) -> None:
    """Raise `Doubtful` unless the run is known to take this message."""
    try:
        doubt = await run._check_(kind, name, value)
    except (NotFound, InvalidPayload) as error:
        raise Doubtful(str(error)) from None
    if doubt and kind == "signal":  # An update's sender hears what becomes of it.
        raise Doubtful(doubt)


async def check_command(run: Run[Any], name: str, transition: str, value: Raw) -> None:
    """Raise `Doubtful` for a payload with a plain fault. A process would take one with a mistyped key."""
    type = (await command_composer(run, name, transition, as_json=True)).type
    if type and (misfit := type.misfit(msgspec.json.decode(value))):
        raise Doubtful(f"the payload does not fit its annotation: {misfit}")


async def update(run: Run[Any], name: str, value: Raw, key: str) -> str:
    """Send an update. Returns the key of its answer, and raises a refusal."""
    answer = control.update_key(name, key)
    return await _await_briefly(run, run.update(name, value, key=key), answer)


async def request(run: Run[Any], action: str, form: Mapping[str, str], value: Raw, key: str) -> str:
    """Ask something of a machine's process, as `update` does."""
    await _check_is_same_process(run._connection_, await run._locate_())
    process = Process(run)
    if action == "command":
        actor = form.get("actor", "").strip() or None
        call = process.command(form.get("name", ""), value, actor=actor, key=key)
    elif action == "proceed":
        call = process.proceed(key=key)
    else:
        call = process.set_state(form.get("state", ""), run_actions="skip_actions" not in form, key=key)
    return await _await_briefly(process, call, control.update_key(protocol.REQUEST, key))


async def _check_is_same_process(connection: Connection, shown: StoredRun) -> None:
    """A `Process` means the latest run with its id, which must be the one on the page or its revival."""
    latest = await reads.locate(connection, shown.id, None)
    if latest.run_id == shown.run_id:
        return
    started = await taken_ids.opening(connection, latest, 0)
    if not (latest.generation == shown.generation + 1 and started and STATE_ARGUMENT in started.kwargs):
        raise RunClosed(f"run {shown.id!r} has ended, and a later run has its id")


async def _await_briefly(run: Run[Any], call: Awaitable[object], key: str) -> str:
    """Wait for the call's answer for a moment, but for as long as it takes to store the message."""
    sending = asyncio.ensure_future(call)
    try:
        while not (await asyncio.wait([sending], timeout=ANSWER_SECONDS))[0]:
            if key in await run._connection_.store.keys((await run._locate_()).run_id):
                return key
        with contextlib.suppress(HandlerFailed, ProcessExecutionError):  # Its answer tells of these.
            sending.result()
        return key
    finally:
        sending.cancel()


@dataclass(frozen=True)
class Reply:
    """What has become of an update or a machine's request."""

    subject: str
    state: str
    """"open", "unanswered", "completed", "refused" or "failed"."""
    problem: str = ""
    result: Raw | None = None


async def reply(connection: Connection, run: StoredRun, key: str) -> Reply:
    """Read the answer that is kept under this key. Since a link gives that, none of its text is shown."""
    is_request = key.startswith(control.update_key(protocol.REQUEST, ""))
    subject = "request" if is_request else "update"
    body = await connection.store.reply(run.run_id, key) if key.startswith("update/") else None
    if body is None:
        return Reply(subject, "unanswered" if run.outcome else "open")
    ciphertext.check(body, f"the answer to the {subject}")
    answer = stored.read(_read_answer, body, f"the answer to the {subject}")
    value = answer.payload if answer.large == ev.NULL else answer.large
    if (failure := answer.failure) and answer.large == ev.NULL:
        if answer.refused:
            return Reply(subject, "refused", failure.message)
        return Reply(subject, "failed", f"{failure.type}: {failure.message}")
    if is_request:
        ended = ev.UpdateEnded(at=connection.now(), name=protocol.REQUEST, key=key, result=value)
        return Reply(subject, *processes.update_outcome(ended))
    return Reply(subject, "completed", result=None if value == ev.NULL else value)
