"""An empty database for each measurement, so that none inherits another's rows."""

import contextlib
import os
import uuid
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import asyncpg


def unique_name() -> str:
    return f"bench_{uuid.uuid4().hex[:8]}"


@contextlib.asynccontextmanager
async def scratch_database() -> AsyncIterator[str]:
    """Yields the URL of a new database on the server at PG_URL, and drops it afterwards."""
    server, name = os.environ["PG_URL"], unique_name()
    admin = await asyncpg.connect(server)
    try:
        await admin.execute(f"CREATE DATABASE {name}")
        yield urlsplit(server)._replace(path=f"/{name}").geturl()
    finally:
        await admin.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
        await admin.close()
