"""The transport, on whichever link is up."""

import asyncio
import contextlib
import ssl
import uuid
from collections.abc import AsyncIterator, Mapping
from functools import partial

import amqp

from durabbit.errors import ConfigurationError, Unavailable
from durabbit.ports import registry
from durabbit.ports.transport import Wiring
from durabbit_adapters.keeper import Keeper, Requests
from durabbit_adapters.kombu import nodes
from durabbit_adapters.kombu.link import Handler, Link
from durabbit_adapters.kombu.rabbitmq import RabbitLink
from durabbit_adapters.kombu.virtual import VirtualLink

_REQUEST_SECONDS = 30
_REFUSALS = (amqp.AccessRefused, amqp.NotAllowed, ssl.SSLCertVerificationError)


class KombuTransport:
    grace = 2.0

    def __init__(self, url: str, wiring: Wiring) -> None:
        self.address = uuid.uuid4().hex
        self._shown = registry.shown(url, "broker")
        self._handlers: dict[str, Handler] = {}
        self._requests = Requests()
        links = [
            partial(RabbitLink if node.is_amqp else VirtualLink, node, wiring, self.address)
            for node in nodes.of(url, wiring.app)
        ]
        self._keeper: Keeper[Link] = Keeper(
            "broker", links, self._explained, self._match_consumers, lambda link: link.probe()
        )

    async def open(self) -> None:
        await self._keeper.open()

    async def close(self) -> None:
        await self._keeper.close()
        await self._requests.cancel()

    async def publish(self, queue: str, body: bytes, headers: Mapping[str, str]) -> None:
        async with self._linked() as link:
            await link.publish(queue, body, headers)

    async def send(self, address: str, body: bytes, headers: Mapping[str, str]) -> None:
        async with self._linked() as link:
            await link.send(address, body, headers)

    async def consume(self, queue: str, handler: Handler) -> None:
        self._handlers[queue] = handler
        await self._requests.make(self._match_consumers())

    async def pause(self, queue: str) -> None:
        self._handlers.pop(queue, None)
        await self._requests.make(self._match_consumers())

    async def _match_consumers(self) -> None:
        with contextlib.suppress(Unavailable):  # The next link will.
            async with self._linked() as link:
                await link.match(self._handlers)

    @contextlib.asynccontextmanager
    async def _linked(self) -> AsyncIterator[Link]:
        if (link := self._keeper.link) is None:
            raise Unavailable(f"the broker at {self._shown} cannot be reached")
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                yield link
        except Exception as error:  # Each of kombu's drivers has errors of its own.
            link.fail(error)
            raise Unavailable(f"the broker at {self._shown} failed: {error!r}") from None

    def _explained(self, cause: object) -> ConfigurationError | Unavailable:
        if reason := _refusal(cause):
            return ConfigurationError(f"the broker at {self._shown} cannot be used: {reason}")
        return Unavailable(
            f"{self._shown} is away: {str(cause) or type(cause).__name__}. "
            "Meanwhile work goes through the store, a little late."
        )


def _refusal(cause: object) -> str | None:
    """What is wrong, if trying again will not help. redis-py wraps the errors of TLS in its own."""
    for error in (cause, getattr(cause, "__context__", None)):
        if isinstance(error, FileNotFoundError):
            return "a file that the URL names does not exist"
        is_alert = isinstance(error, ssl.SSLError) and "ALERT" in str(error)
        if (
            is_alert
            or isinstance(error, (*_REFUSALS, ValueError))
            or type(error).__name__ == "AuthenticationError"
        ):
            return str(error)
    return None
