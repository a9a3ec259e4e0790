"""The store for production: PostgreSQL through asyncpg."""

from durabbit_adapters.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
