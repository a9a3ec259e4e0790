"""Lends connections. asyncpg's own pool spends a task on each loan, a third of what a statement costs us."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg

from durabbit import Unavailable

IDLE_SECONDS = 300
_FULL_SECONDS = 5


class Pool:
    """Lends up to `size` connections, and opens them as they are needed.

    If the server has none to spare, the pool shrinks for a while, and its callers share those that it has.
    """

    def __init__(self, connect: Callable[[], Awaitable[Any]], size: int) -> None:
        self._connect = connect
        self._places = asyncio.Semaphore(size)
        self._idle: deque[tuple[Any, float]] = deque()
        """Each with the time of its last use. The latest is lent first, so that the spare ones can go."""
        self._lent: set[Any] = set()
        self._retired: set[Any] = set()
        self._connecting = 0
        self._closed = False

    async def acquire(self) -> Any:
        while True:
            await self._places.acquire()
            try:
                connection = self._take_idle() or await self._make()
            except BaseException as error:
                if _is_at_limit(error) and (self._lent or self._idle or self._connecting):
                    asyncio.get_running_loop().call_later(_FULL_SECONDS, self._places.release)
                    continue
                self._places.release()
                raise
            self._lent.add(connection)
            return connection

    def release(self, connection: Any) -> None:
        """Take a connection back. A connection that must not serve again is terminated first."""
        self._lent.remove(connection)
        if connection in self._retired:
            self._retired.remove(connection)
            connection.terminate()
        self._idle.append((connection, now := time.monotonic()))
        while now - self._idle[0][1] > IDLE_SECONDS:
            self._idle.popleft()[0].terminate()
        self._places.release()

    def retire_all(self) -> None:
        """Lend none of the present connections again, but let those that are lent finish."""
        self._retired |= self._lent
        while self._idle:
            self._idle.pop()[0].terminate()

    def drop_all(self) -> None:
        for connection in (*self._lent, *(connection for connection, _ in self._idle)):
            connection.terminate()

    def close(self) -> None:
        self._closed = True
        self.drop_all()

    def _take_idle(self) -> Any:
        while self._idle:
            if not (connection := self._idle.pop()[0]).is_closed():
                return connection
        return None

    async def _make(self) -> Any:
        if not self._closed:
            self._connecting += 1
            try:
                connection = await self._connect()
            finally:
                self._connecting -= 1
            if not self._closed:
                return connection
            connection.terminate()
        raise Unavailable("the client or worker has been closed")


def _is_at_limit(error: BaseException) -> bool:
    """PgBouncer has no SQLSTATE of its own for that."""
    return isinstance(error, asyncpg.TooManyConnectionsError) or "no more connections allowed" in str(error)
