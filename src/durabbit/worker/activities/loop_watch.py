"""Watches a worker's event loop from another thread, and says in the log what blocks it."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterable

from durabbit import cpython
from durabbit.runtime import frames
from durabbit.telemetry.logs import log
from durabbit.worker.activities.attempt import Attempt
from durabbit.worker.activities.leases import Claim, Leases

STUCK_LEASES = 10
_LONGEST_TICK = 0.5
_REMINDER_SECONDS = 60
_MOST_NAMED = 5


class LoopWatch:
    """Asks the loop for a sign of life at each tick. It is made on the loop's own thread."""

    def __init__(self, leases: Leases, lease: float, uptime: Callable[[], float]) -> None:
        self._leases = leases
        self._lease = lease
        self._uptime = uptime
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._asked: float | None = None
        """When the loop was asked, if it has yet to answer."""
        self._blocker: str | None = None
        """The activity that the loop was in at the last tick."""
        self._told: dict[str, float] = {}

    @property
    def blocked_for(self) -> float:
        """The seconds for which the loop has not turned."""
        return 0.0 if (asked := self._asked) is None else self._uptime() - asked

    @property
    def is_stuck(self) -> bool:
        """Whether the loop has not turned for so long that its worker counts as dead."""
        return self.blocked_for > STUCK_LEASES * self._lease

    async def run(self) -> None:
        """Tick for ever, on another thread's loop."""
        tick = min(self._lease / 6, _LONGEST_TICK)
        while True:
            if self._asked is None:
                self._asked, self._blocker = self._uptime(), None
                with contextlib.suppress(RuntimeError):  # The loop has closed, and so is stuck for good.
                    self._loop.call_soon_threadsafe(self._answer)
            else:
                self._look_for_blocker()
            before = self._uptime()
            await asyncio.sleep(tick)
            if (pause := self._uptime() - before) > self._lease / 2:
                self._report_standstill(pause)

    def _answer(self) -> None:
        self._asked = None

    def _look_for_blocker(self) -> None:
        """One sighting says little, since a loop that is only busy is always in some activity."""
        claim = self._claim_of(asyncio.current_task(self._loop))
        before, self._blocker = self._blocker, claim.call.name if claim else None
        if claim and before == self._blocker and self._is_news(claim.call.name):
            site = frames.innermost_site(cpython.frame_in_thread(self._thread))
            claim.log().warning(
                "run %r: activity %s blocks the event loop at %s, which has not turned for %.1f s. "
                "All else in this worker waits. Make it a plain def, or await only what does not block.",
                *(claim.spec.id, claim.call.name, site, self.blocked_for),
            )
        if self.is_stuck and self._is_news("the loop is stuck"):
            log.error(
                "the event loop has not turned for %.0f s, so this worker stops renewing its leases",
                self.blocked_for,
            )

    def _claim_of(self, task: object) -> Claim | None:
        for claim in list(self._leases.held.values()) if task else ():
            if isinstance(attempt := claim.running, Attempt) and attempt.task is task:
                return claim
        return None

    def _report_standstill(self, seconds: float) -> None:
        running = [claim for claim in list(self._leases.held.values()) if isinstance(claim.running, Attempt)]
        if running and self._is_news("the process stood still"):
            log.warning(
                "this process stood still for %.1f s while it ran %s. Unless it was frozen from outside, "
                "one of those held the GIL, and should have process=True.",
                *(seconds, _names_of(running)),
            )

    def _is_news(self, subject: str) -> bool:
        now = self._uptime()
        if is_news := subject not in self._told or now - self._told[subject] > _REMINDER_SECONDS:
            self._told[subject] = now
        return is_news


def _names_of(claims: Iterable[Claim]) -> str:
    named = [*{each.call.name: f"{each.call.name} (run {each.spec.id!r})" for each in claims}.values()]
    return ", ".join(named[:_MOST_NAMED]) + (" and more" if named[_MOST_NAMED:] else "")
