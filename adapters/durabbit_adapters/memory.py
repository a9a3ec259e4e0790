"""A store for tests: SQLite's tables in memory. The clients and workers of one process share it by URL."""

import asyncio
import atexit
from collections.abc import Callable
from typing import TypeVar

from durabbit_adapters.sqlite.database import SQLiteDatabase
from durabbit_adapters.sqlite.tables import Tables

T = TypeVar("T")

_shared: dict[str, SQLiteDatabase] = {}


class MemoryStore(Tables):
    """The store for `memory://` URLs. Its calls run on the event loop."""

    def __init__(self, url: str) -> None:
        self._database = _shared.setdefault(url.rstrip("/"), SQLiteDatabase(":memory:"))
        self._isolated = False

    def isolate(self, clock: Callable[[], float]) -> None:
        """Use tables that nobody shares and that end with `close`, on this clock."""
        self._database, self._isolated = SQLiteDatabase(":memory:", clock), True

    def for_another_thread(self) -> "MemoryStore | None":
        """It has no connection, and the tables have a lock. An isolated one's clock is not for threads."""
        return None if self._isolated else self

    async def _perform(self, work: Callable[[], T]) -> T:
        await asyncio.sleep(0)
        return work()

    async def close(self) -> None:
        if self._isolated:
            self._database.close()


@atexit.register
def _close_all() -> None:
    for database in _shared.values():
        database.close()
