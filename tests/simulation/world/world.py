"""One seed: a fleet, some stories, a storm of faults, calm, and the checker's verdict."""

import asyncio
import contextlib
import hashlib
import random
from collections import Counter
from dataclasses import dataclass

import msgspec

import durabbit
from durabbit.history import stalls
from tests.simulation import (
    apps,
    contenders,
    desks,
    evidence,
    invariants,
    orders,
    programs,
    shipments,
    stories,
    tenants,
    tills,
    workflows,
)
from tests.simulation.invariants import Violation
from tests.simulation.ledger import Disturbed, Ledger
from tests.simulation.world import seams, store
from tests.simulation.world.archive import Archive
from tests.simulation.world.broker import Broker
from tests.simulation.world.builds import Builds
from tests.simulation.world.deploys import Deploys
from tests.simulation.world.hosts import Host
from tests.simulation.world.leases import Leases
from tests.simulation.world.loops import Livelock, Process, Timeline
from tests.simulation.world.rotation import Keyless, Rotation
from tests.simulation.world.weather import Weather

EPOCH = 1_800_000_000.0
PATIENCE = 200.0
"""The simulated seconds in which all must have ended."""

_TICK = 0.25


@dataclass
class Report:
    seed: int
    violations: list[Violation]
    digest: str
    """Of every history and of the ledger, with their times."""
    counts: Counter
    evidence: evidence.Evidence


def simulate(seed, *, weather=None, trace=None, tables=None):
    """Runs a seed, by default on the memory store. `trace` gets each commit, message and fault."""
    return World(seed, weather, trace, tables or store.tables()).run()


