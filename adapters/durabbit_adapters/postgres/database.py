"""The connections to PostgreSQL, its schema's migrations, and its errors in durabbit's terms."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar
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
_CACHED_STATEMENTS = 100
_DEADLOCK_RETRIES = 5
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_SESSION = {
    "application_name": "durabbit",
    "default_transaction_isolation": "read committed",
    # Each statement is planned once, perhaps on empty tables, and must use its indexes when they are large.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "jit": "off",
}
# SQLSTATE classes: connection, read-only standby, rollback, resources, locks, shutdown, system.
_PASSING = ("08", "25", "40", "53", "55", "57", "58")
# Login, unknown database, privilege, and a setting that is unknown, has a wrong value or cannot be set.
_MISCONFIGURED = ("28", "3D", "42501", "42704", "22023", "55P02")

T = TypeVar("T")
Fetch = Callable[..., Awaitable[list[Any]]]


class Database:
    def __init__(self, url: str) -> None:
        self._shown = registry.shown(url, "store")
        location, _, query = re.sub(r"^[^:]+", "postgresql", url).partition("?")
        options = dict(parse_qsl(query))
        if "ssl" in options:  # As SQLAlchemy's asyncpg dialect and JDBC write it.
            mode = options.pop("ssl")
            options.setdefault("sslmode", {"true": "verify-full", "false": "disable"}.get(mode.lower(), mode))
        self._connect_timeout = self._number(options, "connect_timeout", _CONNECT_SECONDS)
        self._statement_cache_size = self._number(options, "statement_cache_size", _CACHED_STATEMENTS)
        # asyncpg sends each parameter that it does not know to the server, as a setting.
        self._dsn = f"{location}?{urlencode(_SESSION | options)}"
        for name in _TLS_FILES:
            if name in options and not os.path.isfile(options[name]):
                raise ConfigurationError(f"the store URL's {name} is {options[name]!r}, which is not a file")
        self._pool: asyncpg.Pool | None = None
        self._has_opened = False

    def _number(self, options: dict[str, str], name: str, default: int) -> int:
        if not (text := options.pop(name, str(default))).isdecimal():
            raise ConfigurationError(f"the store URL {self._shown} is wrong: {name} must be a whole number")
        return int(text)

    async def open(self) -> str:
        self._pool = self._pool or await asyncpg.create_pool(
            self._dsn,
            min_size=0,  # To keep a minimum, asyncpg logs a traceback for each try in an outage.
            max_size=_CONNECTIONS,
            timeout=self._connect_timeout or _CONNECT_SECONDS,
            command_timeout=_STATEMENT_SECONDS,
            statement_cache_size=self._statement_cache_size,
            reset=_keep_session,
        )
        async with self._connection() as connection, connection.transaction():
            identity = await _migrate(connection)
        self._has_opened = True
        return identity

    async def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.terminate()

    async def fetch(self, name: str, *arguments: object) -> list[Any]:
        """Run a statement as a transaction of its own."""
        async with self._connection() as connection:
            return list(await _despite_deadlocks(lambda: connection.fetch(_STATEMENTS[name], *arguments)))

    async def transact(self, work: Callable[[Fetch], Awaitable[T]]) -> T:
        """Call `work` with a function like `fetch`, whose statements make one transaction."""

        async def attempt() -> T:
            async with connection.transaction():
                return await work(lambda name, *arguments: connection.fetch(_STATEMENTS[name], *arguments))

        async with self._connection() as connection:
            return await _despite_deadlocks(attempt)

    @contextlib.asynccontextmanager
    async def _connection(self) -> AsyncIterator[Any]:
        if (pool := self._pool) is None:
            raise Unavailable("the client or worker has been closed")
        with self._translated():
            try:
                connection = await pool.acquire()
            except ValueError as error:  # A wrong parameter, or a certificate that fails its check.
                raise self._refusal(f"cannot be used: {error}") from None
            try:
                yield connection
            finally:
                await pool.release(connection)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except asyncpg.PostgresError as error:
            state = getattr(error, "sqlstate", "")
            if state.startswith(_MISCONFIGURED):
                raise self._refusal(f"refused: {error}") from None
            if state.startswith(_PASSING):
                raise Unavailable(f"PostgreSQL at {self._shown} cannot serve just now: {error}") from None
            raise
        except (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"PostgreSQL at {self._shown} cannot be reached: {cause}") from None

    def _refusal(self, what: str) -> Exception:
        """What has worked before is for the server's operator to mend, and a worker waits for that."""
        return (Unavailable if self._has_opened else ConfigurationError)(
            f"PostgreSQL at {self._shown} {what}"
        )


async def _despite_deadlocks(attempt: Callable[[], Awaitable[T]]) -> T:
    for _ in range(_DEADLOCK_RETRIES):
        with contextlib.suppress(asyncpg.DeadlockDetectedError):
            return await attempt()
    return await attempt()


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
