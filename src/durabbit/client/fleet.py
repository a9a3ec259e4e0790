"""The workers of an app, as they last reported themselves."""

from dataclasses import dataclass
from datetime import datetime

from durabbit.connection import routes, task_specs
from durabbit.connection.connection import Connection
from durabbit.connection.routes import Route
from durabbit.history import events as ev


@dataclass(frozen=True)
class WorkerInfo:
    """A live worker, as it last reported itself."""

    host: str
    pid: int
    version: str
    """Of durabbit."""
    started_at: datetime
    seen_at: datetime
    slots: int
    busy: int
    queues: list[str]
    workflows: list[str]
    activities: list[str]
    build: str | None = None
    """None for a worker from before builds."""


async def workers(connection: Connection) -> list[WorkerInfo]:
    """The app's live workers, by host and process."""
    found = map(_described, task_specs.read_workers(await connection.store.workers(connection.app)).values())
    return sorted(found, key=lambda worker: (worker.host, worker.pid))


def _described(stored: task_specs.Registration) -> WorkerInfo:
    served = [route for route in map(Route.parse, stored.routes) if not route.name.startswith("durabbit.")]
    return WorkerInfo(
        host=stored.host,
        pid=stored.pid,
        version=stored.version,
        started_at=ev.moment(stored.started),
        seen_at=ev.moment(stored.seen),
        slots=stored.slots,
        busy=stored.busy,
        queues=sorted({route.queue for route in served}),
        workflows=sorted({route.name for route in served if route.kind == routes.RUNS}),
        activities=sorted({route.name for route in served if route.kind != routes.RUNS}),
        build=stored.build or None,
    )