class World:
    def __init__(self, seed, weather, trace, tables):
        self.seed = seed
        self.random = chance = random.Random(seed)
        self.tracing = trace
        self.timeline = Timeline()
        self.weather = weather or Weather.of(chance)
        self.keys = (Rotation if weather is None and seed % 6 == 2 else Keyless)(self)
        self.stormy = True
        self._desks = desks.generate(random.Random(f"desks {seed}"), is_free=weather is None)
        self.broker = Broker(self, grace=chance.choice([0.0, 0.5, 2.0, 2.0]))
        self.tables = tables
        self.ledger = Ledger(self._latest_store_time, lambda: self.timeline.current.name)
        self.leases = Leases(self.ledger)
        self.builds = Builds(self.ledger, self.keys)
        self.archive = Archive(self.keys)
        self.app = apps.app_of(self.ledger)
        self.hosts = {}
        self.executions = []
        """So that the workflow code of dead processes can be unwound at the end."""
        self.streams = {}
        """How many signals each run has had from a stream."""
        self.counts = Counter()
        self._lease = chance.choice([1.5, 3.0])
        self._slowest = chance.choice([0.001, 0.01, 0.01, 0.04])
        self._director = Process(self.timeline, "director", self.complain)
        self._complaints = []
        self._clock_error = 0.0
        self._latest = EPOCH
        self._store_away_until = 0.0

    def run(self):
        self.tables.start_over(self.store_time)
        with seams.installed(self), contextlib.ExitStack() as stack:
            stack.callback(self._dismantle)
            try:
                self.timeline.run_until(self._director.create_task(self._direct()))
            except Livelock as error:
                self.complain(str(error))
            # On a timeline of its own, so that nothing moves while it is judged.
            judge = Process(Timeline(), "judge", self.complain)
            return judge.timeline.run_until(judge.create_task(self._judge()))

    def _dismantle(self):
        self.stormy, self.tracing, self.timeline.callbacks = False, None, 0
        for loop in (self._director, *(host.loop for host in self.hosts.values())):
            loop.dismantle()
        for execution in self.executions:
            execution.instance.loop.unwind()

    async def _direct(self):
        chance = self.random
        for settings in (None, *(fleet := self._fleet())):
            self.start(settings)
        deploys = Deploys(self, fleet) if self.weather.deploy else None
        count = 1 if deploys else chance.choice([1, 1, 2, 3])
        told = [stories.generate(chance, f"run-{number}") for number in range(count)]
        told += [*tills.generate(chance), *orders.generate(chance)]
        told += [*tenants.generate(chance), *self._desks]
        if deploys:
            told += shipments.generate(chance)
            operator = asyncio.create_task(deploys.operate(self._through_any_client))
        else:
            told += contenders.generate(chance)
        self.trace(self.weather, *told, sep="\n")
        playing = asyncio.gather(*(story.play(self.ledger, self._through_any_client) for story in told))
        rotating = asyncio.create_task(self.keys.operate(self._through_any_client))
        storm_ends = chance.choice([2.0, 4.0, 8.0])
        while self.timeline.now < PATIENCE:
            await asyncio.sleep(_TICK * 2 * chance.random())
            self.stormy = self.timeline.now < storm_ends
            self._rage()
            if deploys:
                deploys.rage() if self.stormy else await deploys.repair()
            if workflows.setting:
                with contextlib.suppress(durabbit.Unavailable):
                    await self._through_any_client(self._accept_arguments)
            if self.counts["convictions"] and not self.stormy:
                with contextlib.suppress(durabbit.Unavailable):
                    await self._through_any_client(self._pardon)
            at_rest = (
                playing.done() and not self.broker.held and all(host.is_idle for host in self.hosts.values())
            )
            if at_rest and await evidence.is_settled(self.tables, self.app):
                break
        if not rotating.cancel():
            rotating.result()
        if deploys and not operator.cancel():
            operator.result()
        for host in self.hosts.values():
            if not host.is_idle:
                self.complain(f"{host.name} still holds a slot, a claim or a run")
        if playing.done():
            playing.result()
        else:
            self.complain("a client's call has not returned")
            playing.add_done_callback(asyncio.Future.exception)

    async def _judge(self):
        await self.keys.conclude()
        tables = self.keys.store(self.tables)
        records = await evidence.read_records(tables, self.app, archive=self.archive)
        # With no fault, a cancellation comes by message. Else the next renewal of the lease brings it.
        delivery = 0.05 + 8 * self._slowest + (0 if self.weather.is_fair else self._lease / 3 + 0.3)
        promptness = 0.1 + 10 * self._slowest if self.weather.is_fair and not seams.is_cramped() else None
        found = evidence.Evidence(
            records,
            self.ledger.entries(),
            self._lease,
            delivery,
            promptness=promptness,
            slots_abound=not seams.is_cramped()
            and all(host.settings["concurrency"] > 2 for host in self.hosts.values() if host.settings),
            clock_stepped=bool(self.counts["clock_step"]),
            stalled=bool(self.counts["stall"] or self.counts["changed_setting"]),
            only_deploys=self.weather.has_only_deploys,
            queued=self.broker.held,
            stray_owners=await self.archive.stray_owners(tables, self.app, records),
        )
        found.lanes_left = await tenants.lanes_left(self.tables, self.app, found.fleet.builds)
        violations = [*self._complaints, *await invariants.check(self.app, found)]
        story = [found.entries, [(each.events, each.inbox) for each in records], self.timeline.callbacks]
        self.counts.update(runs=len(records), effects=len(found.effects), seconds=round(self.timeline.now))
        self.counts["large values"] = len(self.archive.bodies)
        self.counts["excused effects"] = sum(
            found.may_have_lost_lease(each, each.undisturbed_until) for each in found.effects.values()
        )
        digest = hashlib.blake2b(msgspec.json.encode(story), digest_size=8).hexdigest()
        return Report(self.seed, violations, digest, self.counts, found)

    # Processes

    def _fleet(self):
        chance = self.random
        queues = chance.choice(
            [[None], [None] * 2, [None] * 2, [None] * 3, [[each] for each in programs.QUEUES]]
        )
        return [
            {
                "queues": each,
                "lease": self._lease,
                "concurrency": chance.choice([1, 2, 100, 100]),
                "cache": chance.choice([0, 1, 100, 100]),
                "grace": chance.choice([0.0, 0.5]),
                "build": chance.choice(["one", "one", "another"]),
            }
            for each in queues
        ]

    def app_of(self, settings):
        if not self.weather.deploy:
            return self.app
        return apps.app_of(self.ledger, shipments.VERSIONS[settings["build"]] if settings else 0)

    def start(self, settings):
        name = f"{'client' if settings is None else 'worker'}-{len(self.hosts)}"
        self.hosts[name] = Host(self, name, settings)
        self.trace(name, "starts", settings)

    def bury(self, host):
        """End the process, and have another take its place, unless its build is to end."""
        if host.loop.alive:
            host.die()
            self.broker.disconnect(host.name)
            self.ledger.write(Disturbed(host.name))
            if host.successor or not host.settings:
                self.timeline.after(self.random.choice([0.01, 0.3, 1.0]), self.start, host.successor)

    async def _through_any_client(self, call):
        if ready := [host for host in self.hosts.values() if host.client]:
            return await self.random.choice(ready).perform(call)
        raise durabbit.Unavailable("no process is up")

    # Faults

    def strikes(self, fault, *details):
        chance = getattr(self.weather, fault)
        if not (chance and self.stormy and self.random.random() < chance):
            return False
        self.counts[fault] += 1
        self.trace("FAULT", fault, *(getattr(each, "name", each) for each in details))
        return True

    def tempt_fate(self, host, moment):
        """Perhaps crash or freeze the process at this very point. Returns for how long it is frozen."""
        if host.loop.alive and self.strikes("crash", host, moment):
            self.bury(host)
        elif host.loop.alive and not host.loop.frozen and self.strikes("freeze", host, moment):
            return self._freeze(host, clock_stops=False)
        return 0

    def _rage(self):
        """The faults that come at any moment."""
        now, living = self.timeline.now, [host for host in self.hosts.values() if host.loop.alive]
        if not (self.stormy and living):
            return
        host = self.random.choice(living)
        if not host.loop.frozen and self.strikes("suspension", host):
            self._freeze(host, clock_stops=True)
        if self.strikes("partition", host):
            host.cut_off_until = max(host.cut_off_until, now + self.disturb(host.name, only_cut_off=True))
        if self.strikes("stop", host):
            host.stop()
        if self.strikes("kill", host):
            self.bury(host)
        if self.strikes("store_outage"):
            self._store_away_until = max(self._store_away_until, now + self.disturb(None, only_cut_off=True))
        if self.strikes("broker_outage"):
            self.broker.away_until = now + 3 * self.random.random()
        if self.strikes("broker_wipe"):
            self.broker.wipe()
        if self.strikes("clock_step"):
            self._step_clock()
        if self.strikes("changed_setting"):
            workflows.setting += 1

    async def _accept_arguments(self, client):
        async for info in client.list(status="stalled"):
            with contextlib.suppress(durabbit.NotStalled):
                await client._handle_(info.id, None, info.run_id).accept_arguments()

    async def _pardon(self, client):
        """No code here kills a worker, so the operator does as the manual says for a false verdict."""
        async for info in client.list(status="stalled"):
            if stalls.KILLING in (info.error or ""):
                with contextlib.suppress(durabbit.RunClosed):
                    await client._handle_(info.id, None, info.run_id).resume()

    def disturb(self, victim, *, only_cut_off=False):
        seconds = self.random.choice([0.2, 1.0, 2.5]) * self._lease * self.random.random()
        # A process that finds the store away asks again only after a pause of up to a second.
        self.ledger.write(Disturbed(victim, self.ledger.now() + seconds + 1, only_cut_off))
        self.trace("  for", seconds)
        return seconds

    def _freeze(self, host, *, clock_stops):
        host.loop.freeze(seconds := self.disturb(host.name), clock_stops=clock_stops)
        return seconds

    def _step_clock(self):
        seconds = self.disturb(None)
        step, now = self.random.choice([seconds, -seconds]), self.ledger.now()
        self._clock_error += step
        if step < 0:  # The store will give these times twice.
            self.ledger.write(Disturbed(None, now, at=self.store_time()))
        else:  # The faults that are under way last as long as before, and so end later by this clock.
            for each in self.ledger.entries()[:-1]:
                if isinstance(each, Disturbed) and each.until and each.until > now:
                    each.until += step
        self.trace("  the store's clock is now off by", self._clock_error)

    def is_cut_off(self, host):
        return self.timeline.now < max(self._store_away_until, host.cut_off_until)

    def latency(self):
        return self._slowest * self.random.random() ** 3 + 1e-5

    # Time and records

    def store_time(self):
        return EPOCH + self.timeline.now + self._clock_error

    def _latest_store_time(self):
        """The ledger's time does not go back with the store's clock."""
        self._latest = max(self._latest, self.store_time())
        return self._latest

    def complain(self, text):
        self._complaints.append(Violation("no_process_errs", "", f"{self.timeline.current.name}: {text}"))

    def trace(self, *words, sep=" "):
        if self.tracing:
            self.tracing(f"{self.store_time() - EPOCH:9.4f} {sep.join(map(str, words))}")
