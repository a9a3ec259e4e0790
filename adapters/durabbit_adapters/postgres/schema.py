"""The statements and migrations, for a schema of any name. Their files call it `durabbit`."""

import re
from typing import Any

import asyncpg

from durabbit.errors import ConfigurationError
from durabbit_adapters import sql
from durabbit_adapters.postgres.address import DEFAULT_SCHEMA

PACKAGE = "durabbit_adapters.postgres"

_MIGRATION_LOCK = int.from_bytes(b"durabbit")
_QUALIFIER = re.compile(rf"\b{DEFAULT_SCHEMA}\.")
_CLASHES = (asyncpg.DuplicateTableError, asyncpg.DuplicateFunctionError, asyncpg.UndefinedColumnError)


def in_schema(name: str, text: str) -> str:
    return text if name == DEFAULT_SCHEMA else _QUALIFIER.sub(f'"{name}".', text)


async def migrate(connection: Any, name: str) -> str:
    """Within a transaction. Returns the store's identity."""
    await connection.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    # From the catalog's tables, since its caches may lack what the last holder of the lock made.
    has_schema, has_tables = await connection.fetchrow(
        "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1), "
        "EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'meta')",
        name,
    )
    if not has_schema:
        await connection.execute(f'CREATE SCHEMA "{name}"')
    read_meta = f'SELECT version, identity FROM "{name}".meta'
    try:
        current = await connection.fetchval(read_meta) if has_tables else 0
        for version, script in sql.missing_migrations(PACKAGE, current):
            await connection.execute(in_schema(name, script))
            await connection.execute(f'UPDATE "{name}".meta SET version = $1', version)
    except _CLASHES as error:
        raise ConfigurationError(
            f"the schema {name!r} holds something else under a name that durabbit needs ({error.args[0]}). "
            "Give durabbit a schema of its own, with schema=NAME in the store URL."
        ) from None
    return str(await connection.fetchval(read_meta, column=1))
