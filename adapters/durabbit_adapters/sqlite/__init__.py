"""The default store: one SQLite file, shared by the processes of one host."""

from durabbit_adapters.sqlite.store import SQLiteStore

__all__ = ["SQLiteStore"]
