"""What a link through kombu does on any broker."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from durabbit.ports.transport import Delivery, Wiring
from durabbit_adapters.amqp.topology import Topology
from durabbit_adapters.keeper import naming_queue
from durabbit_adapters.kombu.line import Line
from durabbit_adapters.kombu.nodes import Node

PREFETCH = 8
Handler = Callable[[Delivery], None]


@dataclass(frozen=True)
class _Delivery:
    body: bytes
    _line: Line
    _ack: Callable[[], object]
    _reject: Callable[[], object]

    async def ack(self) -> None:
        self._line.post(self._ack)

    async def reject(self) -> None:
        self._line.post(self._reject)


class Link(ABC):
    """A broker's alarm blocks a connection that publishes, so consuming has its own.

    The methods that are not async run in the thread of one of the two.
    """

    _line: ClassVar[type[Line]]

    def __init__(self, node: Node, wiring: Wiring, address: str) -> None:
        self.broken: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        self._wiring = wiring
        self._address = address
        self._topology = Topology(wiring.app)
        self._consumers: dict[str, Callable[[], object]] = {}
        """For each queue, what cancels its consumer."""
        self._starting: str | None = None
        """The queue whose consumer is being started."""
        self._inbound = self._line(node.connection(f"durabbit {wiring.app} consumer"), self.fail)
        self._outbound = self._line(node.connection(f"durabbit {wiring.app} publisher"), self.fail)

    def fail(self, cause: object) -> None:
        if not self.broken.done():
            self.broken.set_result(naming_queue(cause, self._starting))

    async def connect(self) -> None:
        await self._outbound.call(self._open_outbound)
        await self._inbound.call(self._open_inbound)

    async def close(self) -> None:
        self.fail("it was closed")
        await asyncio.gather(self._inbound.close(), self._outbound.close())

    async def match(self, handlers: Mapping[str, Handler]) -> None:
        """Consume these queues and no others."""
        await self._inbound.call(partial(self._match, dict(handlers)))

    @abstractmethod
    async def probe(self) -> None: ...

    @abstractmethod
    async def publish(self, key: str, body: bytes, headers: Mapping[str, str]) -> None: ...

    @abstractmethod
    async def send(self, address: str, body: bytes, headers: Mapping[str, str]) -> None: ...

    @abstractmethod
    def _open_outbound(self) -> None: ...

    @abstractmethod
    def _open_inbound(self) -> None: ...

    @abstractmethod
    def _consume(self, key: str, callback: Callable[[Any], None]) -> Callable[[], object]: ...

    @abstractmethod
    def _reject(self, message: Any) -> None: ...

    def _match(self, handlers: Mapping[str, Handler]) -> None:
        for key in self._consumers.keys() - handlers.keys():
            self._consumers.pop(key)()
        for key in handlers.keys() - self._consumers.keys():
            self._starting = self._topology.queue(key)
            self._consumers[key] = self._consume(key, partial(self._on_message, handlers[key]))
            self._starting = None

    def _on_message(self, handler: Handler, message: Any) -> None:
        ack = partial(message.channel.basic_ack, message.delivery_tag)
        delivery = _Delivery(body_of(message), self._inbound, ack, partial(self._reject, message))
        self._inbound.to_loop(handler, delivery)

    def _on_own_message(self, message: Any) -> None:
        self._inbound.to_loop(self._wiring.receive, body_of(message))


def body_of(message: Any) -> bytes:
    """kombu gives text for an empty body, and for one whose sender named an encoding."""
    return message.body.encode() if isinstance(message.body, str) else bytes(message.body)
