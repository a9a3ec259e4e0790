"""Connections that say nothing more and never close, as after a failover or behind a forgetful firewall."""

import asyncio
import gc

import aio_pika
import asyncpg
import pytest
from durabbit_adapters.postgres import PostgresStore, database, silence
from durabbit_adapters.reconnecting import reconnector, transport
from durabbit_adapters.reconnecting.connection import BrokerConnection

import durabbit
from tests.integration.faults.shop import logs, warnings
from tests.support import servers
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

LONG = 20
"""A third of the time that a statement may take, and far more than the limits below."""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(silence, "_LOOK_SECONDS", 0.4)
    monkeypatch.setattr(reconnector, "_PROBE_SECONDS", 0.2)
    monkeypatch.setattr(reconnector, "_ANSWER_SECONDS", 2)


@pytest.fixture
async def proxy(store_url):
    async with Proxy(store_url) as proxy:
        yield proxy


@pytest.fixture
async def store(proxy):
    await (store := PostgresStore(proxy.url)).open()
    yield store
    await store.close()


async def test_a_worker_gives_up_silent_connections_to_the_store(shop, proxy, caplog):
    shop.may_charge.clear()
    async with shop.worker(store=proxy.url), shop.app.connect() as client:
        run = await shop.order(client, "a")
        await shop.is_charging("a")
        proxy.stall()
        shop.may_charge.set()
        await asyncio.wait_for(shop.ships_once(run), LONG)
    assert set(warnings(caplog)) == {"waiting for the store", "the store is back"}


async def test_one_silent_connection_condemns_the_idle_ones(store, proxy):
    await asyncio.gather(*(store.now() for _ in range(4)))
    proxy.stall()
    with pytest.raises(durabbit.Unavailable, match="has gone silent"):
        await asyncio.wait_for(store.now(), LONG)
    assert all(await asyncio.gather(*(store.now() for _ in range(4))))


async def test_a_server_that_answers_nobody_is_given_up(store, proxy):
    proxy.hold_replies()
    with pytest.raises(durabbit.Unavailable, match="has gone silent"):
        await asyncio.wait_for(store.now(), LONG)


async def test_a_call_on_a_silent_connection_can_be_cancelled(store, proxy, monkeypatch):
    monkeypatch.setattr(silence, "_LOOK_SECONDS", 3600)
    proxy.stall()
    call = asyncio.create_task(asyncio.wait_for(store.now(), 0.1))
    await asyncio.wait([call], timeout=LONG)
    assert isinstance(call.exception(), TimeoutError)
    assert await store.now()


async def test_a_slow_statement_is_not_taken_for_a_silent_connection(store, proxy, store_url, monkeypatch):
    monkeypatch.setattr(silence, "_LOOK_SECONDS", 2)  # Each look must connect in that time.
    other = await asyncpg.connect(store_url)
    async with other.transaction():
        await other.execute("LOCK durabbit.runs")
        call, before = asyncio.create_task(store.find("shop", [("a", None)])), proxy.attempts
        await eventually(lambda: proxy.attempts > before + 2 or call.done())  # Each look is a connection.
    await other.close()
    assert await call == [None]


async def test_the_server_ends_a_transaction_whose_process_has_frozen(store, store_url, monkeypatch):
    async def freeze_with_a_lock(fetch):
        await fetch("now")
        await eventually(is_idle_in_a_transaction)
        await eventually(lambda: is_idle_in_a_transaction(False), LONG)

    async def is_idle_in_a_transaction(expected=True):
        query = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND state ~ 'idle in'"
        return bool(await other.fetch(query)) == expected

    monkeypatch.setattr(silence, "_LOOK_SECONDS", 3600)
    monkeypatch.setattr(database, "_BEGIN", database._BEGIN.replace("'10s'", "'1s'"))
    other = await asyncpg.connect(store_url)
    with pytest.raises(durabbit.Unavailable):
        await store._database.transact(freeze_with_a_lock)
    await other.close()


async def test_a_worker_gives_up_silent_connections_to_the_broker(shop, caplog):
    """With one slot it stops and starts consuming all the time, and so waits for the broker's answers."""
    shop.may_charge.clear()
    async with (
        Proxy(servers.broker_url()) as proxy,
        shop.worker(broker=proxy.url, concurrency=1),
        shop.app.connect() as client,
    ):
        runs = [await shop.order(client, id) for id in "abc"]
        await eventually(lambda: shop.calls)
        proxy.stall()
        shop.may_charge.set()
        async with asyncio.timeout(LONG):
            await logs(caplog, "the broker is back")
            for run in runs:
                await shop.ships_once(run)
    assert not [record.getMessage() for record in caplog.records if record.name.startswith("aiormq")]


