"""Reads a process from its history."""

import contextlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec

from durabbit import extension
from durabbit.errors import NotFound, UnreadableData
from durabbit.extension import Connection, Finding, StoredRun
from durabbit.extension import events as ev
from durabbit.machines import offers
from durabbit.machines.code import MachineCode
from durabbit.machines.process_state import ENDED, ProcessState
from durabbit.values import ProcessStatus, Status

D = TypeVar("D")

_CLOSED = {Status.COMPLETED: ProcessStatus.FINALIZED, Status.CANCELLED: ProcessStatus.CANCELLED}


@dataclass(frozen=True)
class Subprocess(Generic[D]):
    """The state, status and data of one subprocess."""

    state: str
    status: ProcessStatus
    data: D


@dataclass(frozen=True)
class Snapshot(Generic[D]):
    """What a process has persisted, as `Process.snapshot` returns it.

    `state` is the state that it last entered, and `data` is its data there. `commands` are those that the
    process or a subprocess offers to at least some actor. `errors` are those of the latest failed passes,
    oldest first. `deadlines` are the times at which the state's timers are due. Each of `subprocesses` has a
    `state`, a `status` and `data`.
    """

    state: str
    status: ProcessStatus
    data: D
    commands: list[str]
    """On offer to at least some actor, by the process or a subprocess."""
    errors: list[str]
    """Of the latest failed passes, oldest first."""
    deadlines: list[datetime]
    subprocesses: list[Subprocess[D]]


async def take(connection: Connection, run: StoredRun, code: MachineCode) -> Snapshot[Any]:
    """Read a run's snapshot."""
    process_state, _ = await read(connection, run)
    decode, root = code.read, process_state.root
    initial = process_state.definition.initial or code.definition.initial
    is_open = root.status not in ENDED
    return Snapshot(
        state=root.state or initial,
        status=root.status,
        data=decode(root.data),
        commands=offers.commands(offers.on_offer(process_state)),
        errors=process_state.errors,
        deadlines=sorted(root.deadlines.values()) if is_open else [],
        subprocesses=[
            Subprocess(branch.state or branch.fork.target, branch.status, decode(branch.data))
            for branch in process_state.branches.values()
            if is_open and branch.fork
        ],
    )


async def failed_passes(connection: Connection, run: StoredRun) -> list[Finding]:
    """The finding of an open process that rests after a failed pass, or has a subprocess that does."""
    with contextlib.suppress(NotFound, UnreadableData):  # It is no process, or has a finding for that.
        process_state, _ = await read(connection, run, at_once=True)
        for branch in process_state.branches.values():
            if branch.status is ProcessStatus.ERROR and process_state.root.status not in ENDED:
                state = branch.state or (
                    branch.fork.target if branch.fork else process_state.definition.initial
                )
                error = "".join(process_state.errors[-1:])
                return [extension.failed_pass(state, error, is_subprocess=branch.fork is not None)]
    return []


async def read(connection: Connection, run: StoredRun, *, at_once: bool = False) -> tuple[ProcessState, bool]:
    """The process state, and whether all of it rests with nothing on its way."""
    run, events, has_inbox = await extension.read_run(connection, run, at_once=at_once)
    try:
        process_state = ProcessState.from_history(events)
    except msgspec.MsgspecError:  # A plain workflow may have an argument with the state's name.
        raise _no_process(run) from None
    if not process_state.definition.initial and any(isinstance(each, ev.RunEntered) for each in events):
        raise _no_process(run)
    if run.outcome is not None:
        process_state.root.status = _CLOSED.get(Status(run.status), ProcessStatus.TERMINATED)
    asked = sum(isinstance(each, ev.UpdateRequested) - isinstance(each, ev.UpdateEnded) for each in events)
    return process_state, not (asked or has_inbox) and len(offers.at_rest(process_state)) == len(
        process_state.branches
    )


def _no_process(run: StoredRun) -> NotFound:
    return NotFound(f"run {run.id!r} is no process: {run.workflow!r} is a workflow, not a state machine")
