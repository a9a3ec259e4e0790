"""Looks at the schema's version and the server's settings, and migrates nothing."""

from durabbit.ports.inspection import StoreReport
from durabbit_adapters import sql
from durabbit_adapters.postgres import schema
from durabbit_adapters.postgres.database import Database

_MUST_NOT_BE_OFF = ("fsync", "synchronous_commit")


async def inspect(database: Database) -> StoreReport:
    name = database._address.schema
    with database._translated():
        connection = await database._connect()
        try:
            has_version = await connection.fetchval(
                "SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = "
                "'version')",
                f'"{name}".meta',
            )
            version = await connection.fetchval(f'SELECT version FROM "{name}".meta') if has_version else 0
            off = await connection.fetch(
                "SELECT name FROM pg_settings WHERE name = ANY($1) AND setting = 'off'", _MUST_NOT_BE_OFF
            )
        finally:
            connection.terminate()
    hazards = [f"{row[0]} is off, so a crash of the server can undo commits. Turn it on." for row in off]
    latest, _ = sql.missing_migrations(schema.PACKAGE, 0)[-1]
    return StoreReport(f"PostgreSQL at {database.shown}", version, latest, hazards)
