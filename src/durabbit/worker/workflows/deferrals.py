"""What becomes of a run whose step this worker does not take: it is handed over, put off, or stalled.

Each of these commits a step that *waits*: it has no events, and leaves the inbox as it is. A build that
cannot take a run stores its refusal first, and stalls the run only if no live build is left to try.
"""

import contextlib
import math
import random
import time

from durabbit.connection.batcher import Batcher
from durabbit.connection.connection import Connection
from durabbit.connection.encryption.rules import report_missing
from durabbit.errors import MissingKey, UnreadableData
from durabbit.history import events as ev
from durabbit.history import stalls
from durabbit.history.failures import MAX_TRACEBACK_CHARACTERS
from durabbit.operations import control, resets
from durabbit.ports.store import Changed, Loaded, Step, StoredRun, TooLarge
from durabbit.runtime import arguments
from durabbit.runtime.shortfalls import Shortfall
from durabbit.telemetry import privacy
from durabbit.values import Status, storable
from durabbit.worker.agenda import Agenda
from durabbit.worker.builds.runs import Destination, RunPlacement
from durabbit.worker.settings import Settings
from durabbit.worker.workflows.cached_run import CachedRun
from durabbit.worker.workflows.loading import Loader
from durabbit.worker.workflows.watchdog import Watchdog

_LONGEST_STALL_PAUSE = 300
_TIMEOUTS_BETWEEN_RETRIES = 9
"""How many step timeouts a worker lets pass after it has paid for a costly stall, before it retries any."""
_STAYING_SECONDS = 5
_KEY_PAUSE = 1.0
_SEE_DIAGNOSE = "the cause is encrypted, and `durabbit diagnose` shows it"


