"""Deploys under load, with real daemons on RabbitMQ and PostgreSQL, driven as a deploy script would."""

import asyncio
import contextlib
import itertools
import json
import signal
import sys
from collections import defaultdict
from subprocess import PIPE
from typing import NamedTuple

import pytest

from tests.integration.deploys import shop
from tests.support.stacks import ROOT
from tests.support.waiting import PATIENCE, eventually

BEFORE_BUILDS = "(before builds)"
CUSTOMERS = 4


class Done(NamedTuple):
    """One execution of an activity."""

    name: str
    caller: int
    worker: int
    additions: list[str]

    @classmethod
    def of(cls, line):
        name, caller, worker, *additions = line.split()
        return cls(name, int(caller), int(worker), additions)


class Site:
    """The daemons of the shop, its customers, and the command line."""

    def __init__(self, stack, client, cli, ledger):
        self.stack = stack
        self._client = client
        self._cli = cli
        self._ledger = ledger
        self._runs = {}
        self._old_client, self._turn = None, asyncio.Lock()
        self._numbers = itertools.count()

    async def deploy(self, release, *flags, **variables):
        variables |= {"RELEASE": str(release), "LEDGER": self._ledger.path}
        return await self.stack.spawn(shop, *flags, **variables).ready()

    async def builds(self, *arguments):
        stack = self.stack
        return await self._cli(
            "builds", *arguments, "-A", stack.name, "--store", stack.store, "--broker", stack.broker
        )

    async def is_needed_by(self, build, **reasons):
        """Wait until just these held orders need the build, and check that a script would wait on."""

        async def is_so():
            runs = (await self.builds("runs", build, "--json")).json()
            return {run["id"]: run["reason"] for run in runs if not run["id"].startswith("order-")} == reasons

        await eventually(is_so)
        assert "is needed by" in (await self.builds("wait", build, "--timeout", 0)).error()

    async def retire(self, build, *daemons):
        (await self.builds("wait", build, "--timeout", PATIENCE)).succeeded()
        for daemon in daemons:
            daemon.send(signal.SIGTERM)
        assert [await daemon.exit_status() for daemon in daemons] == [0] * len(daemons)

    def done_for(self, id):
        lines = (line.split(" ", 1) for line in self._ledger.lines())
        return [Done.of(rest) for run, rest in lines if run == id]

    async def start(self, id, workflow, *args):
        if self._old_client:
            async with self._turn:
                self._old_client.stdin.write(f"{json.dumps([id, *args])}\n".encode())
                assert await self._old_client.stdout.readline() == f"{id}\n".encode()
        else:
            await self._client.start(workflow.options(id=id), *args)
        self._runs[id] = self._client.get(id, workflow)
        return self._runs[id]

    @contextlib.asynccontextmanager
    async def with_old_client(self, path):
        """Orders are started by the first release, since clients are upgraded after the workers."""
        self._old_client = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.integration.deploys.old_client"),
            cwd=ROOT,
            env=self.stack.environment | {"PYTHONPATH": path},
            stdin=PIPE,
            stdout=PIPE,
        )
        try:
            yield
        finally:
            self._old_client = None
            process.stdin.close()
            await process.wait()

    async def hold(self, id, workflow, *args):
        """Start an order that waits for `ship`."""
        await self.start(id, workflow, *args)
        await eventually(lambda: "charge" in [each.name for each in self.done_for(id)])

    async def ship(self, id):
        """Let a held order end. Returns the releases whose workflow code reserved it and shipped it."""
        await self._runs[id].signal(shop.go)
        first, *_, last = map(Done.of, await asyncio.wait_for(self._runs[id].result(), PATIENCE))
        return first.caller, last.caller

    @contextlib.asynccontextmanager
    async def under_load(self):
        """Customers place one order after another, of which every second is large."""
        is_open = True

        async def customer():
            while is_open:
                number = next(self._numbers)
                run = await self.start(f"order-{number}", shop.order, number % 2 == 1, False)
                await asyncio.wait_for(run.result(), PATIENCE)

        async with asyncio.TaskGroup() as group:
            for _ in range(CUSTOMERS):
                group.create_task(customer())
            yield
            is_open = False

    async def takes_new_orders(self, release):
        """Wait until this release has shipped as many new orders as there are customers."""
        before = len(self._ledger.lines())

        def has_shipped():
            return sum(f" ship {release} " in line for line in self._ledger.lines()[before:]) >= CUSTOMERS

        await eventually(has_shipped)

    async def check_every_order(self):
        executed = defaultdict(list)
        for id, line in (line.split(" ", 1) for line in self._ledger.lines()):
            executed[id].append(line)
        assert {id: await run.result() for id, run in self._runs.items()} == executed
        for id, lines in executed.items():
            done = [*map(Done.of, lines)]
            names = [each.name for each in done if each.name not in ("check", "screen")]
            assert names == ["reserve", "charge", "ship"], id
            for each in done:
                assert each.additions == ["coupon", "wrapped"][: each.caller - 1], id
                assert each.worker >= each.caller, id


