"""What a machine adds to the attempts of its actions, conditions and handlers."""

from typing import Any

from durabbit import extension
from durabbit.extension import (
    CancellationToken,
    Catalog,
    Codec,
    Connection,
    Route,
    TaskSpec,
)
from durabbit.extension import events as ev
from durabbit.machines import pass_tokens
from durabbit.machines.code import NO_CODE
from durabbit.machines.machine import Machine


class ActionExtension:
    """The pass's token and the action's context, for one claim. It is an activity worker's `Extension`."""

    def __init__(self, catalog: Catalog, connection: Connection, run_id: str, spec: TaskSpec) -> None:
        assert spec.action_context is not None
        self.token = CancellationToken() if spec.action_context.token else None
        self._catalog = catalog
        self._connection = connection
        self._run_id = run_id
        self._home = spec.home
        self._context = spec.action_context

    async def refresh(self) -> None:
        """Fire the token if the store has its firing, whose message may have been lost."""
        if unfired := self._unfired():
            self._follow(await extension.token_now(self._connection, self._run_id, unfired))

    async def before_outcome(self) -> None:
        """Commit the firing of a token whose caller is in this process."""
        if unfired := self._unfired():
            self._follow(await pass_tokens.catch_up(self._connection, self._run_id, unfired))

    def facts(self) -> dict[str, Any]:
        """What `activity_info()` tells of the pass."""
        return {
            name: getattr(self._context, name) for name in ("state", "command", "actor", "status", "error")
        }

    @property
    def payload_codec(self) -> Codec[Any]:
        """The payload has its declared type if this worker has the machine."""
        machine = self._catalog.workflows.get(Route.parse(self._home).name)
        code = machine._code_ if isinstance(machine, Machine) else NO_CODE
        return code.payload(self._context.payload_of)

    def payload(self) -> Any:
        """The command's payload."""
        return self.payload_codec.decode(self._context.payload, self._catalog.coding)

    def _unfired(self) -> ev.PassToken | None:
        return self._context.token if self.token and not self.token.cancelled else None

    def _follow(self, stored: ev.PassToken) -> None:
        if stored.fired and self.token:
            self.token.cancel(stored.reason)
