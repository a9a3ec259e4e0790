"""What a gateway must do. It joins a worker to programs that know nothing of durabbit.

It carries the requests of *remote* activities and brings back their replies. What those mean for an
activity's timeouts, retries and cancellation is the core's business.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from msgspec import Raw

from durabbit.history.events import Carrier
from durabbit.history.failures import Failure


@dataclass(frozen=True, kw_only=True)
class Request:
    """One attempt of a remote activity."""

    id: str
    """Names the attempt. Its reply and its cancellation carry it."""
    name: str
    args: list[Raw]
    kwargs: dict[str, Raw]
    run: str
    idempotency_key: str
    attempt: int
    seconds: float | None
    """How long its reply is waited for."""
    trace: Carrier | None


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Stopped:
    """The other side has stopped the work, or will not begin it."""

    message: str


Outcome: TypeAlias = Returned | Failure | Stopped
Reader: TypeAlias = Callable[[str], Outcome | None]
"""Reads a reply for the activity of this name. None if it ends nothing; `InvalidPayload` if it is garbled."""


class Gateway(Protocol):
    def serves(self, name: str) -> bool:
        """Whether the activity of this name is one of its remote ones."""

    def queue_of(self, name: str) -> str:
        """Where its requests go, for people to read."""

    async def request(self, request: Request) -> None:
        """Waits for a broker that is away, and returns once it has the request. An error ends the attempt."""

    async def cancel(self, request: Request, reason: str | None) -> None:
        """Waits for a broker that is away. Nobody need be listening."""

    async def catch_up(self) -> None:
        """Returns once the replies that are waiting now have been settled, or the broker has stayed away."""