@pytest.fixture
async def site(rabbitmq, cli, ledger):
    async with rabbitmq.app(shop.app).connect() as client:
        yield Site(rabbitmq, client, cli, ledger)


def assert_quiet(*daemons):
    for daemon in daemons:
        assert "is stalled" not in daemon.log() and "Traceback" not in daemon.log()


async def test_three_builds_and_a_rollback_under_load(site):
    first = await site.deploy(1, "--build", "first")
    async with site.under_load():
        await site.hold("small", shop.order, False, True)
        await site.hold("large", shop.order, True, True)
        await site.hold("pinned", shop.pinned_order)
        await site.takes_new_orders(1)

        second = await site.deploy(2, "--build", "second")
        await site.takes_new_orders(2)
        await site.is_needed_by("first", pinned="pinned")
        assert await site.ship("pinned") == (1, 1)
        await site.retire("first", first)
        await site.hold("behind", shop.order, True, True)

        third = await site.deploy(3, "--build", "third")
        await site.takes_new_orders(3)
        assert await site.ship("small") == (1, 3)
        assert await site.ship("large") == (1, 2)  # Its own build has gone, and the newest cannot replay it.
        await site.is_needed_by("second", behind="differs")
        await site.hold("ahead", shop.order, True, True)

        (await site.builds("rollback", "second")).succeeded()
        await site.takes_new_orders(2)
        await site.is_needed_by("third", ahead="differs")
        assert await site.ship("ahead") == (3, 3)
        await site.retire("third", third)
        assert await site.ship("behind") == (2, 2)
        await site.takes_new_orders(2)

    await site.check_every_order()
    assert_quiet(first, second, third)
    assert [each["name"] for each in (await site.builds("--json")).json()] == ["second"]


async def test_an_upgrade_from_a_running_fleet_of_the_first_release(site, released_path):
    old = await asyncio.gather(*(site.deploy(1, PYTHONPATH=released_path) for _ in range(2)))
    async with site.with_old_client(released_path), site.under_load():
        for id, is_large in [("small", False), ("asleep", False), ("large", True)]:
            await site.hold(id, shop.order, is_large, True)
        await site.takes_new_orders(1)

        new = await site.deploy(3, "--build", "new")
        await site.takes_new_orders(3)
        await site.is_needed_by(BEFORE_BUILDS, large="differs")
        assert await site.ship("large") == (1, 1)
        await site.ship("small")  # An old worker cannot hand a run over, so whichever hears of it takes it.

    await site.retire(BEFORE_BUILDS, *old)  # In a lull, since these take new runs for as long as they run.
    async with site.under_load():
        assert await site.ship("asleep") == (1, 3)
        await site.takes_new_orders(3)

    await site.check_every_order()
    assert_quiet(new)  # An old worker stalls a run that has moved, until a new one sees that and takes it.
