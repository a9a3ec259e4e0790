"""What an activity can learn of its attempt."""

import uuid
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from durabbit.client.client import Client
from durabbit.errors import NotFound, WrongContext
from durabbit.runtime.instance import running_instance
from durabbit.tokens import CancellationToken

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ActivityInfo:
    id: str = ""
    """The id of the run that called the activity."""
    attempt: int = 1
    idempotency_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The same on every attempt of one call, and different for any other call."""
    token: CancellationToken = field(default_factory=CancellationToken)
    state: str | None = None
    """In a machine: the state that an action enters, or that a condition or a handler finds it in."""
    command: str | None = None
    """In a machine: the command that began the pass."""
    actor: str | None = None
    status: str | None = None
    """For a machine's "status" and "error" handlers: the status that the process is taking."""
    error: str | None = None
    """For a machine's "error" handlers."""
    _payload: Callable[[], Any] = field(default=lambda: None, repr=False)
    _last_heartbeat: Callable[[], Any] = field(default=lambda: None, repr=False)
    _beat: Callable[[object], None] = field(default=lambda details: None, repr=False)
    _resources: Sequence[object] = field(default=(), repr=False)
    _client: Client | None = field(default=None, repr=False)

    @property
    def payload(self) -> Any:
        """In a machine: the payload of the command that began the pass."""
        return self._payload()

    @cached_property
    def last_heartbeat(self) -> Any:
        """The details of an earlier attempt's last heartbeat, as plain JSON values."""
        return self._last_heartbeat()

    def heartbeat(self, details: object = None) -> None:
        """Say that the attempt is making progress. Details other than None are kept for the next attempt."""
        self._beat(details)

    def resource(self, kind: Callable[..., T]) -> T:
        """What one of the app's lifespans yielded, by its type."""
        for resource in self._resources:
            if isinstance(resource, kind):  # type: ignore[arg-type]
                return resource  # type: ignore[return-value]
        yielded = ", ".join(type(each).__name__ for each in self._resources) or "nothing"
        raise NotFound(f"no @app.lifespan yielded a {kind.__name__}. This worker's yielded {yielded}.")

    @property
    def client(self) -> Client:
        """The worker's client, for async activities."""
        if self._client is None:
            raise WrongContext("this activity was called directly, so it has no worker and no client")
        return self._client


current: ContextVar[Callable[[], ActivityInfo]] = ContextVar("activity_info")


def activity_info() -> ActivityInfo:
    """An activity that is called directly, as in a unit test, gets that of a first attempt."""
    if running_instance():
        raise WrongContext("activity_info works only in an activity. A workflow has workflow_info().")
    return current.get(ActivityInfo)()
