"""SQLite's tables in a file, reached through one thread so that no wait for the disk blocks the loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import unquote

from durabbit import ConfigurationError, Unavailable
from durabbit.ports.inspection import StoreReport
from durabbit_adapters.sqlite import inspection
from durabbit_adapters.sqlite.database import SQLiteDatabase
from durabbit_adapters.sqlite.tables import Tables

T = TypeVar("T")


class SQLiteStore(Tables):
    """The store for `sqlite://` URLs. Its calls run in a thread of its own."""

    def __init__(self, url: str) -> None:
        host, _, path = url.partition("://")[2].partition("?")[0].partition("/")
        if host or path in ("", ":memory:"):
            raise ConfigurationError(
                "a SQLite URL is sqlite:///relative/path.db or sqlite:////absolute/path.db. "
                "For a store in memory, use memory://"
            )
        self._url = url
        self._database = SQLiteDatabase(os.path.abspath(os.path.expanduser(unquote(path))))
        self._thread: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "durabbit-sqlite")

    async def _perform(self, work: Callable[[], T]) -> T:
        if self._thread is None:
            raise Unavailable("the client or worker has been closed")
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def for_another_thread(self) -> "SQLiteStore":
        other = SQLiteStore(self._url)
        other._database = SQLiteDatabase(self._database.path)  # The working directory may have changed.
        return other

    async def inspect(self) -> StoreReport:
        return await self._perform(lambda: inspection.inspect(self._database))

    async def close(self) -> None:
        if thread := self._thread:
            self._thread, closed = None, thread.submit(self._database.close)
            thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))
