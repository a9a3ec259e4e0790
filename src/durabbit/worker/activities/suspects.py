"""Finds out which activity takes its worker down, without charging those that ran beside it again and again.

A task whose worker was lost is a *suspect*, until an attempt of it ends by itself. Each attempt of a suspect
begins with a *probation*, and is stored with the task before it starts, so that whoever takes the task over
knows how it was lost.

| the attempt that was lost           | is charged to the policy | and the next one                          |
|-------------------------------------|--------------------------|-------------------------------------------|
| was no suspect's                    | yes                      | starts when it is due, as after a deploy  |
| ran beside other suspects           | no                       |                                           |
| was the only suspect on its worker  | yes                      |                                           |
| was on probation                    |                          | shares that with nine others, then none   |
| had passed its probation            |                          | shares that with any number               |

A suspect that has passed its probation lets the next ones in, so long attempts do not run one at a time. The
probation doubles with each loss, so an activity that is slow to kill is caught too.

A call that holds the GIL stops its worker's renewals, so a suspect's third execution has a long lease.
"""

import math
import random
from collections.abc import Awaitable, Callable

from msgspec import structs

from durabbit.connection.batcher import Batcher
from durabbit.connection.clock import Alarm
from durabbit.connection.connection import Connection
from durabbit.connection.task_specs import Suspicion, Trial
from durabbit.errors import WorkerLost
from durabbit.history import events as ev
from durabbit.history.failures import Failure
from durabbit.ports.background import ignore_outcome
from durabbit.worker.activities.leases import Claim, Leases
from durabbit.worker.activities.outcome import AttemptOutcome, Release, Retry

GROUPS = (math.inf, 10, 1)
"""How many suspects may be on probation in a worker, by the strikes of the one that has most."""
_LONGEST_PROBATION = 10
"""In leases."""
_MOST_FORGIVEN = 20
_MOST_STRIKES = 10
"""After so many losses on its own, the culprit fails even if its policy would go on."""
_SHORTEST_WAIT, _LONGEST_WAIT = 0.2, 5.0


class SuspectAttempts:
    """Judges lost attempts, and says when a suspect may start in this worker."""

    def __init__(self, connection: Connection, leases: Leases, lease: float) -> None:
        self._clock = connection.clock
        self._leases = leases
        self._lease = lease
        self._asking: dict[Claim, None] = {}
        self._admitted: dict[Claim, Trial] = {}
        self._on_probation: dict[Claim, Alarm] = {}
        self._last_admission = 0.0
        self._review: Batcher[Claim, None] = Batcher(connection.background, self._review_all)

    def forgives(self, claim: Claim) -> bool:
        """Count the loss of a claimed task's last attempt, and say whether others may have caused it."""
        before = claim.progress.suspicion or Suspicion()
        trial = before.trial if before.trial and before.trial.fence == claim.task.fence - 1 else None
        strikes = before.strikes if trial is None else before.strikes + 1 if trial.on_probation else 0
        was_alone = trial is not None and trial.alone
        claim.suspect(Suspicion(before.losses + 1, strikes, before.alone + was_alone))
        return not was_alone and 0 < before.losses <= _MOST_FORGIVEN

    async def try_out(self, claim: Claim, execute: Callable[[], Awaitable[AttemptOutcome]]) -> AttemptOutcome:
        """Execute a suspect, or put it back until there may be room for it. `forget` must follow."""
        self._asking[claim] = None
        await self._review(claim)
        if claim not in self._admitted:
            now = self._clock.now()
            wait = min(max(now - self._last_admission, _SHORTEST_WAIT), _LONGEST_WAIT)
            return Release(due=now + wait * random.uniform(0.5, 1))
        outcome = await execute()
        if not isinstance(outcome, Release) or outcome.due:  # It has ended by itself.
            claim.suspect(None)
        return outcome

    def forget(self, claim: Claim) -> None:
        """Let go of a claim whose outcome has been recorded."""
        self._asking.pop(claim, None)
        self._admitted.pop(claim, None)
        if alarm := self._on_probation.pop(claim, None):
            alarm.cancel()

    async def _review_all(self, claims: list[Claim]) -> list[None]:
        """Admit those that fit, and store what that means for every suspect here, before any starts."""
        newcomers = self._admit([claim for claim in claims if claim in self._asking])
        changed = []
        for claim, before in self._admitted.items():
            alone = len(self._on_probation) == 1 if claim in newcomers else before.alone and not newcomers
            self._admitted[claim] = trial = Trial(claim.task.fence, alone, claim in self._on_probation)
            if (suspicion := claim.progress.suspicion) and suspicion.trial != trial:
                claim.suspect(structs.replace(suspicion, trial=trial))
                changed.append(claim)
        await self._leases.store_progress(changed)
        return [None] * len(claims)

    def _admit(self, asking: list[Claim]) -> dict[Claim, None]:
        most, newcomers = min(map(_group_of, self._on_probation), default=math.inf), dict[Claim, None]()
        for claim in asking:
            del self._asking[claim]
            if len(self._on_probation) < min(most, _group_of(claim)):
                most, newcomers[claim] = min(most, _group_of(claim)), None
                self._begin_probation(claim)
        return newcomers

    def _begin_probation(self, claim: Claim) -> None:
        def end() -> None:
            del self._on_probation[claim]
            self._review(claim).add_done_callback(ignore_outcome)

        leases = min(2 ** (_suspicion_of(claim).losses - 1), _LONGEST_PROBATION)
        self._admitted[claim] = Trial(claim.task.fence)
        self._on_probation[claim] = self._clock.alarm(leases * self._lease, end)
        self._last_admission = self._clock.now()


def verdict(claim: Claim, outcome: AttemptOutcome) -> AttemptOutcome:
    """The outcome of a lost attempt, changed to say so if its activity is the likely cause."""
    suspicion = claim.progress.suspicion
    if not (claim.task.lost and suspicion and suspicion.alone and suspicion.strikes):
        return outcome
    failure = Failure(
        WorkerLost.__name__,
        f"its worker was lost {suspicion.losses} times in a row, and {suspicion.alone} of those with no "
        "other suspect beside it. So the activity probably kills its worker, or holds the GIL for longer "
        "than a lease. Give it process=True.",
    )
    if isinstance(outcome, ev.ActivityGaveUp) and outcome.failure.type == failure.type:
        return structs.replace(outcome, failure=failure)
    if not isinstance(outcome, Retry):
        return outcome
    note = outcome.note = structs.replace(outcome.note, failure=failure)
    if min(suspicion.alone, suspicion.strikes) < _MOST_STRIKES:
        return outcome
    return ev.ActivityGaveUp(
        at=note.at, number=note.number, name=note.name, attempts=note.attempt, failure=failure
    )


def _suspicion_of(claim: Claim) -> Suspicion:
    return claim.progress.suspicion or Suspicion()


def _group_of(claim: Claim) -> float:
    return GROUPS[min(_suspicion_of(claim).strikes, len(GROUPS) - 1)]
