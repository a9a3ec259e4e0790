"""The transport for RabbitMQ through aio-pika."""

import asyncio
from collections.abc import Sequence
from functools import partial

from durabbit.ports.background import Background
from durabbit.ports.inspection import BrokerReport
from durabbit.ports.transport import Wiring
from durabbit_adapters.amqp import addresses, causes, inspection
from durabbit_adapters.amqp.connection import AmqpConnection
from durabbit_adapters.reconnecting.transport import ReconnectingTransport

_LAST_INSPECTION_SECONDS = 2


class AmqpTransport(ReconnectingTransport[AmqpConnection]):
    """The transport for `amqp://` and `amqps://` URLs, which reaches RabbitMQ through aio-pika."""

    def __init__(self, url: str, wiring: Wiring) -> None:
        self._urls = addresses.of(url)
        self._app = wiring.app
        self._inspections = Background()
        self._reports: dict[tuple[str, ...], asyncio.Future[BrokerReport]] = {}
        super().__init__(addresses.name(url), [partial(AmqpConnection, each, wiring) for each in self._urls])

    async def close(self) -> None:
        await super().close()
        await self._inspections.drain(_LAST_INSPECTION_SECONDS)
        await self._inspections.cancel()

    async def inspect(self, queues: Sequence[str]) -> BrokerReport:
        """Report on the app's queues, as the node in use sees them, or else the first that answers.

        Callers share an inspection that is under way, since each opens a socket to a broker that may be in
        trouble. It outlives a caller that gives up: cut short, it would leave that socket open.
        """
        if (report := self._reports.get(keys := tuple(queues))) is None:
            report = self._reports[keys] = asyncio.ensure_future(
                self._inspections.shield(self._inspect(keys))
            )
            report.add_done_callback(lambda _: self._reports.pop(keys).exception())
        await asyncio.wait([report])
        return report.result()

    async def _inspect(self, queues: Sequence[str]) -> BrokerReport:
        causes.quieten_aiormq()
        in_use = self._reconnector.connection
        urls = sorted(self._urls, key=lambda url: in_use is None or addresses.name(url) != in_use.node)
        return await inspection.inspect(urls, self._app, queues)
