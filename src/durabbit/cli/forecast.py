"""What a deploy would do to each run that `durabbit replay` has tried."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from durabbit.cli.text import counted
from durabbit.connection.fleet import Fleet
from durabbit.operations import builds
from durabbit.ports.store import StoredRun


class Outlook(StrEnum):
    """What becomes of an open run."""

    MOVES = "moves"
    STAYS_BEHIND = "stays_behind"
    PINNED = "pinned"
    STALLS = "stalls"


@dataclass(frozen=True)
class Forecast:
    """One history's result."""

    source: str
    error: str | None
    outlook: Outlook | None = None
    """None for a file or a closed run."""
    stays_on: str | None = None

    @property
    def stays(self) -> bool:
        return self.outlook in (Outlook.STAYS_BEHIND, Outlook.PINNED)


def of_run(source: str, problem: str | None, run: StoredRun | None, fleet: Fleet, incoming: str) -> Forecast:
    """The forecast for a run in which the `incoming` build has found this problem, or none."""
    if run is None or run.outcome is not None:
        return Forecast(source, problem)
    if is_pinned := run.pinned and run.build != incoming:
        problem = f"it is pinned to build {builds.quoted(run.build)}"
    if problem is None:
        return Forecast(source, None, Outlook.MOVES)
    if (keeper := builds.keeper_of(run, fleet, incoming)) is None:
        return Forecast(source, problem, Outlook.STALLS)
    return Forecast(source, problem, Outlook.PINNED if is_pinned else Outlook.STAYS_BEHIND, keeper or None)


def summary(forecasts: Iterable[Forecast]) -> Iterator[str]:
    """A line for each outlook and build, but for the runs that move."""
    groups = Counter((each.outlook, each.stays_on) for each in forecasts)
    for (outlook, build), number in groups.most_common():
        runs, where = counted(number, "run"), f"build {builds.quoted(build)}"
        match outlook:
            case Outlook.STAYS_BEHIND:
                yield f"{runs} would stay behind on {where}, which must keep a worker"
            case Outlook.PINNED:
                yield f"{runs} would stay pinned to {where}, which must keep a worker"
            case Outlook.STALLS:
                yield f"{runs} would stall, since no live build is known to take them"
