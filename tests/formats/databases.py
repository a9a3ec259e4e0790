"""A store's tables, reached behind its back. Statements name them as PostgreSQL does."""

import asyncio
import contextlib
import re
import sqlite3

import asyncpg


class SQLite:
    name = "sqlite"

    def __init__(self, url):
        self._path = url.removeprefix("sqlite:///")

    def _connect(self):
        return contextlib.closing(sqlite3.connect(self._path, isolation_level=None, timeout=30))

    async def query(self, statement, *arguments):
        def run():
            with self._connect() as connection:
                own = re.sub(r"\$(\d)", r"?\1", statement.replace("durabbit.", "durabbit_"))
                return connection.execute(own, arguments).fetchall()

        return await asyncio.to_thread(run)

    async def restore(self, script):
        with self._connect() as connection:
            connection.executescript(script)


class Postgres:
    name = "postgres"

    def __init__(self, url):
        self._url = url

    @contextlib.asynccontextmanager
    async def _connect(self):
        connection = await asyncpg.connect(self._url)
        try:
            yield connection
        finally:
            await connection.close()

    async def query(self, statement, *arguments):
        async with self._connect() as connection:
            return [tuple(row) for row in await connection.fetch(statement, *arguments)]

    async def restore(self, script):
        async with self._connect() as connection:
            await connection.execute(script)


def database_at(url):
    return SQLite(url) if url.startswith("sqlite:") else Postgres(url)
