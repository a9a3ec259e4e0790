"""The stored bodies of tasks and of workers' registrations."""

from typing import TypeAlias

import msgspec
from msgspec import Struct

from durabbit.errors import ConfigurationError
from durabbit.history import events as ev
from durabbit.history.chunks import ItemEnd
from durabbit.history.relatives import Relatives

VERSION = 1


class WindUp(Struct, tag_field="kind", tag="wind_up", omit_defaults=True):
    """Tell a run's relatives that its history has ended. With no `relatives`, read them from the store."""

    relatives: Relatives | None = None
    outcome: ev.AnyOutcome | None = None


Job: TypeAlias = ev.ActivityScheduled | ev.ChildScheduled | ev.SignalSent | ev.CancelSent | WindUp


class Ticket(Struct, kw_only=True, omit_defaults=True):
    """All that a worker needs to carry out a task, without its run's history."""

    version: int
    id: str
    home: str
    """The route of its run."""
    issued: float
    job: Job
    trace: ev.Carrier | None = None

    @property
    def occasion(self) -> ev.Occasion | None:
        return self.job.occasion if isinstance(self.job, ev.ActivityScheduled) else None

    @property
    def pass_token(self) -> ev.PassToken | None:
        return occasion.token if (occasion := self.occasion) else None


class ItemProgress(Struct, omit_defaults=True):
    end: ItemEnd | None = None
    retry: ev.RetryState = ev.RetryState()
    retry_at: float = 0.0
    heartbeat: bytes | None = None


class Progress(Struct, omit_defaults=True):
    """How far a task's attempts have come."""

    retry: ev.RetryState = ev.RetryState()
    last_error: str | None = None
    items: list[ItemProgress] = []
    """For a chunk."""


class Choice(Struct, omit_defaults=True):
    """Which of the runs with one id an errand has turned to. It is kept as the task's heartbeat."""

    run_id: str
    joins: bool = False
    """For the start of a child: whether it joins that run, in place of following it with a new one."""


class WorkerInfo(Struct):
    host: str
    pid: int
    routes: list[str]
    started: float
    seen: float
    slots: int
    busy: int
    version: str


_decode_ticket = msgspec.json.Decoder(Ticket).decode


def task_id(run_id: str, number: int | str) -> str:
    return f"{run_id}:{number}"


def read_ticket(body: bytes) -> Ticket:
    try:
        ticket = _decode_ticket(body)
    except msgspec.MsgspecError as error:
        raise ConfigurationError(f"a task cannot be read ({error}). Upgrade this process.") from None
    if ticket.version > VERSION:
        raise ConfigurationError(f"a task has the newer format {ticket.version}. Upgrade this process.")
    return ticket


def read_progress(body: bytes | None) -> Progress:
    return Progress() if body is None else msgspec.json.decode(body, type=Progress)


def read_choice(body: bytes | None) -> Choice | None:
    return None if body is None else msgspec.json.decode(body, type=Choice)


def read_worker(body: bytes) -> WorkerInfo:
    return msgspec.json.decode(body, type=WorkerInfo)
