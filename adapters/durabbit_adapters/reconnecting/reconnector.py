"""Keeps a connection to one of a broker's nodes, and says once when it is lost and once when it is back."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Generic, TypeVar

from durabbit import ConfigurationError, Unavailable
from durabbit.ports.background import Background
from durabbit.ports.logs import OutageLog
from durabbit_adapters.reconnecting.connection import BrokerConnection, text_of

ConnectionT = TypeVar("ConnectionT", bound=BrokerConnection)

_CONNECT_SECONDS = 10
_OPEN_SECONDS = 3
_PROBE_SECONDS = 5.0
_ANSWER_SECONDS = 10
_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


class Reconnector(Generic[ConnectionT]):
    """Holds one connection, and replaces it when it breaks or fails a probe. It tries the nodes in turn.

    Each of `nodes` makes a connection to one node, and `server` names them all. The log says "waiting for
    the `role`", and then what happens `meanwhile`. `restore` is awaited on each new connection, which is
    in use by then, before the broker counts as back.
    """

    def __init__(
        self,
        server: str,
        nodes: Iterable[Callable[[], ConnectionT]],
        *,
        role: str,
        meanwhile: str = "",
        restore: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.connection: ConnectionT | None = None
        self._server = server
        self._nodes = deque(nodes)
        self._meanwhile = meanwhile and f". Meanwhile {meanwhile}."
        self._restore = restore
        self._outage = OutageLog(role)
        self._pause = _SHORTEST_PAUSE
        self._connected = asyncio.Event()
        self._running = Background()
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Start connecting, and wait briefly for the first try. Raises only if trying again will not help."""
        self._first_try: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._running.keep_running(self._run)
        try:
            await asyncio.wait_for(self._first_try, _OPEN_SECONDS)
        except TimeoutError:
            self._outage.away(self._away("it does not answer"))

    async def close(self) -> None:
        """Stop connecting, and close the connection."""
        await self._running.cancel()
        if self._closing:
            await asyncio.wait([self._closing])

    async def wait(self) -> ConnectionT:
        """Return the connection, once there is one that is not broken."""
        while self.connection is None or self.connection.broken.done():
            self._connected.clear()
            await self._connected.wait()
        return self.connection

    async def _run(self) -> None:
        while True:
            error = await self._try_each_node()
            if not self._first_try.done():
                if isinstance(error, ConfigurationError):
                    return self._first_try.set_exception(error)
                self._first_try.set_result(None)
            self._outage.away(error)
            await asyncio.sleep(self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    async def _try_each_node(self) -> ConfigurationError | Unavailable:
        """Use the first node that answers until it is lost, and return why there is no connection."""
        errors = []
        for _ in range(len(self._nodes)):
            connection = self._nodes[0]()
            self._nodes.rotate(-1)
            try:
                failure = await _failure_of(connection.connect, _CONNECT_SECONDS)
                if not failure:
                    return self._error(connection, await self._use(connection))
                errors.append(self._error(connection, failure))
            finally:
                self.connection = None
                connection.fail("it was closed")
                self._closing = asyncio.create_task(connection.close())
                await asyncio.shield(self._closing)  # Cut short, it would leave a socket open.
        return max(errors, key=lambda error: isinstance(error, ConfigurationError))

    async def _use(self, connection: ConnectionT) -> object:
        """Offer the connection to callers until it ends, and return the cause."""
        self.connection = connection
        self._connected.set()
        if self._restore:
            await self._restore()
        if not self._first_try.done():
            self._first_try.set_result(None)
        if not connection.broken.done():
            self._outage.back()
        while not (await asyncio.wait([connection.broken], timeout=_PROBE_SECONDS))[0]:
            self._pause = _SHORTEST_PAUSE
            failure = await _failure_of(connection.probe, _ANSWER_SECONDS)
            if failure and not connection.broken.done():
                return failure
        return connection.broken.result()

    def _error(self, connection: ConnectionT, cause: object) -> ConfigurationError | Unavailable:
        if reason := connection.refusal(cause):
            return ConfigurationError(f"{connection.node} cannot be used: {reason}")
        return self._away(cause)

    def _away(self, cause: object) -> Unavailable:
        return Unavailable(f"{self._server} is away: {text_of(cause)}{self._meanwhile}")


async def _failure_of(call: Callable[[], Awaitable[None]], seconds: float) -> BaseException | None:
    """Make the call, and return its error. aiormq raises even CancelledError when a connection closes."""

    async def in_time() -> None:
        await asyncio.wait_for(call(), seconds)  # Made here, since this task may be cancelled unstarted.

    [failure] = await asyncio.gather(in_time(), return_exceptions=True)
    return failure