class Deferrals:
    """Leaves runs to another build, or to a later time."""

    def __init__(
        self,
        connection: Connection,
        settings: Settings,
        agenda: Agenda,
        placement: RunPlacement,
        loader: Loader,
        watchdog: Watchdog,
        commit: Batcher[Step, Changed | None],
    ) -> None:
        self.next_retry = 0.0
        """Before which no costly stall is retried."""
        self._connection = connection
        self._settings = settings
        self._agenda = agenda
        self._placement = placement
        self._loader = loader
        self._watchdog = watchdog
        self._commit = commit

    # To another build

    def should_move(self, run: CachedRun) -> bool:
        """Whether a step from memory would pass over another build. If not, the run stays for a while."""
        if (build := run.standing.build) is not None and self._placement.seems_dead(build, run.route):
            return True  # It may have come back, and only a step from the store looks again.
        if self._placement.watch.is_alone:
            return False
        now = time.monotonic()
        if self._placement.destination(run.standing, run.route, may_offer=now > run.stays_until):
            return True
        self._let_stay(run)
        return False

    def _let_stay(self, run: CachedRun) -> None:
        """To move a run costs more than to begin one, so a newer build's capacity goes to new runs first."""
        if (now := time.monotonic()) > run.stays_until and self._placement.has_newer(run.standing, run.route):
            run.stays_until = now + _STAYING_SECONDS

    async def passes_over(self, run: CachedRun, loaded: Loaded, *, may_offer: bool) -> bool:
        """Hand the run over if its step is for another build, or stall it if that has no worker."""
        stored, placement = loaded.run, self._placement
        if stored.outcome is not None or stored.status == Status.PAUSED:
            return False
        standing = run.standing = await placement.standing_of(stored)
        if to := placement.destination(standing, stored.route, stored.worker, may_offer=may_offer):
            await self._hand_over(run, stored, loaded.now, to)
            return True
        if standing.pinned and standing.build != placement.build:
            await self.stall(run, loaded, stalls.pinned(standing.build))
            return True
        if not placement.watch.is_alone:
            self._let_stay(run)
        return False

    async def _hand_over(self, run: CachedRun, stored: StoredRun, now: float, to: Destination) -> None:
        """Release the run with the other worker's name on it, so that its news goes there from now on."""
        run.unload(self._watchdog)
        step = _unchanged(stored)
        step.worker, step.due, step.waits = to.worker, now, True
        if await self._commit(step) is None:
            run.woken = True
        else:
            self._placement.send(run.run_id, stored.route, to)

    # To a worker that has another encryption key

    async def leave_for_key(self, run: CachedRun, stored: StoredRun, error: MissingKey) -> None:
        """Hand the run to a worker of this build that has the key, or to another build, or put it off."""
        placement, now = self._placement, self._connection.clock.now()
        report_missing(error, self._connection.encryption)
        run.unload(self._watchdog)
        await placement.watch.refresh()
        fleet, encryption = placement.watch.fleet, self._connection.encryption
        # One that lacks a key of this worker's might hand the run straight back.
        wanted = {*(encryption.key_ids if encryption else ()), *filter(None, [error.key])}
        colleagues = {*fleet.addresses(placement.build, stored.route)} - {self._connection.address}
        able = [
            each for each in sorted(colleagues) if (keys := fleet.workers[each].keys) and wanted <= {*keys}
        ]
        to = Destination(random.choice(able)) if able else None
        if to is None and not placement.watch.is_alone:
            standing = run.standing = await placement.refuse(stored, str(error), None)
            if not placement.is_stalled(standing, stored.route):
                to = placement.destination(standing, stored.route)
        if to:
            await self._hand_over(run, stored, now, to)
        else:  # Chance decides whose sweep is first.
            await self.snooze(run, _unchanged(stored), now + _KEY_PAUSE * (1 + random.random()))

    # For later

    async def snooze(self, run: CachedRun, step: Step, due: float) -> None:
        """Release the run as it is, until this time."""
        step.due, step.waits = due, True
        if (changed := await self._commit(step)) is None:
            run.woken = True
        else:
            self._connection.notifier.tell_granted(changed.granted)
        self._agenda.expect(due)

    async def cause(self, run: CachedRun, stored: StoredRun, error: Exception) -> str:
        """Why the run stalls on this error. A costly one puts off this worker's retries."""
        position, text = run.execution.replaying_at if run.execution else None, str(error)
        if isinstance(error, TooLarge):
            text = stalls.too_large(f"the store has given up on it ({error})")
        if stalls.is_costly(text) and (now := self._connection.clock.now()) >= self.next_retry:
            rest = _TIMEOUTS_BETWEEN_RETRIES * self._settings.step_timeout
            self.next_retry = now + min(rest, _LONGEST_STALL_PAUSE)
        if position is None or not stored.reset_from or stalls.is_harmful(text):
            return text
        whole = await self._connection.load((run.run_id, 0))
        return resets.stall_of(whole, resets.Mismatch(position, text)) if whole else text

    async def refuse(self, run: CachedRun, loaded: Loaded, cause: str | Shortfall) -> None:
        """Leave a run that this build cannot take to one that can. If there is none, it is stalled."""
        stored, placement = loaded.run, self._placement
        format = run.execution.started.format if run.execution else None
        standing = run.standing = await placement.refuse(stored, cause, format)
        if placement.is_stalled(standing, stored.route):
            await self.stall(run, loaded, f"{cause}{placement.other_refusals(standing, stored.route)}")
            return
        run.unload(self._watchdog)
        run.step_bytes = 0
        if to := placement.destination(standing, stored.route):
            await self._hand_over(run, stored, loaded.now, to)
        else:  # The others would do no better after all.
            run.woken = True

    async def stall(self, run: CachedRun, loaded: Loaded, cause: str) -> None:
        """Try again later. The run's timeout needs none of its code, so that still passes."""
        stored, started = loaded.run, run.execution.started if run.execution else None
        run_log = run.log(stored)
        run.unload(self._watchdog)
        run.step_bytes = 0
        if started is None and (stalls.is_harmful(cause) or stored.pinned):
            with contextlib.suppress(
                UnreadableData, TooLarge
            ):  # This may be the very read that is too large.
                started = await self._loader.started(loaded)
        # To close a cron run would end its series.
        times_out = (
            started.deadline.timestamp() if started and started.deadline and not started.cron else math.inf
        )
        if times_out <= loaded.now:
            event = ev.RunTimedOut(at=ev.moment(loaded.now))
            await control.close(self._connection, stored, event, "timed out", None)
            run_log.warning("run %r timed out while it was stalled", stored.id)
            return
        step = step_after(stored)  # The one that failed may be half filled.
        step.status, step.stall = Status.STALLED, storable(cause, MAX_TRACEBACK_CHARACTERS)
        await self.snooze(run, step, min(self._next_try(loaded, cause), times_out))
        if step.stall != stored.stall:
            run_log = run_log.of_trouble(Status.STALLED, stored.workflow)
            shown = _SEE_DIAGNOSE if privacy.holders else arguments.without_values(step.stall)
            run_log.error("run %r is stalled: %s", stored.id, shown)

    def _next_try(self, loaded: Loaded, cause: str) -> float:
        due: float = loaded.now + min(2 ** min(loaded.run.stalls + 1, 9), _LONGEST_STALL_PAUSE)
        if stalls.is_costly(cause):  # By chance, so that no one run takes every retry.
            return max(due, self.next_retry + random.random() * min(self._settings.step_timeout, 10))
        return due


def _unchanged(stored: StoredRun) -> Step:
    """An empty step under which a run stays stalled, as it is until some worker has taken a real one."""
    step = step_after(stored)
    if stored.stall:
        step.status, step.stall = Status.STALLED, stored.stall
    return step


def step_after(stored: StoredRun) -> Step:
    """An empty step that follows the run as it was read."""
    return Step(
        run_id=stored.run_id, seq=stored.seq, taken=stored.taken, saw_cancel=stored.cancel is not None
    )
