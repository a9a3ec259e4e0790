"""Puts a worker together from its two owners, routes messages to them, and stops them gracefully."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial

from durabbit.client.client import Client
from durabbit.connection.connection import Connection
from durabbit.connection.messages import (
    CancelTask,
    FleetChanged,
    Hint,
    OfferAnswered,
    QueryRequest,
    Queued,
    ResultReceipt,
    RunOffered,
    RunReady,
    TaskEnded,
    TaskReady,
    ThrottleChanged,
)
from durabbit.connection.notifier import RunHeld
from durabbit.definitions.catalog import Catalog
from durabbit.definitions.interfaces import OF_START
from durabbit.errors import Unavailable
from durabbit.ports.background import Background, ignore_outcome
from durabbit.ports.transport import Delivery
from durabbit.telemetry import metrics
from durabbit.telemetry.logs import log
from durabbit.worker import collector
from durabbit.worker.activities import commits
from durabbit.worker.activities.host import WorkerHost
from durabbit.worker.activities.runner import enter_lifespans
from durabbit.worker.activities.worker import ActivityWorker
from durabbit.worker.agenda import Agendas
from durabbit.worker.builds import first_release
from durabbit.worker.builds.renames import RenameWatch
from durabbit.worker.builds.rerouting import Rerouter
from durabbit.worker.builds.succession import Succession
from durabbit.worker.builds.watch import FleetWatch
from durabbit.worker.bulk_jobs import BulkJobs
from durabbit.worker.deliveries import unpack
from durabbit.worker.health import Health
from durabbit.worker.maintenance import Maintenance
from durabbit.worker.results import Results
from durabbit.worker.settings import Settings
from durabbit.worker.sweeper import Sweeper
from durabbit.worker.workflows.worker import WorkflowWorker

_LAST_RECORDS_SECONDS = 5.0
_HINTS = (
    *(RunHeld, RunReady, QueryRequest, TaskEnded, ResultReceipt, TaskReady, CancelTask),
    *(FleetChanged, ThrottleChanged, RunOffered, OfferAnswered),
)


class Worker:
    """A workflow worker and an activity worker on one connection, with the loops that bring them work.

    The workflow worker calls the activity worker to start tasks. Their results come back through `Results`.
    """

    def __init__(self, catalog: Catalog, connection: Connection, client: Client, settings: Settings) -> None:
        connection = connection.retrying
        self._catalog = catalog
        self._connection = connection
        self.client = client
        self._settings = settings
        self._run_routes = frozenset(settings.run_routes)
        self._resources: list[object] = []
        self._step_loop = Background()
        self._feeders = Background()
        self.deliveries = Background()
        """The messages from the runs' queues that have not been acknowledged yet."""
        self._paused = asyncio.Event()
        """Set once it has stopped consuming those queues."""
        self._halted = False
        self.watch = FleetWatch(connection, settings)
        results, agendas = Results(), Agendas(connection.clock.now)
        extend = partial(catalog.extend_attempts, catalog, connection)
        self.activities = ActivityWorker(
            catalog, connection, settings, client, self._resources, results, agendas.tasks, extend, self.watch
        )
        self.workflows = WorkflowWorker(
            catalog, connection, settings, self.activities, results, agendas.runs, self.watch
        )
        self.jobs = BulkJobs(connection, client._bulk_driver_, agendas.runs)
        self.sweeper = Sweeper(
            connection, settings, agendas, self.workflows, self.activities, self.watch, self.jobs
        )
        self.rerouter = Rerouter(connection, settings, self.watch, agendas.tasks)
        self._renames = RenameWatch(catalog, connection, settings, self.watch, self.rerouter)
        self.maintenance = Maintenance(catalog, connection, settings, self.activities)
        self._succession = Succession(catalog, connection, settings, self.watch, self.workflows)
        self.health = Health(connection, self.activities, self.maintenance)

    # Starting and stopping

    @contextlib.asynccontextmanager
    async def running(
        self, broker: str | None = None, store: str | None = None, resources: Sequence[object] | None = None
    ) -> AsyncIterator[None]:
        """Work for the length of the block.

        Without the servers' URLs, as in tests, it opens no gateway and starts no process ahead of need.
        `resources` stand in for the app's lifespans.
        """
        processes = self.activities.executor.processes
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(processes.running(self._settings, store))
            if resources is None:
                await enter_lifespans(self._catalog, stack, self._resources)
            self._resources.extend(resources or ())
            if store:
                await commits.check(self._catalog, self._connection, self._resources)
                await processes.start_one()
            stack.enter_context(self.workflows.watchdog)
            stack.enter_context(collector.relaxed())
            stack.push_async_callback(self._halt)
            encryption = self._connection.encryption
            if broker and (encryption is None or encryption.may_write):  # Else it would park every message.
                await self._open_gateways(stack, broker)
            await self._start()
            try:
                yield
            finally:
                await self._wind_down()

    async def _open_gateways(self, stack: contextlib.AsyncExitStack, broker: str) -> None:
        catalog, activities = self._catalog, self.activities
        host = WorkerHost(
            catalog.app, broker, catalog.coding.max_payload, self.client, activities.settle_reply
        )
        for opened, parts in catalog.gateways.items():
            activities.remote.gateways.append(gateway := await stack.enter_async_context(opened(host, parts)))
            self._resources.append(gateway)

    async def _start(self) -> None:
        connection, settings = self._connection, self._settings
        await self.watch.join()
        await self._renames.join()
        await self._succession.publish()
        metrics.look_for_sdk()
        connection.notifier.subscribe(self.receive, *_HINTS)  # Others send it work as soon as they see it.
        await self.maintenance.register()
        await connection.store.revive(settings.run_routes)
        await self.activities.fetcher.survey()
        await self.watch.announce()
        connection.notifier.serve(settings.run_routes, settings.step_lease)
        self._step_loop.keep_running(self.workflows.run)
        for queue in settings.run_queues:
            await connection.transport.consume(queue, self._on_delivery)
        await self.activities.start()
        self.sweeper.start(self._feeders)
        self._feeders.keep_running(self.maintenance.keep_registering)
        self._feeders.keep_running(self.maintenance.run)
        self._feeders.keep_running(self.watch.run)
        self._feeders.keep_running(self._renames.run)
        self._succession.start(self._feeders)
        self._feeders.keep_running(self.workflows.judge.run)
        self._feeders.keep_running(self.rerouter.run)
        log.info("worker for app %r is ready on queues %s", connection.app, ", ".join(settings.queues))

    async def _wind_down(self) -> None:
        connection, settings = self._connection, self._settings
        grace_ends = asyncio.get_running_loop().time() + settings.grace
        connection.notifier.stop_serving()
        self.workflows.let_go()
        self.activities.stop_accepting()
        await self._feeders.cancel()
        await self.jobs.stop()
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_LAST_RECORDS_SECONDS):
                for queue in settings.run_queues:
                    await connection.transport.pause(queue)
                self._paused.set()
                await self.maintenance.withdraw()
                if self.watch.fleet.is_mixed:
                    self.watch.fleet.announce_change(connection.notifier)
        await connection.flush(_LAST_RECORDS_SECONDS)  # A start may name this worker as its holder.
        await self.workflows.drain(_LAST_RECORDS_SECONDS)
        await self.activities.drain(grace_ends, _LAST_RECORDS_SECONDS)
        self.workflows.hurry()
        await self.activities.release_rest(_LAST_RECORDS_SECONDS)
        await self.workflows.drain(_LAST_RECORDS_SECONDS)

    async def _halt(self) -> None:
        self._connection.notifier.stop_serving()
        self._connection.notifier.unsubscribe(self.receive)
        self.activities.accepting, self._halted = False, True
        for tasks in (self._feeders, self.deliveries, self._step_loop):
            await tasks.cancel()
        await self.jobs.stop()
        await self.workflows.halt()
        await self.activities.halt()

    # Messages

    def receive(self, hint: Hint | RunHeld, *, is_queued: bool = False) -> None:
        """Pass a hint to the owner that acts on it. Wakes from a queue are mostly for new runs."""
        notifier = self._connection.notifier
        match hint:
            case RunHeld():
                self.workflows.adopt(hint.new, hint.started)
            case TaskEnded():
                self.workflows.take_forwarded(hint)
            case ResultReceipt():
                self.workflows.affinity.take_receipt(hint)
            case TaskReady() if hint.route in self.activities.slots.routes:
                self.activities.hear_of(hint)
            case RunReady() | QueryRequest() | TaskReady() if notifier.lease_on(hint.route) is None:
                notifier.publish(hint)  # This worker is stopping, so another must take it.
            case RunReady() | QueryRequest() if hint.passes:
                first_release.pass_back(notifier, hint)
            case RunReady() if is_queued:
                self.workflows.wake_or_offer(hint.run_id, hint.route, hint.priority, hint.key)
            case RunReady():
                self.workflows.wake(hint.run_id, hint.route, priority=hint.priority, key=hint.key)
            case RunOffered():
                self.workflows.consider(hint)
            case OfferAnswered():
                self.workflows.offers.take_answer(hint)
            case QueryRequest() if hint.query == OF_START:
                notifier.send(hint.reply_to, self.workflows.inquiries.of_start(hint))
            case QueryRequest():
                self.workflows.query(hint)
            case FleetChanged():
                self.watch.refresh().add_done_callback(ignore_outcome)
            case ThrottleChanged():
                self.activities.hear_of_throttle()
            case CancelTask():
                self.activities.cancel(hint)
            case TaskReady():
                self.activities.claim_without_slot(hint.task_id).add_done_callback(ignore_outcome)

    def _on_delivery(self, delivery: Delivery) -> None:
        if (hints := unpack(self._connection, delivery)) is not None and not self._halted:
            self.deliveries.spawn(self._admit(delivery, hints))

    async def _admit(self, delivery: Delivery, hints: list[Hint]) -> None:
        # One for a name that is unknown here is dropped. A worker that knows the name sweeps it up.
        known = [hint for hint in hints if isinstance(hint, Queued) and hint.route in self._run_routes]
        # Only those of the usual priority hold back the queue, so that no other flood hides a higher one.
        usual = (
            (hint.route, hint.key if type(hint) is RunReady else 0)
            for hint in known
            if type(hint) is not RunReady or not hint.priority
        )
        await self.workflows.wait_for_room(usual)
        if not self.activities.accepting:
            await self._paused.wait()  # Or what it publishes again would come straight back.
        for hint in known:
            self.receive(hint, is_queued=True)
        await delivery.ack()
