"""Crashes a worker at each of its writes in turn, and has a fresh one go on.

The store is in memory, on a clock that jumps past the dead worker's leases, so a crash takes milliseconds.
A scenario's short timers run in real time. One that must not fire should be well above `LEASE`.
"""

import asyncio
import contextlib
import time
from functools import partial
from unittest import mock

from durabbit_adapters.memory import MemoryStore

from durabbit.client.client import Client
from durabbit.connection.clock import Clock
from durabbit.connection.connection import Connection
from durabbit.ports.transport import PlainDelivery
from durabbit.worker.settings import Settings
from durabbit.worker.worker import Worker
from tests.support.waiting import PATIENCE

LEASE = 120
WRITES = {"start", "post", "request_cancel", "terminate", "claim_runs", "commit", "claim_tasks", "settle"}
"""The calls that move a run. A worker's housekeeping is not counted, since it goes by the time."""


async def crash_at_every_write(app, scenario):
    """Run `await scenario(client)` on an empty store for each point of a crash, and count the points."""
    points = 0
    while True:
        fuse = Fuse(points // 2 + 1, after=bool(points % 2))
        try:
            async with crashing(app, fuse) as client, asyncio.timeout(PATIENCE):
                await scenario(client)
        except BaseException as error:
            error.add_note(f"The worker was to crash {fuse}. Its writes: {fuse.writes}")
            raise
        if not fuse.reached:
            return points
        points += 1


class Fuse:
    """Blows just before or just after a worker's Nth write. With no N, it never does."""

    def __init__(self, write=None, *, after=False):
        self.writes = []
        self.reached = False
        self.blown = asyncio.Event()
        self._point = write, after

    def __str__(self):
        return f"{'after' if self._point[1] else 'before'} write {self._point[0]}"

    async def pass_through(self, name, call):
        """Once the fuse has blown, this never returns."""
        if name in WRITES and not self.blown.is_set():
            self.writes.append(name)
        await self._check(name, after=False)
        result = await call()
        await self._check(name, after=True)
        return result

    async def _check(self, name, *, after):
        if name in WRITES and self._point == (len(self.writes), after):
            self.reached = True
            self.blown.set()
        if self.blown.is_set():
            await asyncio.Future()


@contextlib.asynccontextmanager
async def crashing(app, fuse):
    """A client, with a worker that is replaced when the fuse blows."""
    host = _Host(app)
    with (
        mock.patch("durabbit.client.run.POLL_SECONDS", 0.02),
        mock.patch("durabbit.client.waiting.POLL_SECONDS", 0.02),
        mock.patch("durabbit.worker.workflows.affinity.PATIENCE", 0.02),  # For the dead worker's receipts.
        mock.patch("durabbit.connection.connection._FLUSH_SECONDS", 0),  # A crash finishes no write.
    ):
        workers = asyncio.create_task(host.work(fuse))
        try:
            async with host.connection(Fuse()) as connection:
                yield Client(app._catalog_, connection)
        finally:
            host.finished.set()
            await workers
            await host.store.close()


class _Host:
    def __init__(self, app):
        self._app = app
        self._skipped = 0
        self._clock = Clock()
        self._transports = {}
        self.finished = asyncio.Event()
        self.store = MemoryStore("memory://")
        self.store.isolate(self._now)

    def _now(self):
        return time.time() + self._skipped

    @contextlib.asynccontextmanager
    async def connection(self, fuse):
        transport = partial(_Transport, self._transports, fuse)
        connection = Connection.to(self._app.name, _FusedStore(self.store, fuse), transport, self._clock)
        async with connection.opened(wait=False):
            yield connection

    async def work(self, fuse):
        await self._work_until_blown(fuse)
        self._skipped += LEASE + 1
        self._clock.observe(self._now(), self._clock.uptime())
        await self._work_until_blown(Fuse())

    async def _work_until_blown(self, fuse):
        catalog = self._app._catalog_
        async with self.connection(fuse) as connection:
            worker = _AbruptWorker(
                catalog, connection, Client(catalog, connection), Settings.of(catalog, lease=LEASE)
            )
            async with worker.running():
                ends = [asyncio.create_task(each.wait()) for each in (fuse.blown, self.finished)]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                fuse.blown.set()  # The end of a scenario is as abrupt as a crash.
                ends[1].cancel()


class _AbruptWorker(Worker):
    async def _wind_down(self):
        """A crash has no grace period."""
        await self.deliveries.cancel()


class _FusedStore:
    def __init__(self, store, fuse):
        self._store = store
        self._fuse = fuse
        self._one_at_a_time = asyncio.Lock()

    async def close(self):
        """The store outlives each of its users."""

    def for_another_thread(self):
        """None, as for any store on a clock of its own."""

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            async with self._one_at_a_time:  # Else a write that is under way could land after the crash.
                return await self._fuse.pass_through(
                    name, partial(getattr(self._store, name), *args, **kwargs)
                )

        return call


class _Transport:
    """Passes messages within the process. Nothing leaves or reaches one whose fuse has blown."""

    grace = 0.0

    def __init__(self, everyone, fuse, wiring):
        self.address = f"process-{len(everyone)}"
        self._everyone = everyone
        self._fuse = fuse
        self._wiring = wiring
        self._handlers = {}
        everyone[self.address] = self

    def _reaches(self, other):
        return not self._fuse.blown.is_set() and not other._fuse.blown.is_set()

    async def open(self):
        """There is nothing to connect to."""

    async def close(self):
        self._handlers.clear()

    async def publish(self, queue, body, headers):
        for other in filter(self._reaches, self._everyone.values()):
            if handler := other._handlers.get(queue):
                handler(PlainDelivery(body))

    async def send(self, address, body, headers):
        if self._reaches(other := self._everyone[address]):
            other._wiring.receive(body)

    async def consume(self, queue, handler):
        self._handlers[queue] = handler

    async def pause(self, queue):
        self._handlers.pop(queue, None)
