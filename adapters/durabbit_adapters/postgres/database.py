"""The connections to PostgreSQL, its schema's migrations, and its errors in durabbit's terms."""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode

import asyncpg

from durabbit.errors import ConfigurationError, Unavailable
from durabbit.ports import registry
from durabbit_adapters import sql

_PACKAGE = "durabbit_adapters.postgres"
_STATEMENTS = sql.statements(_PACKAGE, "runs.sql", "commit.sql", "tasks.sql")
_MIGRATION_LOCK = int.from_bytes(b"durabbit")
_CONNECT_SECONDS = 10
_STATEMENT_SECONDS = 60
_CONNECTIONS = 8
_DEADLOCK_RETRIES = 5
# Each statement is planned once, perhaps on empty tables, and must still use its indexes when they are large.
_SESSION = {
    "application_name": "durabbit",
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "jit": "off",
}
# SQLSTATE classes: connection, read-only standby, rollback, resources, locks, shutdown, system.
_PASSING = ("08", "25", "40", "53", "55", "57", "58")
# Login, unknown database, privilege, unknown setting.
_MISCONFIGURED = ("28", "3D", "42501", "42704")


class Database:
    def __init__(self, url: str) -> None:
        self._shown = registry.shown(url, "store")
        location, _, query = re.sub(r"^[^:]+", "postgresql", url).partition("?")
        options = dict(parse_qsl(query))
        self._connect_timeout = options.pop("connect_timeout", _CONNECT_SECONDS)
        self._dsn = f"{location}?{urlencode(options)}"
        self._pool: asyncpg.Pool | None = None

    async def open(self) -> str:
        with self._translated():
            try:
                self._pool = self._pool or await self._connect()
            except ValueError as error:
                raise ConfigurationError(f"the store URL {self._shown} is wrong: {error}") from None
        async with self._connection() as connection, connection.transaction():
            return await _migrate(connection)

    async def _connect(self) -> asyncpg.Pool:
        return await asyncpg.create_pool(
            self._dsn,
            min_size=1,
            max_size=_CONNECTIONS,
            timeout=float(self._connect_timeout),
            command_timeout=_STATEMENT_SECONDS,
            server_settings=_SESSION,
            reset=_keep_session,
        )

    async def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.terminate()

    async def fetch(self, name: str, *arguments: object) -> list[Any]:
        """Run a statement as a transaction of its own."""
        async with self._connection() as connection:
            for _ in range(_DEADLOCK_RETRIES):
                with contextlib.suppress(asyncpg.DeadlockDetectedError):
                    return list(await connection.fetch(_STATEMENTS[name], *arguments))
        raise Unavailable(f"PostgreSQL at {self._shown} keeps reporting deadlocks")

    @contextlib.asynccontextmanager
    async def transaction(self) -> AsyncIterator[Any]:
        """Yields a function like `fetch`."""
        async with self._connection() as connection, connection.transaction():
            yield lambda name, *arguments: connection.fetch(_STATEMENTS[name], *arguments)

    @contextlib.asynccontextmanager
    async def _connection(self) -> AsyncIterator[Any]:
        if self._pool is None:
            raise Unavailable("the client or worker has been closed")
        with self._translated():
            async with self._pool.acquire() as connection:
                yield connection

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except asyncpg.PostgresError as error:
            state = getattr(error, "sqlstate", "")
            if state.startswith(_MISCONFIGURED):
                raise ConfigurationError(f"PostgreSQL at {self._shown} refused: {error}") from None
            if state.startswith(_PASSING):
                raise Unavailable(f"PostgreSQL at {self._shown} cannot serve just now: {error}") from None
            raise
        except (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"PostgreSQL at {self._shown} cannot be reached: {cause}") from None


async def _keep_session(connection: object) -> None:
    """No statement leaves state behind, so a connection needs no reset on its way back to the pool."""


async def _migrate(connection: Any) -> str:
    await connection.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    # From the catalog's tables, since its caches may lack what the last holder of the lock made.
    has_schema, has_tables = await connection.fetchrow(
        "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'durabbit'), "
        "EXISTS (SELECT FROM pg_tables WHERE schemaname = 'durabbit' AND tablename = 'meta')"
    )
    if not has_schema:
        await connection.execute("CREATE SCHEMA durabbit")
    current = await connection.fetchval("SELECT version FROM durabbit.meta") if has_tables else 0
    for version, script in sql.missing_migrations(_PACKAGE, current):
        await connection.execute(script)
        await connection.execute("UPDATE durabbit.meta SET version = $1", version)
    return str(await connection.fetchval("SELECT identity FROM durabbit.meta"))
