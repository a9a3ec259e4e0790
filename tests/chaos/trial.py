"""One trial: a fleet, many stories at once, one fault after another, calm, and the checker's verdict."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass

import aio_pika
from durabbit_adapters.amqp import addresses
from durabbit_adapters.amqp.topology import DEAD, Topology
from durabbit_adapters.postgres import PostgresStore

from tests.chaos import faults as known
from tests.chaos.fleet import Way, Worker
from tests.chaos.worker import LEASE, note_stalls
from tests.proof import evidence, invariants, programs, stories, workflows
from tests.proof.invariants import Violation
from tests.proof.ledger import Called, FileLedger
from tests.support import servers
from tests.support.waiting import eventually

_DELIVERY = LEASE / 3 + 3
"""With no broker, a cancellation comes with the lease's next renewal. The rest is for a busy machine."""
_PATIENCE = 120
"""The seconds after the last start and the last fault in which all must have ended."""


@dataclass
class Report:
    started: int
    cancelled: int
    runs: int
    """With children and the runs of schedules."""
    effects: int
    faults: Counter
    seconds: float
    lost: int
    """Runs whose start was acknowledged, and that are missing or have not closed."""
    violations: list[Violation]

    def __str__(self):
        broken = Counter(each.rule for each in self.violations)
        return "\n".join(
            [
                f"{self.started} started and {self.cancelled} cancelled, in {self.seconds:.0f} s",
                f"{self.runs} runs in all, with {self.effects} executions of activities",
                *(f"{count:5} {name.replace('_', ' ')}" for name, count in sorted(self.faults.items())),
                f"{self.lost} lost, {len(self.violations)} violations",
                *(f"{count:5} {rule}" for rule, count in broken.items()),
            ]
        )


class Trial:
    """It goes on until `runs` have been started and each of `faults` has struck, so all strike under load."""

    def __init__(self, directory, store, broker, faults, *, runs, at_once, workers=3, calm=10.0, seed=0):
        self.store, self.broker = store, broker
        self.random = random.Random(seed)
        self.ledger = FileLedger(directory / "ledger")
        self.app = workflows.app_writing_to(self.ledger, servers.unique("chaos"))
        self.workers = []
        self._directory = directory
        self._faults, self._struck, self._calm = faults, Counter(), calm
        self._runs, self._at_once, self._fleet_size = runs, at_once, workers
        self._repeats = known.store_failed_over not in faults  # There is one standby.
        self._started = 0
        self._stories = _stories(random.Random(seed))
        self._complaints = []

    async def run(self):
        began = time.monotonic()
        async with contextlib.AsyncExitStack() as stack:
            for number in range(self._fleet_size):
                paths = self._directory / "ledger", self._directory / f"worker-{number}.log"
                self.workers.append(worker := Worker(self.app.name, await self._way(stack), *paths))
                stack.push_async_callback(worker.kill)
            await asyncio.gather(*(worker.start() for worker in self.workers))
            self.way = await self._way(stack)
            connecting = self.app.connect(store=self.way.store, broker=self.way.broker)
            client = await stack.enter_async_context(connecting)
            stack.push_async_callback((store := PostgresStore(self.store.url)).close)
            # The proxies are in this process, so when it stalls every worker does.
            stack.callback(asyncio.create_task(note_stalls(self.ledger, None)).cancel)
            await self._play(client, store)
            seconds, queued = time.monotonic() - began, await self._left_in_queues()
            records = await evidence.read_records(store, self.app)
        found = evidence.Evidence(records, self.ledger.entries(), LEASE, _DELIVERY, queued=queued)
        return await self._judge(found, seconds)

    def cut_short(self):
        """Start no more runs than it takes for each fault to have struck."""
        self._runs = 0

    async def _way(self, stack):
        if set(self._faults).isdisjoint(known.OF_CONNECTIONS):
            return Way(self.store.url, self.broker.url)
        return await stack.enter_async_context(Way.through_proxies(self.store.url, self.broker.url))

    @property
    def _has_had_enough(self):
        return self._started >= self._runs and len(self._struck) == len(set(self._faults))

    async def _play(self, client, store):
        try:
            async with asyncio.timeout(None) as patience:
                async with asyncio.TaskGroup() as group:
                    for _ in range(self._at_once):
                        group.create_task(self._tell_stories(client))
                    await self._rage()
                    patience.reschedule(asyncio.get_running_loop().time() + _PATIENCE)
                await store.open()
                while not await evidence.is_settled(store, self.app):
                    await asyncio.sleep(0.2)
        except TimeoutError:
            self._complaints.append(f"a call or a run had not ended {_PATIENCE} s after the last fault")
            await store.open()

    async def _tell_stories(self, client):
        while not self._has_had_enough:
            story = next(self._stories)
            self._started += isinstance(story, stories.Story)
            await story.play(self.ledger, lambda call: call(client))

    async def _rage(self):
        pending = []
        while True:
            await asyncio.sleep(self._calm * self.random.uniform(0.5, 1.5))
            if self._has_had_enough:
                return
            if not pending and (self._repeats or not self._struck):
                pending = self.random.sample(self._faults, len(self._faults))
            if not pending:
                continue
            fault = pending.pop()
            print(f"{time.time():.3f} {fault.__name__}, after {self._started} starts", flush=True)
            await fault(self)
            self._struck[fault.__name__] += 1

    async def _left_in_queues(self):
        topology, held = Topology(self.app.name), {}
        keys = [DEAD, *(f"{queue}.{kind}" for queue in programs.QUEUES for kind in ("runs", "activities"))]
        async with await aio_pika.connect(addresses.of(self.broker.url)[0]) as connection:
            channel = await connection.channel()

            async def are_empty():
                for name in map(topology.queue, keys):
                    arguments = topology.arguments(name.rpartition("/")[2])
                    queue = await channel.declare_queue(name, durable=True, arguments=arguments)
                    held[name] = queue.declaration_result.message_count
                return not any(held.values())

            with contextlib.suppress(AssertionError):  # The checker says which are not.
                await eventually(are_empty)
        return held

    async def _judge(self, found, seconds):
        complaints = [*self._complaints, *(each for worker in self.workers for each in worker.complaints())]
        violations = [Violation("no_process_errs", "", each) for each in complaints]
        violations += await invariants.check(self.app, found)
        calls = [each for each in found.entries if isinstance(each, Called) and not each.error]
        started = {call.id for call in calls if call.verb == "start"}
        closed = {record.row.id for record in found.records if record.outcome}
        return Report(
            started=len(started),
            cancelled=len({call.id for call in calls if call.verb == "cancel"}),
            runs=len(found.runs),
            effects=len(found.effects),
            faults=self._struck,
            seconds=seconds,
            lost=len(started - closed),
            violations=violations,
        )


def _stories(chance):
    for number in itertools.count():
        story = stories.generate(chance, f"run-{number}", depth=2)
        # The whole fleet runs two of these at a time, so more of them would only make a queue.
        if "scarce" not in repr(story) or chance.random() < 0.03:
            yield story