async def test_a_reconnector_that_is_closed_at_any_moment_leaves_no_call_unawaited(recwarn):
    class Idle(BrokerConnection):
        refusal = None

        async def connect(self):
            pass

        close = connect

    for turns in range(12):
        kept = reconnector.Reconnector("it", [lambda: Idle("it")], role="broker")
        opening = asyncio.create_task(kept.open())
        for _ in range(turns):
            await asyncio.sleep(0)
        opening.cancel()
        await kept.close()
        await asyncio.wait([opening])
    gc.collect()
    assert not [each for each in recwarn if "never awaited" in str(each.message)]


async def test_a_queue_that_does_not_answer_holds_up_no_work(shop, monkeypatch):
    """As when it has no leader. The connection is sound, so it is not given up."""
    consume = aio_pika.Queue.consume

    async def unanswered(queue, *args, **kwargs):
        return await (consume(queue, *args, **kwargs) if queue.exclusive else asyncio.Future())

    monkeypatch.setattr(aio_pika.Queue, "consume", unanswered)
    monkeypatch.setattr(reconnector, "_OPEN_SECONDS", 1)
    monkeypatch.setattr(transport, "_HOLD_UP_SECONDS", 0.2)
    async with asyncio.timeout(LONG), shop.worker(concurrency=1) as client:
        for run in [await shop.order(client, id) for id in "ab"]:
            await shop.ships_once(run)


async def test_a_look_that_is_ended_while_it_connects_leaves_no_error_behind(store, store_url, caplog):
    async with store._database._connection() as connection:
        for turns in range(12):
            watch = silence.Watch(store_url, connection, lambda: None, pooled=False)
            watch.end()
            before = asyncio.all_tasks()
            watch._begin_looking()
            for _ in range(turns):
                await asyncio.sleep(0)
            watch.end()
            await eventually(lambda before=before: asyncio.all_tasks() <= before)
    gc.collect()
    assert "never retrieved" not in caplog.text


@pytest.fixture
async def other(store_url):
    yield (connection := await asyncpg.connect(store_url))
    await connection.close()


async def takes_the_lock(connection):
    return await connection.fetchval("SELECT pg_try_advisory_xact_lock(7)")


async def test_a_worker_ends_a_transaction_that_was_cut_off_within_a_statement(
    shop, store, proxy, other, monkeypatch
):
    """The server has prepared it and waits for its arguments, which it does not count as being idle."""

    async def lock_and_go_silent(fetch):
        await fetch("lock")
        proxy.stall_at(b"last words")
        await fetch("echo", "last words")

    monkeypatch.setattr(silence, "ABANDONED_SECONDS", 0.2)
    store._database.statements |= {"lock": "SELECT pg_advisory_xact_lock(7)", "echo": "SELECT $1::text"}
    with pytest.raises(durabbit.Unavailable, match="has gone silent"):
        await store._database.transact(lock_and_go_silent)
    assert not await takes_the_lock(other)
    async with shop.app.worker(lease=1):
        await eventually(lambda: takes_the_lock(other), LONG)


async def test_a_transaction_that_sends_much_is_given_more_time(store, proxy, other, monkeypatch):
    async def lock_and_send(fetch):
        await fetch("lock")
        proxy.stall_at(b"last words")
        await fetch("echo", b"last words" * 2**17)

    monkeypatch.setattr(silence, "ABANDONED_SECONDS", 0)
    store._database.statements |= {"lock": "SELECT pg_advisory_xact_lock(7)", "echo": "SELECT $1::bytea"}
    sending, before = asyncio.create_task(store._database.transact(lock_and_send)), proxy.attempts
    await eventually(lambda: proxy.attempts > before + 2 or sending.done())  # Each look is a connection.
    await silence.end_abandoned(other)
    assert not sending.done() and not await takes_the_lock(other)
    await proxy.cut()
    await asyncio.gather(sending, return_exceptions=True)


async def test_a_transaction_that_is_not_durabbits_is_left_alone(store, other, monkeypatch):
    monkeypatch.setattr(silence, "ABANDONED_SECONDS", 0)
    async with other.transaction():
        prepared = await other.prepare("SELECT 1")
        await store._database.end_abandoned()
        assert await prepared.fetchval() == 1


async def test_the_server_gives_up_an_answer_that_nobody_reads(proxy, other, monkeypatch):
    monkeypatch.setattr(database, "_SET_SESSION", database._SET_SESSION.replace("'60s'", "'1s'"))
    connection = await PostgresStore(proxy.url)._database.connect()
    await other.execute("SELECT pg_advisory_lock(8)")
    statement = "SELECT pg_advisory_xact_lock(7), pg_advisory_xact_lock(8), repeat('x', 50000000)"
    call = asyncio.create_task(connection.execute(f"SET lock_timeout = 0; {statement}"))
    await eventually(lambda: other.fetch("SELECT FROM pg_locks WHERE objid = 8 AND NOT granted"))
    proxy.stall()
    await other.execute("SELECT pg_advisory_unlock(8)")
    assert not await takes_the_lock(other)
    await eventually(lambda: takes_the_lock(other), LONG)
    connection.terminate()
    await asyncio.gather(call, return_exceptions=True)
