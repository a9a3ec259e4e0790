"""An app's builds, and the runs that need them, for people and scripts."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from durabbit.connection.connection import Connection
from durabbit.errors import Unavailable
from durabbit.history import events as ev
from durabbit.operations import retirement
from durabbit.operations.builds import Survey, refusals_of
from durabbit.operations.retirement import Retirement
from durabbit.values import Status


@dataclass(frozen=True)
class BuildInfo:
    """A build that has workers, or that open runs need."""

    name: str | None
    """None stands for the workers and the runs from before builds."""
    workers: int
    needed_by: int
    """How many open runs no newer build is known to take."""
    unjudged: int
    """How many of those the newest build that serves them has yet to try."""
    pinned: int
    """How many of those are pinned."""
    first_seen: datetime | None


@dataclass(frozen=True)
class NeedingRun:
    """An open run that needs a build, and why."""

    id: str
    run_id: str
    workflow: str
    status: Status
    reason: Literal["differs", "pinned", "not judged yet", "no newer build"]
    refused_by: str | None
    """The newer build on which it differs."""
    difference: str | None
    """The first that this build found. Like a stalled run's error, it may hold the run's values."""


async def listed(survey: Survey) -> list[BuildInfo]:
    """The builds that have workers or are needed, newest first."""
    found, unjudged = [], await survey.count_unjudged()
    for name, build in survey.known.items():
        counts = survey.counts_needing(name)
        needed_by = sum(each.count for each in counts)
        if counts or name in survey.fleet.builds:
            info = BuildInfo(
                name=name or None,
                workers=sum(worker.build == name for worker in survey.fleet.workers.values()),
                needed_by=needed_by,
                unjudged=min(unjudged[name], needed_by),  # The two were not read at one instant.
                pinned=sum(each.count for each in counts if each.pinned),
                first_seen=ev.moment(build.first_seen) if build.first_seen else None,
            )
            found.append(info)
    return found


async def runs_needing(survey: Survey, build: str, after: str = "") -> AsyncIterator[NeedingRun]:
    """The runs that need the build and whose run id is above `after`, oldest first."""
    async for run in survey.runs_needing(build, after):
        which = run.id, run.run_id, run.workflow, Status(run.status)
        if (judge := survey.judge_of(run)) is None:
            yield NeedingRun(*which, "pinned" if run.pinned else "no newer build", None, None)
        elif refusal := refusals_of(run).get(judge):
            yield NeedingRun(*which, "differs", judge, refusal.difference)
        else:
            yield NeedingRun(*which, "not judged yet", None, None)


async def obstacles_until_none(connection: Connection, wish: Retirement) -> AsyncIterator[list[str]]:
    """What keeps the builds from stopping, at each look. A store that is away is one such thing."""
    while True:
        began = connection.clock.uptime()
        try:
            left = await wish.obstacles(connection)
        except Unavailable as error:
            left = [str(error)]
        if not left:
            return
        took = connection.clock.uptime() - began
        yield left
        await asyncio.sleep(max(retirement.POLL_SECONDS, min(3 * took, 10)))  # A count may be costly.
