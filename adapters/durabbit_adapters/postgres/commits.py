"""The store's part in the transactions of activities."""

import asyncio
import contextlib
from collections.abc import Sequence

import asyncpg

from durabbit.ports.commits import Barrier, Execute, Permit
from durabbit.ports.store import Contended, Lease, Renewal
from durabbit_adapters.postgres.database import Fetch, PostgresDatabase, impatiently

# The store's identity would not do, since a copy and a standby have it too.
_LOCATION = """
SELECT 'the database ' || quote_literal(current_database()) || ' of a server that started at '
    || to_char(pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US')
"""
_MOST_MILLISECONDS = 2**31 - 1
_CONTENDED_PAUSE = 0.5


class Commits:
    """The calls of `RecordsCommits`, as a part of `PostgresStore`."""

    _database: PostgresDatabase

    async def location(self, execute: Execute | None = None) -> str:
        if execute:
            return str((await execute(_LOCATION, ()))[0][0])
        with self._database.translated_errors():
            connection = await self._database.connect()
            try:
                return str(await connection.fetchval(_LOCATION))
            finally:
                await connection.close()

    async def enter(self, execute: Execute, permit: Permit) -> None:
        idle = min(round(1000 * permit.idle), _MOST_MILLISECONDS)
        await execute(self._database.statements["enter_transaction"], (permit.lease.task_id, str(idle)))

    async def record_commit(self, execute: Execute, permit: Permit, outcome: bytes) -> bool:
        lease = permit.lease
        arguments = lease.task_id, lease.fence, permit.place, permit.key, outcome, permit.despite_cancel
        return bool(await execute(self._database.statements["record_commit"], arguments))

    async def add_barrier(self, lease: Lease, keys: Sequence[str]) -> Barrier | None:
        async def end_transactions(fetch: Fetch) -> None:
            # Only a member of their role may end them. If this is none, the server's timeout does.
            with contextlib.suppress(asyncpg.InsufficientPrivilegeError):
                await fetch("end_transactions", lease.task_id, lease.fence)

        while True:
            await self._database.transact(end_transactions)
            try:
                with impatiently():  # The wait for a frozen transaction must hold no connection.
                    rows = await self._database.fetch("add_barrier", lease.task_id, lease.fence, keys)
            except Contended:
                await asyncio.sleep(_CONTENDED_PAUSE)
                continue
            if not rows:
                return None
            place, committed, outcomes, *news = rows[0]
            if place is not None:
                return Barrier(place, dict(zip(committed or (), outcomes or (), strict=True)), Renewal(*news))

    async def committed_outcomes(self, task_ids: Sequence[str]) -> dict[str, bytes]:
        return dict(await self._database.fetch("committed_outcomes", task_ids))

    async def prune_commits(self, limit: int) -> int:
        return sum(is_first for (is_first,) in await self._database.fetch("prune_commits", limit))
