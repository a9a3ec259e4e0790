"""What a worker does because builds come and go, apart from placing its runs and tasks."""

import asyncio

from durabbit.connection import routes
from durabbit.connection.connection import Connection
from durabbit.connection.fleet import BEFORE_BUILDS, newness
from durabbit.definitions import declarations
from durabbit.definitions.catalog import Catalog
from durabbit.ports.background import wait_or_timeout
from durabbit.worker.builds import first_release
from durabbit.worker.builds.watch import MIXED_PERIOD, FleetWatch
from durabbit.worker.settings import Settings
from durabbit.worker.workflows.worker import WorkflowWorker


class Succession:
    """Keeps the published options those of the newest build, and wakes the runs that others have stalled."""

    def __init__(
        self,
        catalog: Catalog,
        connection: Connection,
        settings: Settings,
        watch: FleetWatch,
        workflows: WorkflowWorker,
    ) -> None:
        self._catalog = catalog
        self._connection = connection
        self._settings = settings
        self._watch = watch
        self._workflows = workflows
        self._published: set[str] = set()

    async def publish(self) -> None:
        """Publish the options of the workflows that no newer live build knows, if that is news."""
        catalog, own = self._catalog, newness(self._watch.own)
        outdone = {
            route.name
            for text, live in self._watch.fleet.order.items()
            if live and newness(live[0]) > own and (route := routes.Route.parse(text)).kind == routes.RUNS
        }
        names = catalog.workflows.keys() - outdone
        news = names - self._published
        declared = {
            name: declarations.write(catalog.workflows[name], catalog.coding) for name in sorted(news)
        }
        if declared:
            await self._connection.store.publish(self._connection.app, declared)
        self._published = names

    async def run(self) -> None:
        """Follow the fleet, for ever."""
        watch, connection, run_routes = self._watch, self._connection, self._settings.run_routes
        if watch.fleet.is_mixed:  # Another worker may have stalled a run just as this one registered.
            await asyncio.sleep(MIXED_PERIOD)
            await connection.store.revive(run_routes)
        while True:
            change = watch.next_change
            self._workflows.offers.keep_only(watch.fleet.workers)
            await self.publish()
            for run in await first_release.stalled_runs(connection, frozenset(run_routes)):
                self._workflows.wake(run.run_id, run.route)
            if BEFORE_BUILDS.name in watch.fleet.builds:
                await wait_or_timeout(change, MIXED_PERIOD / 2)
            else:
                await change.wait()
