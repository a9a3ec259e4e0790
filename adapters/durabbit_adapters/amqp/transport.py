"""The transport through aio-pika, on whichever link is up."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial

from durabbit.errors import ConfigurationError, Unavailable
from durabbit.ports import registry
from durabbit.ports.inspection import BrokerReport
from durabbit.ports.transport import Delivery, Wiring
from durabbit_adapters.amqp import addresses, causes, inspection
from durabbit_adapters.amqp.link import Link, is_fault
from durabbit_adapters.keeper import Keeper, Requests

_REQUEST_SECONDS = 30


class AmqpTransport:
    grace = 2.0

    def __init__(self, url: str, wiring: Wiring) -> None:
        self.address = uuid.uuid4().hex
        self._shown = registry.shown(url, "broker")
        self._urls = addresses.of(url)
        self._latest_url = self._urls[0]
        """The one in use, or the last that was tried."""
        self._wiring = wiring
        self._handlers: dict[str, Callable[[Delivery], None]] = {}
        self._matching = asyncio.Lock()
        self._requests = Requests()
        links = [partial(self._link_to, url) for url in self._urls]
        self._keeper = Keeper("broker", links, self._explained, self._match_consumers, Link.bind_address)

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

    async def consume(self, queue: str, handler: Callable[[Delivery], None]) -> None:
        self._handlers[queue] = handler
        await self._requests.make(self._match_consumers())

    async def pause(self, queue: str) -> None:
        self._handlers.pop(queue, None)
        await self._requests.make(self._match_consumers())

    async def inspect(self, queues: Sequence[str]) -> BrokerReport:
        causes.quieten_aiormq()
        latest_first = sorted(self._urls, key=lambda url: url != self._latest_url)
        return await inspection.inspect(latest_first, self._wiring.app, queues)

    def _link_to(self, url: str) -> Link:
        causes.quieten_aiormq()  # In the keeper's task, which connects and closes the link.
        self._latest_url = url
        return Link(url, self._wiring, self.address)

    async def _match_consumers(self) -> None:
        with contextlib.suppress(Unavailable):  # The next link will.
            async with self._matching, self._linked() as link:
                await link.match(dict(self._handlers))

    @contextlib.asynccontextmanager
    async def _linked(self) -> AsyncIterator[Link]:
        if (link := self._keeper.link) is None:
            raise Unavailable(f"RabbitMQ at {self._shown} cannot be reached")
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                with causes.quiet_aiormq():
                    yield link
        except BaseException as error:
            if not is_fault(error):
                raise
            link.fail(error)
            raise Unavailable(f"RabbitMQ at {self._shown} failed: {causes.text(error)}") from None

    def _explained(self, cause: object) -> ConfigurationError | Unavailable:
        if reason := causes.refusal(cause):
            refusing = registry.shown(self._latest_url, "broker")
            return ConfigurationError(f"RabbitMQ at {refusing} cannot be used: {reason}")
        return Unavailable(
            f"RabbitMQ at {self._shown} is away: {causes.text(cause)}. "
            "Meanwhile work goes through the store, a little late."
        )
