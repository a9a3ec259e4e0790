"""The connections to PostgreSQL, direct or through a pooler, and its errors in durabbit's terms."""

import asyncio
import contextlib
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import asyncpg

from durabbit import ConfigurationError, Unavailable
from durabbit.ports.logs import log
from durabbit.ports.store import Contended, shares_commit
from durabbit_adapters import sql
from durabbit_adapters.postgres import cell_statements, connecting, schema, search_statements, silence
from durabbit_adapters.postgres.address import Address
from durabbit_adapters.postgres.pool import Pool

_STATEMENTS = (
    sql.statements(
        schema.PACKAGE,
        "runs.sql",
        "commit.sql",
        "tasks.sql",
        "control.sql",
        "lanes.sql",
        "schedules.sql",
        "builds.sql",
        "queues.sql",
        "locks.sql",
        "commits.sql",
        "large_values.sql",
        "streams.sql",
        "cells.sql",
        "sharing.sql",
        "search.sql",
    )
    | cell_statements.statements()
    | search_statements.statements()
)
_CACHED_STATEMENTS = 100
_LOCK_RETRIES = 600
_LONGEST_MIGRATION_PAUSE = 10
_LOCK_TIMEOUT = "lock_timeout = '100ms'"
# Each statement is planned once, perhaps on empty tables, and must use its indexes when they are large.
# Not `jit = off`: asyncpg copies that setting to the session, which a pooler hands to other clients.
# A bitmap scan would read and sort a whole backlog to find its first task.
_PLANNER = (
    "plan_cache_mode = force_generic_plan",
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "jit_above_cost = -1",
)
_OF_SESSIONS = (
    "default_transaction_isolation = 'read committed'",
    f"tcp_user_timeout = '{silence.STATEMENT_SECONDS}s'",  # An unread answer keeps its statement's locks.
)
_SET_SESSION = "; ".join(f"SET {each}" for each in (*_PLANNER, _LOCK_TIMEOUT, *_OF_SESSIONS))
_IDLE_TIMEOUT = f"idle_in_transaction_session_timeout = '{silence.ABANDONED_SECONDS}s'"
_OF_TRANSACTIONS = (*_PLANNER, _LOCK_TIMEOUT, _IDLE_TIMEOUT)
_BEGIN = "; ".join(
    ["BEGIN ISOLATION LEVEL READ COMMITTED", *(f"SET LOCAL {each}" for each in _OF_TRANSACTIONS)]
)
# SQLSTATE classes: connection, read-only standby, rollback, resources, locks, shutdown, system.
_PASSING = ("08", "25", "40", "53", "55", "57", "58")
# Login, unknown database, privilege, and a setting that is unknown, has a wrong value or cannot be set.
_MISCONFIGURED = ("28", "3D", "42501", "42704", "22023", "55P02")
# PgBouncer gives all its errors one SQLSTATE, and asyncpg has no class for a server without TLS.
_REFUSED = re.compile(
    r"authentication failed|no such (database|user)|unsupported startup parameter|SSL required|rejected SSL"
)
_CLOSED = (asyncpg.ConnectionDoesNotExistError, asyncpg.InterfaceError)
_HUNG_UP = "it hung up during the login. It may be stopping, or may not trust the client's certificate."
# The statements are prepared under one name in each client, and a pooler has mixed the clients up.
_MIXED_UP = ("26000", "42P05")

T = TypeVar("T")
Fetch = Callable[..., Awaitable[list[Any]]]


class TimedOut(Unavailable):
    """Raised when the server has cancelled a statement, as its `statement_timeout` does."""


