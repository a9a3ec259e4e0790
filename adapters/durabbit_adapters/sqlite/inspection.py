"""Looks at the schema's version, and makes no file."""

import contextlib
import os
import sqlite3

from durabbit.ports.inspection import StoreReport
from durabbit_adapters import sql
from durabbit_adapters.sqlite.database import Database


def inspect(database: Database) -> StoreReport:
    version, path = 0, database._path
    if os.path.exists(path):
        with database._translated(), contextlib.closing(sqlite3.connect(path)) as connection:
            if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'durabbit_meta'").fetchall():
                [(version,)] = connection.execute("SELECT version FROM durabbit_meta").fetchall()
    latest, _ = sql.missing_migrations(__package__, 0)[-1]
    return StoreReport(f"SQLite at {path}", version, latest)
