"""Who waits for a store that is away, and who hears of a write."""

import asyncio
from functools import partial

import pytest
from durabbit_adapters.memory import MemoryStore

import durabbit
from durabbit.connection.clock import Clock
from durabbit.connection.connection import Connection
from durabbit.connection.messages import RunReady
from durabbit.connection.notifier import RunHeld
from durabbit.history import events as ev
from durabbit.operations import starts
from durabbit.testing.transport import DirectTransport
from tests.support.waiting import eventually

ROUTE = "shop/default/runs/order"


@pytest.fixture
async def connection():
    store = MemoryStore("memory://")
    store.isolate(lambda: 0.0)
    connection = Connection.to("shop", store, partial(DirectTransport, ""), Clock())
    async with connection.opened(wait=False):
        yield connection


def fail_once(store, method):
    errors, call = [durabbit.Unavailable("away")], getattr(store, method)

    async def away(*args):
        if errors:
            raise errors.pop()
        return await call(*args)

    setattr(store, method, away)


async def start(connection):
    launch = ev.Launch(queue="default")
    started = starts.first_event("id", "run", "order", launch, connection.now())
    await starts.start(connection, starts.StartRequest(started, launch), None)


async def test_only_the_retrying_store_waits_out_an_outage(connection):
    for impatient in (connection, connection.retrying.once):
        fail_once(connection.store, "workers")
        with pytest.raises(durabbit.Unavailable):
            await impatient.store.workers("shop")
    fail_once(connection.store, "workers")
    assert await connection.retrying.store.workers("shop") == []


async def test_an_operation_that_is_repeated_begins_anew(connection):
    tries = []

    async def operation(connection, name):
        tries.append(name)
        return await connection.store.workers("shop")

    fail_once(connection.store, "workers")
    assert await connection.retrying.repeat(operation, "try") == []
    assert tries == ["try", "try"]


async def test_a_new_run_stays_in_the_process_only_while_that_serves_its_route(connection):
    here, queued, notifier = [], [], connection.notifier
    await connection.transport.consume("default.runs", queued.append)
    notifier.subscribe(here.append, RunHeld, RunReady)
    notifier.serve([ROUTE], lease=10)
    await start(connection)
    notifier.stop_serving()
    notifier.wake("run", ROUTE)
    await eventually(lambda: queued)
    assert [(type(hint), hint.new.holder) for hint in here] == [(RunHeld, connection.address)]


async def test_a_subscriber_that_fails_does_not_fail_the_write(connection, caplog):
    connection.notifier.subscribe(lambda hint: 1 / 0, RunHeld)
    connection.notifier.serve([ROUTE], lease=10)
    await start(connection)
    assert await connection.find("id")
    assert "ZeroDivisionError" in caplog.text


async def test_a_write_outlasts_its_caller_and_delays_no_cancellation(connection):
    begun, answered, written = asyncio.Event(), asyncio.Event(), []

    async def write():
        begun.set()
        await answered.wait()
        written.append(True)

    async def call():
        await connection.shield(write())

    caller = asyncio.create_task(call())
    await begun.wait()
    caller.cancel()
    await asyncio.wait([caller])
    assert caller.cancelled() and not written
    answered.set()
    await connection.flush(60)
    assert written
