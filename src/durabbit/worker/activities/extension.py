"""What a feature may add to the attempts of its activities. State machines use it for their actions."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from durabbit.connection.task_specs import TaskSpec
from durabbit.history.payloads import Codec
from durabbit.tokens import CancellationToken


class Extension(Protocol):
    """A feature's part in one claim of a task."""

    @property
    def token(self) -> CancellationToken | None:
        """A token that fires the attempt's own, and leaves the attempt running.

        An attempt that then raises, and may have seen its token, is not retried.
        """

    async def refresh(self) -> None:
        """Read the token from the store. Called before the attempt, and whenever the lease is renewed."""

    async def before_outcome(self) -> None:
        """Store whatever the attempt's outcome must not overtake."""

    def facts(self) -> dict[str, Any]:
        """Values for the public fields of `ActivityInfo`."""

    @property
    def payload_codec(self) -> Codec[Any]:
        """What decodes the payload of the call's action context."""

    def payload(self) -> Any:
        """The value of `ActivityInfo.payload`."""


Extend: TypeAlias = Callable[[str, TaskSpec], Extension]
"""Makes the extension of a task, given its run's id. It is asked only if the call has an action context."""
