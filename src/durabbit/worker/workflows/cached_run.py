"""The record of one run in a worker's memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from durabbit.connection.messages import QueryRequest
from durabbit.ports.store import StoredRun
from durabbit.runtime.execution import Execution
from durabbit.telemetry.logs import RunLog, fields_of, log_of
from durabbit.worker.builds.candidates import Standing
from durabbit.worker.results import TaskResult
from durabbit.worker.workflows.seats import Seats
from durabbit.worker.workflows.watchdog import Watchdog

_NEW = Standing()


@dataclass(eq=False, slots=True)
class CachedRun:
    """A run in a worker's memory: its code, its position in the store, and its news."""

    run_id: str
    route: str = ""
    priority: int = 0
    key: int = 0
    """As the hint of its start had it."""
    execution: Execution | None = None
    """None while it is unloaded."""
    generation: int = 0
    seq: int = 0
    taken: int = 0
    due: float | None = None
    """When its latest step left it due."""
    opening_bytes: int = 0
    """Those of its history's first event."""
    counted: int = 0
    """How much of its size the cache has counted."""
    claimed_at: float = 0.0
    """When this worker last asked for its lease."""
    shared_until: float = 0.0
    """Until when to expect other workers to take steps of this run."""
    signalled_until: float = 0.0
    """Until when to expect signals or updates in its inbox."""
    refused_ends: int = 0
    """How many final steps in a row the store has refused."""
    step_bytes: int = 0
    """How large its next step had grown when it found no seat, and was dropped."""
    reads_whole_inbox: bool = False
    """Set when a step on a part of its inbox has tried to end the run, or to count its signals."""
    standing: Standing = _NEW
    """As it was at the run's latest load."""
    stays_until: float = 0.0
    """Until when its results do not move it to a newer build, since that has just had no capacity."""
    was_declined: bool = False
    """Whether an offer of it has failed, so that its next step is not offered again."""
    seats: dict[str, Seats] = field(default_factory=dict)
    """Where it has a seat, by what for."""
    waits_for_seat: bool = False
    recording: Sequence[TaskResult] = ()
    """The results in the step that is under way."""

    may_be_unbegun: bool = False
    """Whether it is an activity alone that its queue has brought, and that has not been read yet."""
    has_crossed_broker: bool = False
    """Whether it was, and had not begun. Its call need then not cross the broker again."""
    adopted: bool = False
    woken: bool = False
    results: list[TaskResult] = field(default_factory=list)
    queries: list[QueryRequest] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The bytes of the history that its code has been fed."""
        return self.opening_bytes + self.execution.size if self.execution else 0

    def unload(self, watchdog: Watchdog) -> None:
        """Drop its code, so that its next step must replay it."""
        execution, self.execution, self.seq = self.execution, None, 0
        if execution:
            watchdog.unload(execution.instance)
            execution.instance.loop.owner = None  # Without that cycle, most of the run is freed at once.

    def log(self, stored: StoredRun) -> RunLog:
        """A log whose lines name the run, and have its trace and its context while it is loaded."""
        if self.execution:
            return log_of(self.execution.instance, self.run_id)
        return RunLog(fields_of(stored.id, self.run_id, None))

    def decline_results(self) -> None:
        """Send the results that wait for its next step to its inbox, which outlives this worker."""
        results, self.results = self.results, []
        for result in results:
            result.answer(False)

    def drop_news(self) -> None:
        """Forget what it was to be served for. The sweeper and the senders of queries bring that again."""
        self.decline_results()
        self.queries = []
        self.adopted = self.woken = False

    def leave_seats(self) -> None:
        """Give up every seat that it has."""
        while self.seats:
            self.seats.popitem()[1].leave()