class PostgresDatabase:
    """Runs named statements on a pool of connections to PostgreSQL.

    Behind a pooler no session is ours: nothing stays prepared, and each transaction has its settings.
    """

    def __init__(self, url: str) -> None:
        self.address = address = Address(url)
        self.statements = {name: schema.in_schema(address.schema, text) for name, text in _STATEMENTS.items()}
        self.identity: str | None = None
        self.narrow_encoding: str | None = None
        """Set for a store that the first release made in a database that cannot hold all text."""
        self._pooled = address.pooled
        self._pool: Pool | None = None
        self._looked = time.monotonic()
        """When it last looked for abandoned transactions."""

    @property
    def shown(self) -> str:
        return self.address.shown

    async def open(self) -> str:
        """Make the pool, apply the missing migrations, and return the store's identity."""
        self._pool = self._pool or Pool(self.connect, self.address.connections)
        identity = await self._run(self._migrate)
        if self.narrow_encoding and not self.identity:
            log.warning(schema.MOVE_TO_UTF8.format(self.narrow_encoding))
        self.identity = identity
        return identity

    async def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.close()

    async def fetch(self, name: str, *arguments: object) -> list[Any]:
        """Run a statement as a transaction of its own."""
        if self._pooled:
            return await self.transact(lambda fetch: fetch(name, *arguments))
        statement = self.statements[name]
        return list(await self._run(lambda connection: connection.fetch(statement, *arguments)))

    async def transact(self, work: Callable[[Fetch], Awaitable[T]]) -> T:
        """Call `work` with a function like `fetch`, whose statements make one transaction."""

        async def attempt(connection: Any) -> T:
            async def fetch(name: str, *arguments: object) -> list[Any]:
                await silence.allow_for(connection, arguments)
                rows: list[Any] = await connection.fetch(self.statements[name], *arguments)
                return rows

            async with self._transaction(connection):
                return await work(fetch)

        return await self._run(attempt)

    async def end_abandoned(self) -> None:
        """End the transactions that any process has left hanging, unless it has just looked for them."""
        if (now := time.monotonic()) - self._looked >= silence.ABANDONED_SECONDS / 2:
            self._looked = now
            await self._run(silence.end_abandoned)

    async def _run(self, attempt: Callable[[Any], Awaitable[T]]) -> T:
        """A session that began on a read-only server stays so, and a new one may be able to write."""
        for is_last in (False, True):
            async with self._connection() as connection:
                try:
                    return await _despite_locks(partial(attempt, connection))
                except asyncpg.ReadOnlySQLTransactionError:
                    if self._pool:
                        self._pool.retire_all()
                    if is_last:
                        raise
        raise AssertionError("the last try returns or raises")

    async def _migrate(self, connection: Any) -> str:
        """A migration that cannot lock a table steps aside for the others' statements, and begins again."""
        self.narrow_encoding, pause = schema.narrow_encoding(connection), 0
        while True:
            try:
                async with self._transaction(connection):
                    return await schema.migrate(connection, self.address.schema)
            except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
                if not pause:
                    log.warning("the store's migration waits for a transaction that has its tables in use")
            await asyncio.sleep(pause := min(pause + 1, _LONGEST_MIGRATION_PAUSE))

    @contextlib.asynccontextmanager
    async def _transaction(self, connection: Any) -> AsyncIterator[None]:
        """A transaction that begins and takes its settings in one trip."""
        try:
            await connection.execute(f"{_BEGIN}; {silence.tagging(connection)}")
            yield
            await connection.execute("COMMIT")
        except asyncpg.PostgresError:
            with contextlib.suppress(asyncpg.InterfaceError):  # The error has closed the connection.
                await connection.execute("ROLLBACK")
            raise
        except BaseException:
            with contextlib.suppress(asyncpg.InterfaceError):
                connection.terminate()  # Nobody knows how far it came, and the other end rolls it back.
            raise

    async def connect(self) -> Any:
        """Open a connection that belongs to the caller."""
        address, pooled = self.address, self._pooled
        if (cached := address.cached_statements) is None:
            cached = 0 if pooled else _CACHED_STATEMENTS
        connection = await connecting.connect(
            address.dsn,
            timeout=address.connect_timeout,
            command_timeout=silence.STATEMENT_SECONDS,
            statement_cache_size=cached,
        )
        if pooled:
            return connection
        with contextlib.ExitStack() as unless_direct:
            unless_direct.callback(connection.terminate)
            if pooled is False or await _is_direct(connection, address.connect_timeout):
                await connection.execute(_SET_SESSION, timeout=address.connect_timeout)
                unless_direct.pop_all()
                return connection
        self._pooled = True
        return await self.connect()

    @contextlib.asynccontextmanager
    async def _connection(self) -> AsyncIterator[Any]:
        if (pool := self._pool) is None:
            raise Unavailable("the client or worker has been closed")
        with self.translated_errors():
            try:
                connection = await pool.acquire()
            except (ValueError, OSError, asyncpg.ProtocolViolationError) as error:
                if _is_refusal(error):
                    raise self._refusal(f"cannot be used: {error}") from None
                raise
            except asyncpg.ConnectionDoesNotExistError:
                raise ConnectionError(_HUNG_UP) from None
            # What has silenced one connection has most likely silenced the others.
            watch = silence.Watch(self.address.dsn, connection, pool.drop_all, pooled=bool(self._pooled))
            try:
                yield connection
            except BaseException as error:
                if watch.found_silent and isinstance(error, _CLOSED):
                    raise ConnectionError("the connection has gone silent") from None
                if not isinstance(error, asyncpg.PostgresError | Contended):
                    connection.terminate()  # A statement that was cut short may still answer.
                raise
            finally:
                watch.end()
                pool.release(connection)

    @contextlib.contextmanager
    def translated_errors(self) -> Iterator[None]:
        """Raise asyncpg's errors as `Unavailable` or `ConfigurationError`, where one of those fits."""
        try:
            yield
        except asyncpg.PostgresError as error:
            state = getattr(error, "sqlstate", "")
            if state.startswith(_MISCONFIGURED):
                raise self._refusal(f"refused: {error}") from None
            if isinstance(error, asyncpg.UntranslatableCharacterError):
                raise ConfigurationError(schema.MOVE_TO_UTF8.format(self.narrow_encoding)) from None
            if state in _MIXED_UP:
                raise self._refusal(
                    "is behind a pooler that keeps no prepared statements. "
                    "Put pgbouncer=true in the URL, and no statement_cache_size."
                ) from None
            if state.startswith(_PASSING):
                kind = TimedOut if isinstance(error, asyncpg.QueryCanceledError) else Unavailable
                raise kind(f"PostgreSQL at {self.shown} cannot serve just now: {error}") from None
            raise
        except (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"PostgreSQL at {self.shown} cannot be reached: {cause}") from None

    def _refusal(self, what: str) -> Exception:
        """The error for a refusal.

        If the URL has worked before, the server's operator must fix it, and a worker waits.
        """
        return (Unavailable if self.identity else ConfigurationError)(f"PostgreSQL at {self.shown} {what}")


@contextlib.contextmanager
def impatiently(is_impatient: bool = True) -> Iterator[None]:
    """A block whose statements raise `Contended` in place of a long wait for a row."""
    before = shares_commit.set(is_impatient or shares_commit.get())
    try:
        yield
    finally:
        shares_commit.reset(before)


async def _despite_locks(attempt: Callable[[], Awaitable[T]]) -> T:
    for _ in range(_LOCK_RETRIES):
        try:
            return await attempt()
        except asyncpg.DeadlockDetectedError:
            pass
        except asyncpg.LockNotAvailableError:
            if shares_commit.get():
                raise Contended from None
    return await attempt()


def _is_refusal(error: Exception) -> bool:
    """Of an error in connecting: a wrong parameter or login, or a certificate that either end rejects."""
    if isinstance(error, ssl.SSLError):
        return not isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError)
    return isinstance(error, ValueError | PermissionError) or bool(_REFUSED.search(str(error)))


async def _is_direct(connection: Any, timeout: float) -> bool:
    """A pooler makes up the process id that it gives a client. The question leaves nothing prepared."""
    question = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
    return bool(await connection.execute(question, timeout=timeout) == "SELECT 1")
