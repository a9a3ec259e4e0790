"""Keeps a link to RabbitMQ, and says once when it is lost and once when it is back."""

import asyncio
import contextlib
import logging
import ssl
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextvars import ContextVar

from aiormq import exceptions

from durabbit.backend.outage import OutageLog
from durabbit.errors import ConfigurationError, Unavailable
from durabbit.ports import registry
from durabbit.ports.inspection import BrokerReport
from durabbit.ports.transport import Delivery, Wiring
from durabbit_adapters.amqp import addresses, inspection
from durabbit_adapters.amqp.link import Link, is_fault
from durabbit_adapters.keeper import Requests

_CONNECT_SECONDS = 10
_OPEN_SECONDS = 3
_REQUEST_SECONDS = 30
_REBIND_SECONDS = 5.0
_ANSWER_SECONDS = 10
_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_REFUSALS = (
    exceptions.AuthenticationError,
    exceptions.ProbableAuthenticationError,
    exceptions.IncompatibleProtocolError,
    exceptions.ChannelAccessRefused,
    exceptions.ConnectionNotAllowed,
    ssl.SSLError,
    ValueError,
)
_HANG_UPS = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)

# aiormq logs each failed connect, and a traceback for each lost one. For our own, we say it once.
_is_ours = ContextVar("is_ours", default=False)
logging.getLogger("aiormq.connection").addFilter(lambda record: not _is_ours.get() or "blocked" in record.msg)


class AmqpTransport:
    grace = 2.0

    def __init__(self, url: str, wiring: Wiring) -> None:
        self.address = uuid.uuid4().hex
        self._shown = registry.shown(url, "broker")
        self._urls = deque(addresses.of(url))
        """The first is the one in use, or the next to try."""
        self._wiring = wiring
        self._link: Link | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._unlinking: asyncio.Task[None] | None = None
        self._handlers: dict[str, Callable[[Delivery], None]] = {}
        self._matching = asyncio.Lock()
        self._requests = Requests()
        self._outage = OutageLog("broker")
        self._pause = _SHORTEST_PAUSE

    async def open(self) -> None:
        first_try: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._keeper = asyncio.create_task(self._keep_linked(first_try))
        try:
            await asyncio.wait_for(first_try, _OPEN_SECONDS)
        except TimeoutError:
            self._outage.away(self._explained("it does not answer"))

    async def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        if self._unlinking:
            await asyncio.wait([self._unlinking])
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
        _is_ours.set(True)
        return await inspection.inspect(self._urls, self._wiring.app, queues)

    async def _match_consumers(self) -> None:
        with contextlib.suppress(Unavailable):  # The next link will.
            async with self._matching, self._linked() as link:
                await link.match(dict(self._handlers))

    @contextlib.asynccontextmanager
    async def _linked(self) -> AsyncIterator[Link]:
        if (link := self._link) is None:
            raise Unavailable(f"RabbitMQ at {self._shown} cannot be reached")
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                yield link
        except BaseException as error:
            if not is_fault(error):
                raise
            link.fail(error)
            raise Unavailable(f"RabbitMQ at {self._shown} failed: {_text(error)}") from None

    async def _keep_linked(self, first_try: asyncio.Future[None]) -> None:
        _is_ours.set(True)
        while True:
            error = await self._try_each_address(first_try)
            if not first_try.done():
                if isinstance(error, ConfigurationError):
                    first_try.set_exception(error)
                    return
                first_try.set_result(None)
            self._outage.away(error)
            await asyncio.sleep(self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    async def _try_each_address(self, first_try: asyncio.Future[None]) -> ConfigurationError | Unavailable:
        """Holds the first link that can be made. Returns why it has ended, or why there was none."""
        refusal = None
        for _ in range(len(self._urls)):
            link = Link(self._wiring, self.address)
            try:
                error = self._explained(await self._hold(link, first_try))
            finally:
                was_held, self._link = self._link is link, None
                self._unlinking = asyncio.create_task(link.close())
                await asyncio.shield(self._unlinking)  # Cut short, it would leave a connection open.
            self._urls.rotate(-1)
            if was_held:
                return error
            if isinstance(error, ConfigurationError):
                refusal = error
        return refusal or error

    async def _hold(self, link: Link, first_try: asyncio.Future[None]) -> object:
        """Returns why the link could not be made, or has ended."""
        connected = asyncio.wait_for(link.connect(self._urls[0]), _CONNECT_SECONDS)
        [failure] = await asyncio.gather(connected, return_exceptions=True)
        if failure:
            return failure
        self._link = link
        await self._match_consumers()
        if not first_try.done():
            first_try.set_result(None)
        if not link.broken.done():
            self._outage.back()
        while not (await asyncio.wait([link.broken], timeout=_REBIND_SECONDS))[0]:
            self._pause = _SHORTEST_PAUSE
            # A deleted exchange takes its bindings with it, and the broker tells nobody.
            # Asking also finds a connection that has gone silent, long before heartbeats do.
            with contextlib.suppress(Unavailable):
                async with self._linked(), asyncio.timeout(_ANSWER_SECONDS):
                    await link.bind_address()
        return link.broken.result()

    def _explained(self, cause: object) -> ConfigurationError | Unavailable:
        if reason := _refusal(cause):
            refusing = registry.shown(self._urls[0], "broker")
            return ConfigurationError(f"RabbitMQ at {refusing} cannot be used: {reason}")
        return Unavailable(
            f"RabbitMQ at {self._shown} is away: {_text(cause)}. "
            "Meanwhile work goes through the store, a little late."
        )


def _refusal(cause: object) -> str | None:
    """What is wrong, if trying again will not help."""
    if isinstance(cause, exceptions.InvalidFrameError) and "Connection.OpenOk" in str(cause):
        return "the virtual host does not exist, or this user has no access to it"  # aiormq drops the reply.
    for error in (cause, getattr(cause, "__cause__", None)):
        if isinstance(error, FileNotFoundError):
            return "the URL's cafile, certfile or keyfile does not exist"
        if isinstance(error, _REFUSALS) and not isinstance(error, _HANG_UPS):
            return _text(error)
    return None


def _text(cause: object) -> str:
    return str(cause) or type(cause).__name__
