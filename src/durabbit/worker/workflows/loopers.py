"""What a worker has learnt of workflow code that loops for ever, so that it pays for each loop only twice."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from durabbit.runtime.frames import Site

_RUNS_THAT_PROVE_IT = 2
_REMEMBERED_SECONDS = 600
_LONGEST_REST = 1.0


@dataclass
class _Loops:
    """Where the code of one workflow was while it was being timed out, and in which runs."""

    sites: set[Site] = field(default_factory=set)
    ids: set[str] = field(default_factory=set)
    stopped_at: float = 0.0
    rests_until: float = 0.0


class Loopers:
    """The workflows whose code has been stopped for not waiting. Times are by the monotonic clock.

    One run's slow step says little of its workflow's other runs. Once two have been stopped, the others are
    stopped early if they linger in the same lines, and are given the whole step timeout only when retried.
    """

    def __init__(self) -> None:
        self.known: dict[str, _Loops] = {}
        self._retried: str | None = None

    @contextlib.contextmanager
    def retry(self, id: str) -> Iterator[None]:
        """Give this run's code the whole step timeout, for the length of the block."""
        self._retried = id
        try:
            yield
        finally:
            self._retried = None

    def note(self, workflow: str, id: str, sites: Collection[Site], seconds: float, now: float) -> None:
        """Remember a stop. The workflow then rests, which leaves most of the worker's time to others."""
        loops = self.known.setdefault(workflow, _Loops())
        loops.sites.update(sites)
        if len(loops.ids) < _RUNS_THAT_PROVE_IT:
            loops.ids.add(id)
        loops.stopped_at, loops.rests_until = now, now + min(3 * seconds, _LONGEST_REST)

    def sites_for(self, workflow: str, id: str, now: float) -> Collection[Site]:
        """The lines at which this run's code is to be stopped early."""
        if (loops := self.known.get(workflow)) is None or id == self._retried:
            return ()
        if now > loops.stopped_at + _REMEMBERED_SECONDS:
            del self.known[workflow]
            return ()
        return loops.sites if len(loops.ids) >= _RUNS_THAT_PROVE_IT or id in loops.ids else ()

    def rest_of(self, workflow: str, now: float) -> float:
        """For how many more seconds the workflow's code must not run."""
        return loops.rests_until - now if (loops := self.known.get(workflow)) else 0.0
