"""Applies the rule in `candidates` for one worker: says where a run should go, and stores its refusals."""

import random
from collections.abc import Collection
from typing import NamedTuple

from msgspec import structs

from durabbit.connection.batcher import Batcher
from durabbit.connection.connection import Connection
from durabbit.connection.fleet import BEFORE_BUILDS
from durabbit.connection.messages import QueryRequest, RunReady
from durabbit.history import refusals
from durabbit.history.refusals import Harm, Refusal
from durabbit.ports.store import StoredBuild, StoredRun, Verdict
from durabbit.runtime.execution import Execution
from durabbit.runtime.shortfalls import Shortfall, Wariness
from durabbit.worker.builds import candidates, first_release
from durabbit.worker.builds.candidates import Standing
from durabbit.worker.builds.offers import Offers
from durabbit.worker.builds.watch import FleetWatch
from durabbit.worker.settings import Settings

_MOST_HOPS = 16
"""A query is dropped after so many, as between workers whose views differ. Its sender repeats it."""


class Destination(NamedTuple):
    """Another build's worker, which should have a run."""

    worker: str | None
    """None for those from before builds, which only the run's queue reaches."""
    insists: bool = True
    """False if the run may stay where it is, should that worker be full."""


class RunPlacement:
    """Where the runs that reach one worker belong."""

    def __init__(self, connection: Connection, settings: Settings, watch: FleetWatch, offers: Offers) -> None:
        self.build = settings.build
        self._connection = connection
        self.watch = watch
        self._offers = offers
        self._find_build: Batcher[str, StoredBuild | None] = Batcher(
            connection.background, self._find_builds, key=lambda _: object()
        )
        self.store_verdict: Batcher[Verdict, bool] = Batcher(
            connection.background,
            connection.store.judge,
            key=_run_of,
            contended=connection.contended,
            run=_run_of,
        )

    async def standing_of(self, run: StoredRun) -> Standing:
        """The run's standing, with a view of the fleet that is fresh enough to act on it."""
        standing = first_release.with_their_stall(Standing.of(run), run)
        if run.build is None or not self.seems_dead(run.build, run.route):
            return standing
        await self.watch.refresh()  # Its build may be new, and not dead.
        if run.outcome is not None or not self.seems_dead(run.build, run.route):
            return standing
        return structs.replace(standing, dead_build=await self._find_build(run.build))

    def seems_dead(self, build: str, route: str) -> bool:
        """Whether it is another build, for which the latest view of the fleet has no worker."""
        return build != self.build and not self.watch.fleet.addresses(build, route)

    async def _find_builds(self, names: list[str]) -> list[StoredBuild | None]:
        found = await self._connection.store.builds(self._connection.app, sorted({*names}))
        return [next((each for each in found if each.name == name), None) for name in names]

    def wariness(
        self, run: Standing, route: str, code: Execution, *, is_open: bool = True
    ) -> Wariness | None:
        """What this build must leave to another, or stall on. A closed run has nothing left to lose."""
        watch, found, started = self.watch, None, code.started
        if not watch.is_alone or run.dead_build is not None:
            found = candidates.wariness(run, watch.live_on(route), watch.own)
        is_foreign = False
        if started.layout and started.layout != code.instance.program.layout:
            is_foreign = not (code.entered or run.is_entered)
        may_have_strays = is_foreign or started.format == 1 or (started.typed_by and not code.entered)
        if (watch.renames or may_have_strays) and is_open:
            strays = watch.strays if may_have_strays else None
            return (found or Wariness())._replace(renames=watch.renames, strays=strays, is_foreign=is_foreign)
        return found

    # Steps

    def is_stalled(self, run: Standing, route: str) -> bool:
        """Whether no live build can take the run."""
        return candidates.is_stalled(run, self.watch.live_on(route))

    def has_newer(self, run: Standing, route: str) -> bool:
        """Whether a newer build than this one is a candidate."""
        return candidates.candidates(run, self.watch.live_on(route))[:1] != [self.build]

    def destination(
        self, run: Standing, route: str, worker: str | None = None, *, may_offer: bool = True
    ) -> Destination | None:
        """Who should take the run's next step, if not this worker. `worker` is the one that its row names."""
        if self.watch.is_alone or not (names := candidates.candidates(run, self.watch.live_on(route))):
            return None
        fleet, offers, is_candidate = self.watch.fleet, self._offers, self.build in names
        if is_candidate:
            names = names[: names.index(self.build)]
        last = None if is_candidate else candidates.last_resort(run, names)
        for name in names if may_offer else ():
            if name in (last, BEFORE_BUILDS.name):
                break
            if free := offers.with_capacity(fleet.addresses(name, route), worker):
                return Destination(free, insists=False)
        if last is None:
            return None
        if last == BEFORE_BUILDS.name:
            return Destination(None)
        addresses = fleet.addresses(last, route)
        if address := offers.answering(addresses, worker):
            return Destination(address if address == worker else offers.with_capacity(addresses) or address)
        # A mere doubt is no reason to wait for a build that may be dead.
        return None if run.harm_of(self.build) is Harm.DOUBTS else Destination(random.choice(addresses))

    def send(self, run_id: str, route: str, to: Destination) -> None:
        """Tell the worker that a run's next step is for it."""
        if to.worker:
            self._offers.send(to.worker, run_id, route, insists=to.insists)
        else:
            first_release.publish(self._connection.notifier, self.watch.fleet, RunReady(run_id, route))

    # Queries

    def answerers(self, run: Standing, stored: StoredRun, *, or_any: bool = False) -> list[str]:
        """The builds that may answer a query, the best first. With `or_any`, the other live ones follow."""
        live = self.watch.live_on(stored.route)
        readers = (each.name for each in live if each.name or not (run.build or each.name in run.refusals))
        return [*dict.fromkeys([*candidates.candidates(run, live), *(readers if or_any else ())])]

    def pass_on(self, request: QueryRequest, build: str, worker: str | None, *, insists: bool) -> bool:
        """Send a query to a worker of this build. Without `insists`, only to one that has capacity."""
        notifier, offers = self._connection.notifier, self._offers
        if request.hops >= _MOST_HOPS:
            return insists
        if build == BEFORE_BUILDS.name:
            first_release.publish(notifier, self.watch.fleet, request)
            return True
        addresses = self.watch.fleet.addresses(build, request.route)
        if not addresses:
            return False
        if insists:
            address: str | None = offers.answering(addresses, worker) or random.choice(addresses)
        else:
            address = offers.with_capacity(addresses, worker)
        if address:
            offers.probe(address)
            notifier.send(address, structs.replace(request, hops=request.hops + 1))
        return address is not None

    # Refusals

    def refusal(self, run: StoredRun, cause: str | Shortfall) -> Refusal:
        """This build's, for a stall or a shortfall."""
        if isinstance(cause, Shortfall):
            return Refusal(run.seq, str(cause), cause.harm, None if cause.is_lasting else run.taken)
        return Refusal(run.seq, cause)

    def verdict(self, run: StoredRun, found: Collection[tuple[str, Refusal]]) -> Verdict:
        """What to store of these refusals. It keeps those of other builds that still live."""
        live = self.watch.fleet.builds
        known = {name: each for name, each in Standing.of(run).refusals.items() if name in live}
        fits = (run.build or "") if run.fits == self.build else None
        return Verdict(run.run_id, run.seq, fits, refusals.write(known | dict(found)))

    async def refuse(self, run: StoredRun, cause: str | Shortfall, format: int | None) -> Standing:
        """Store that this build does not take the run, whose history began in this format, if that is known.

        Returns its new standing, with a fresh view of the fleet, since a stall may follow.
        """
        await self.watch.refresh()
        standing = first_release.with_their_stall(Standing.of(run), run, format)
        found = {**standing.refusals, self.build: self.refusal(run, cause)}
        verdict = self.verdict(run, [each for each in found.items() if self._is_live(each[0])])
        if verdict.refusals != run.refusals and run.outcome is None:
            await self.store_verdict(verdict)
        return structs.replace(standing, refusals=found)

    def other_refusals(self, run: Standing, route: str) -> str:
        """For the end of a stall's text: why the other live builds do not take the run."""
        live = self.watch.live_on(route)
        able, lines = candidates.eligible(run, live), []
        for build in (each for each in live if each.name and each.name != self.build):
            if build not in able:
                why = "is not the run's pinned build" if run.pinned else "is older than the run's own"
                lines.append(f"Build {build.name!r} {why}.")
            elif run.harm_of(build.name) is Harm.STALLS:
                lines.append(f"Build {build.name!r} has refused it: {run.refusals[build.name].difference}")
        return "\n".join(["", f"That is what build {self.build!r} has found.", *lines]) if lines else ""

    def _is_live(self, build: str) -> bool:
        return build == self.build or build in self.watch.fleet.builds


def _run_of(verdict: Verdict) -> str:
    return verdict.run_id
