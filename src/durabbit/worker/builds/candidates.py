"""The rule for which builds may take a run's next step. It does no I/O.

Of the builds that live on the run's route:

1. A pinned run has only its own build, which is the one that took its latest step.
2. While a run's own build lives, it has no older one, unless its own has refused to enter the history.
3. Of those that are left, the *candidates* are the ones that would do it the least harm, by their refusals.
4. A build that is retiring is no candidate beside a newer one, so that no run comes to need it again.
5. If all would stall it, one retries it: its own build, or else the newest.

The newest candidate that has free capacity takes the step. If none has, any candidate may.
"""

from collections.abc import Mapping, Sequence
from typing import Self

from msgspec import Struct

from durabbit.connection.fleet import BEFORE_BUILDS, newness
from durabbit.history import refusals
from durabbit.history.refusals import Harm, Refusal
from durabbit.ports.store import Step, StoredBuild, StoredRun
from durabbit.runtime.shortfalls import Wariness


class Standing(Struct, frozen=True):
    """What the rule needs to know of a run. The default is that of a new one."""

    build: str | None = None
    pinned: bool = False
    is_entered: bool = False
    refusals: Mapping[str, Refusal] = {}
    dead_build: StoredBuild | None = None
    """Its own, if the run is open and that has no worker for it."""

    @classmethod
    def of(cls, run: StoredRun) -> Self:
        found = refusals.read(run.refusals, run.base, (run.seq, run.taken))
        if run.build in found and found[run.build].seq < run.seq:  # It has taken a step since.
            del found[run.build]
        return cls(run.build, run.pinned, run.seq > run.base + 1, found)

    def after(self, step: Step) -> "Standing":
        """Once this step, which has events, is committed."""
        if self.build == step.build and self.pinned == step.pinned and not self.refusals:
            return self
        kept = {
            name: each for name, each in self.refusals.items() if each.taken is None and name != step.build
        }
        return Standing(step.build, step.pinned, True, kept)

    def is_checked_by(self, build: str) -> bool:
        """Whether this build's replay must be wary. Its own history need not be, except to find a tie."""
        is_own = self.is_entered and self.build == build
        return not is_own or any(each.harm is Harm.LOSES for each in self.refusals.values())

    def harm_of(self, build: str) -> Harm:
        """What this build is known to do to the run."""
        return self.refusals[build].harm if build in self.refusals else Harm.NONE


def eligible(run: Standing, live: Sequence[StoredBuild]) -> list[StoredBuild]:
    """Those that the first two points leave. Here and below, builds are in order, the newest first."""
    own = next((build for build in live if build.name == run.build), None)
    if run.pinned:
        return [own] if own else []
    if own and (run.is_entered or own.name not in run.refusals):
        return [build for build in live if newness(build) >= newness(own)]
    # The workers from before builds cannot read a history in which a build has taken a step.
    return [build for build in live if run.build is None or build.name != BEFORE_BUILDS.name]


def candidates(run: Standing, live: Sequence[StoredBuild]) -> list[str]:
    """The builds that may take the run's next step. There is none for a run that is pinned to a dead one."""
    builds = eligible(run, live)
    names = [build.name for build in builds]
    least = min(map(run.harm_of, names), default=Harm.NONE)
    if least is Harm.STALLS:
        return [last_resort(run, names)]
    best = [build for build in builds if run.harm_of(build.name) is least]
    return [build.name for build in best if build is best[0] or not build.retiring]


def last_resort(run: Standing, names: Sequence[str]) -> str:
    """The one of these candidates for which the run waits if none has free capacity."""
    return next((name for name in names if name == run.build), names[0])


def is_stalled(run: Standing, live: Sequence[StoredBuild]) -> bool:
    """Whether no live build can take the run."""
    return all(run.harm_of(build.name) is Harm.STALLS for build in eligible(run, live))


def wariness(run: Standing, live: Sequence[StoredBuild], own: StoredBuild) -> Wariness | None:
    """What this build must leave to another.

    A field that only older code has was removed on purpose, unless another has taken its place. Builds that
    all lose one tie, as over a key that none of them knows, and then the newest takes the run.
    """
    rivals, harm = [each for each in eligible(run, live) if each.name != own.name], run.harm_of(own.name)
    later = [each for each in rivals if each.first_seen > own.first_seen and not run.harm_of(each.name)]
    is_outdone = any(newness(each) > newness(own) for each in later)
    dead = run.dead_build
    is_awaited = dead is not None and dead.first_seen > own.first_seen and newness(dead) > newness(own)
    found = Wariness(
        rejections=harm < Harm.REJECTS and any(run.harm_of(each.name) < Harm.REJECTS for each in rivals),
        lost_fields=is_awaited or (harm < Harm.LOSES and bool(later)),
        renamed_fields=harm < Harm.LOSES and any(run.harm_of(each.name) <= Harm.LOSES for each in rivals),
        newer_code=harm < Harm.LOSES and is_outdone,
        unknown_signals=harm < Harm.DOUBTS and is_outdone,
        awaited_build=run.build if is_awaited else None,
    )
    return found if any(found) else None
