"""`durabbit workers`, `migrate` and `doctor`."""

import contextlib
import json
import os
import re
import sqlite3

import aio_pika
import pytest
from durabbit_adapters.amqp.topology import DEAD, PARKED, Topology

import durabbit
from tests.integration.cli import shop
from tests.support import servers
from tests.support.proxy import changed
from tests.support.waiting import becomes, eventually


async def doctor(cli, app, store, broker="embedded://"):
    """The exit status, and all but the checks that pass."""
    ended = await cli("doctor", "-A", app, "--store", store, "--broker", broker, "--json")
    assert "hunter2" not in ended.out + ended.err
    lines = ["{verdict} {subject}: {message}".format_map(check) for check in json.loads(ended.out)]
    return ended.status, "\n".join(line for line in lines if not line.startswith("ok"))


@pytest.fixture(params=["sqlite", "postgresql"])
async def empty_store(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/new.db"
    else:
        async with servers.database() as url:
            yield url


async def test_migrate_makes_the_tables_and_doctor_does_not(cli, empty_store):
    for _ in range(2):
        status, problems = await doctor(cli, "shop", empty_store)
        assert status == 1 and "has no tables" in problems
    versions = (await cli("migrate", "--store", empty_store, "--json")).json()
    assert versions["from"] == 0 < versions["to"]
    assert f"version {versions['to']} already" in (await cli("migrate", "--store", empty_store)).succeeded()
    assert await doctor(cli, "shop", empty_store) == (
        1,
        "failure workers: App 'shop' has no worker. Start `durabbit worker`.",
    )


async def test_a_store_of_a_newer_version_is_left_alone(cli, tmp_path):
    (await cli("migrate")).succeeded()
    with contextlib.closing(sqlite3.connect(tmp_path / "durabbit.db", isolation_level=None)) as connection:
        connection.execute("UPDATE durabbit_meta SET version = 999")
    assert "has schema version 999" in (await cli("migrate")).error()
    assert "Upgrade it" in (await doctor(cli, "shop", "sqlite:///durabbit.db"))[1]


async def test_workers_lists_those_that_are_alive(cli, idle):
    async with shop.app.worker(queues=["default", "spare"], concurrency=7):
        [_, row] = (await cli("workers")).succeeded().splitlines()
        [worker] = (await cli("workers", "--json")).json()
    assert row.endswith(f"0/7   {worker['build']}  default, spare")
    assert worker["pid"] == os.getpid() and "tally" in worker["workflows"] and "read" in worker["activities"]
    assert (await cli("workers", "--json")).json() == []


async def test_a_sound_fleet_passes(cli, stack):
    async with stack.app(shop.app).worker():
        ended = await cli("doctor", "-A", stack.name, "--store", stack.store, "--broker", stack.broker)
    rows = [line.split()[:2] for line in ended.succeeded().splitlines()]
    assert {subject for verdict, subject in rows if verdict == "ok"} >= {"store", "workers", "runs", "broker"}


async def test_each_server_is_judged_alone(cli, rabbitmq, closed_port):
    away = changed(rabbitmq.store, login="u:hunter2", port=closed_port)
    status, problems = await doctor(cli, "shop", away, changed(rabbitmq.broker, login="guest:hunter2"))
    store, broker = problems.splitlines()
    assert status == 1
    assert store.startswith("failure store") and "cannot be reached" in store
    assert broker.startswith("failure broker") and "ACCESS_REFUSED" in broker


async def test_a_setting_that_loses_commits_is_a_warning(cli, rabbitmq):
    async with rabbitmq.app(shop.app).worker():
        status, problems = await doctor(cli, rabbitmq.name, f"{rabbitmq.store}?synchronous_commit=off")
    assert status == 0 and "warning store: synchronous_commit is off" in problems


async def test_queues_that_are_missing_idle_or_wrong_are_found(cli, embedded):
    name, broker = servers.unique("app"), servers.broker_url()
    topology, app = Topology(name), durabbit.App(name, store=embedded.store, broker="embedded://")
    app.include(shop.app)

    async def problems():
        return (await doctor(cli, name, embedded.store, broker))[1]

    async def has_dead_letter():
        found = await problems()
        return "dead has 1 unusable message" in found and "parked has 1 message" in found

    try:
        async with app.worker(), await aio_pika.connect(broker) as connection:
            for _ in range(2):
                assert "failure queue: default.runs does not exist" in await problems()
            channel = await connection.channel()
            await channel.declare_queue(topology.queue("default.activities"), durable=True)
            for key in ("default.runs", DEAD, PARKED):
                await channel.declare_queue(
                    topology.queue(key), durable=True, arguments=topology.arguments(key)
                )
            for key in (DEAD, PARKED):
                await channel.default_exchange.publish(aio_pika.Message(b"junk"), topology.queue(key))
            await eventually(has_dead_letter)
            found = await problems()
    finally:
        await servers.delete_queues(name)
    assert "default.activities was declared otherwise" in found
    assert "default.runs has 0 messages and 0 consumers. Its workers have another broker" in found


async def test_stalled_unknown_and_overdue_work_is_found(cli, idle, monkeypatch):
    monkeypatch.setattr("durabbit.cli.checks._OVERDUE_SECONDS", 0)
    older = durabbit.App(shop.app.name)

    @older.workflow(on_error="stall")
    async def slip() -> None:
        raise ValueError("a bug")

    async with older.worker() as client:
        await becomes(await client.start(slip), "stalled")
        await idle.start(shop.tally)
        status, problems = await doctor(cli, shop.__name__, "sqlite:///durabbit.db")
    assert status == 0
    assert re.search("warning workers: No worker knows .*'tally'.* on queue 'default'", problems)
    assert "durabbit.batch" not in problems
    assert "warning runs: 1 run stalled" in problems
    assert "warning backlog: 'tally' on queue 'default' has a backlog of 1, which has waited" in problems
