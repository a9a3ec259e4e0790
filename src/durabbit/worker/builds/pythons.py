"""Keeps two minor versions of Python from sharing a build, since asyncio orders work differently in each.

A name belongs to the version that first used it. The store learns that from a *mark*: a build's row under a
name that no worker can have.
"""

import sys

from durabbit.connection.connection import Connection
from durabbit.telemetry.logs import log

MINOR = sys.version_info.minor
_MINORS = range(11, 40)


async def name_of(connection: Connection, build: str) -> str:
    """The name under which this process runs the build."""
    store, app = connection.store, connection.app
    own = await store.add_build(app, _mark(build, MINOR))
    marks = await store.builds(app, [_mark(build, minor) for minor in _MINORS])
    if (first := marks[-1] if marks else own).name == own.name:
        return build
    name = f"{build[-90:]}-py3{MINOR}"
    log.warning("build %r was first seen as %r, so this worker's build is %r", build, first.name, name)
    return name


def _mark(build: str, minor: int) -> str:
    return f"{build} on Python 3.{minor}"
