"""Keeps a link to RabbitMQ, and says once when it is lost and once when it is back."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextvars import ContextVar

from aiormq import exceptions

from durabbit.errors import ConfigurationError, Unavailable
from durabbit.ports import registry
from durabbit.ports.transport import Delivery, Wiring
from durabbit.telemetry.logs import log
from durabbit_adapters.amqp.link import FAULTS, Link

_CONNECT_SECONDS = 10
_OPEN_SECONDS = 3
_REQUEST_SECONDS = 30
_LONGEST_PAUSE = 1.0
_REFUSALS = (
    exceptions.AuthenticationError,
    exceptions.ProbableAuthenticationError,
    exceptions.IncompatibleProtocolError,
    exceptions.ChannelAccessRefused,
)

# aiormq logs each failed connect, and a traceback for each lost one. For our own, we say it once.
_is_ours = ContextVar("is_ours", default=False)
logging.getLogger("aiormq.connection").addFilter(lambda record: not _is_ours.get() or "blocked" in record.msg)


class AmqpTransport:
    grace = 2.0

    def __init__(self, url: str, wiring: Wiring) -> None:
        self.address = uuid.uuid4().hex
        self._shown = registry.shown(url, "broker")
        self._url = url
        self._wiring = wiring
        self._link: Link | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._handlers: dict[str, Callable[[Delivery], None]] = {}
        self._matching = asyncio.Lock()
        self._away = False

    async def open(self) -> None:
        first_try: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._keeper = asyncio.create_task(self._keep_linked(first_try))
        try:
            await asyncio.wait_for(first_try, _OPEN_SECONDS)
        except TimeoutError:
            self._report("it does not answer")

    async def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])

    async def publish(self, queue: str, body: bytes, headers: Mapping[str, str]) -> None:
        async with self._linked() as link:
            await link.publish(queue, body, headers)

    async def send(self, address: str, body: bytes, headers: Mapping[str, str]) -> None:
        async with self._linked() as link:
            await link.send(address, body, headers)

    async def consume(self, queue: str, handler: Callable[[Delivery], None]) -> None:
        self._handlers[queue] = handler
        await self._match_consumers()

    async def pause(self, queue: str) -> None:
        self._handlers.pop(queue, None)
        await self._match_consumers()

    async def _match_consumers(self) -> None:
        with contextlib.suppress(Unavailable):  # The next link will.
            async with self._matching, self._linked() as link:
                await link.match(dict(self._handlers))

    @contextlib.asynccontextmanager
    async def _linked(self) -> AsyncIterator[Link]:
        link, task = self._link, asyncio.current_task()
        if link is None:
            raise Unavailable(f"RabbitMQ at {self._shown} cannot be reached")
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                yield link
        except (*FAULTS, asyncio.CancelledError) as error:
            # aiormq also cancels the calls that wait on a channel that closes.
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            link.fail(error)
            raise Unavailable(f"RabbitMQ at {self._shown} failed: {_text(error)}") from None

    async def _keep_linked(self, first_try: asyncio.Future[None]) -> None:
        _is_ours.set(True)
        pause = 0.05
        while True:
            link = Link(self._wiring)
            try:
                cause = await self._hold(link, first_try)
            finally:
                self._link = None
                await link.close()
            if not first_try.done():
                if _is_refusal(cause):
                    first_try.set_exception(
                        ConfigurationError(f"RabbitMQ at {self._shown} refused: {_text(cause)}")
                    )
                    return
                first_try.set_result(None)
            pause = min(2 * pause, _LONGEST_PAUSE) if self._away else 0.05
            self._report(cause)
            await asyncio.sleep(pause)

    async def _hold(self, link: Link, first_try: asyncio.Future[None]) -> object:
        """Returns why the link could not be made, or has ended."""
        connected = asyncio.wait_for(link.connect(self._url, self.address), _CONNECT_SECONDS)
        [failure] = await asyncio.gather(connected, return_exceptions=True)
        if failure:
            return failure
        self._link = link
        await self._match_consumers()
        if not first_try.done():
            first_try.set_result(None)
        if self._away and not link.broken.done():
            self._away = False
            log.warning("the broker is back")
        return await asyncio.shield(link.broken)

    def _report(self, cause: object) -> None:
        if not self._away:
            self._away = True
            log.warning(
                "waiting for the broker at %s: %s. Meanwhile work goes through the store, a little late.",
                *(self._shown, _text(cause)),
            )


def _is_refusal(cause: object) -> bool:
    return isinstance(cause, (*_REFUSALS, ValueError)) or "NOT_ALLOWED" in str(cause)


def _text(cause: object) -> str:
    return str(cause) or type(cause).__name__
