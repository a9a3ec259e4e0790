"""An attempt in a process has all that one in its worker has, and can always be stopped."""

import asyncio
import os
import signal
import time
from datetime import timedelta

import pytest

import durabbit
from tests.integration.processes import mill
from tests.support.harness import ends_cancelled, events


@pytest.fixture
async def client(embedded):
    async with embedded.app(mill.app).worker(grace=0) as client:
        yield client


async def test_values_errors_resources_and_heartbeats_work_there(client):
    assert await client.run(mill.grinding) == ["rye flour", 4, True, 40]
    assert await client.run(mill.call, "flood", []) == 4_999
    assert await client.run(mill.call, "in_a_pool", []) == [1, 2]
    first, local = [await client.run(mill.call, "pid", [], {"local": each}) for each in (False, True)]
    assert first == local != os.getpid()
    assert [await client.run(mill.call, "untidy", []) for _ in range(2)] == [[os.getcwd(), True]] * 2
    assert await client.run(mill.items) == [[0, 1, None], [1, 2, 4], [2, 1, None]]


async def test_the_policy_judges_the_real_error_and_result_by_the_environments_clock():
    async with durabbit.testing.environment(mill.app) as env:
        began, run = env.now, await env.start(mill.call, "jam", [])
        assert await run.result() == ["Jammed", "jammed", 3]
        assert env.now - began == timedelta(hours=2)
        [gave_up] = await events(run, "activity_failed")
        assert "raise Jammed(" in gave_up.failure.traceback
        assert await env.run(mill.call, "use_client", []) == [4, 8, ["completed", "terminated"]]
        env.mock(mill.pid, os.getpid)
        assert await env.run(mill.call, "pid", []) == os.getpid()


async def test_the_client_works_there(rabbitmq):
    async with rabbitmq.app(mill.app).worker(grace=0) as client:
        assert await client.run(mill.call, "use_client", []) == [4, 8, ["completed", "terminated"]]
        assert await client.run(mill.call, "start_within", [rabbitmq.store.partition("?")[0]]) == 12


async def test_a_failed_attempt_leaves_nothing_running_beside_the_next(client):
    before = await client.run(mill.call, "pid", [])
    for hangs in (False, True):
        assert (await client.run(mill.call, "impatient", [hangs]))[0] == "TimeoutError"
        assert mill.is_alive(before) is not hangs


async def test_a_crash_costs_one_attempt_and_says_what_it_was(client, ledger, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    neighbour = await client.start(mill.call, "meet", [ledger.path, 2], {"timeout": 100})
    await ledger.shows("here")
    for pid in mill.pids_in(ledger):  # As a platform does that signals all of a worker's processes.
        os.kill(pid, signal.SIGTERM)
    for how, kind, words in [
        ("sys.exit", "SystemExit", "2"),
        ("segfault", "AttemptCrashed", "was killed by SIGSEGV"),
        ("exit", "AttemptCrashed", "exited with status 7"),
        ("kill", "AttemptCrashed", "SIGKILL, as happens when the system runs out of memory"),
        ("keeper", "AttemptCrashed", "SIGKILL"),
    ]:
        error_type, message, attempts = await client.run(mill.call, "crash", [how])
        assert (error_type, words in message, attempts) == (kind, True, 1), message
    assert "last words before exit" in capfd.readouterr().out
    ledger.write("here")
    assert [await neighbour.result()] == mill.pids_in(ledger)
    assert [each.attempts for each in await events(neighbour, "activity_completed")] == [1]


async def test_code_that_cooperates_is_cancelled_and_keeps_its_process(client, ledger):
    before = await client.run(mill.call, "pid", [])
    for number, name in enumerate(["spin", "spin_async", "doze"], 1):
        run = await client.start(mill.job, name, ledger.path)
        await ledger.shows("begun", number)
        await run.cancel(reason="enough")
        await ends_cancelled(run)
    assert ledger.lines() == ["begun", "stopped: enough", "cleaned up beside 0 processes"] * 3
    assert await client.run(mill.call, "pid", []) == before


@pytest.mark.parametrize("name", ["stubborn", "careless"])
async def test_all_that_goes_on_after_a_cancel_is_dead_before_the_cleanup(client, ledger, name):
    run = await client.start(mill.job, name, ledger.path)
    await ledger.shows("begun")
    assert all(map(mill.is_alive, mill.pids_in(ledger)))
    await run.cancel()
    await ends_cancelled(run)
    assert ledger.lines()[-1] == "cleaned up beside 0 processes"


async def test_timeouts_fire_the_token_and_then_kill(client, ledger):
    assert (await client.run(mill.call, "spin", [ledger.path], {"timeout": 0.3}))[0] == "AttemptTimeout"
    assert ledger.lines() == ["begun", "stopped: timeout"]
    run = await client.start(mill.call, "beat_and_stop", [ledger.path], {"heartbeat_timeout": 0.8})
    await ledger.shows("beating")
    time.sleep(0.9)  # A neighbour blocks the worker's loop, so that the heartbeats wait unread.
    ended = await run.result()
    assert (ended[0], ledger.lines()[-1]) == ("HeartbeatTimeout", "beaten, cancelled: False")
    assert (await client.run(mill.call, "stubborn", [ledger.path], {"timeout": 0.5}))[0] == "AttemptTimeout"
    assert not any(map(mill.is_alive, mill.pids_in(ledger)))


async def test_logs_spans_and_metrics_leave_the_process(
    embedded, tracing, measured, caplog, capfd, monkeypatch
):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "console")
    async with embedded.app(mill.app).worker(grace=0) as client:
        run = await client.start(mill.call, "talk", [])
        await run.result()
    [record] = [each for each in caplog.records if each.name == "mill"]
    assert (record.getMessage(), record.stone, record.funcName) == ("2 sacks", "Stone(pid=1)", "talk")
    assert {"id": run.id, "activity": "talk", "attempt": 1}.items() <= record.durabbit.items()
    assert record.exc_text.endswith("Damp: 12 % water")
    assert record.process != os.getpid()
    [span] = tracing.named("sift")
    assert (dict(span.attributes), [each.name for each in span.events]) == ({"mesh": 3}, ["shaken"])
    assert tracing.tree()["activity talk", "sift"] == 1
    assert '"name": "mill.sacks"' in capfd.readouterr().err


async def test_a_machines_action_has_its_pass_and_its_token(client, ledger):
    process, token = await client.start(mill.machine, ledger.path), durabbit.CancellationToken()
    shutting = asyncio.ensure_future(process.command("shut", mill.Sack(kilos=3), token=token))
    await ledger.shows("shut shut 3")
    token.cancel("hung up")
    with pytest.raises(durabbit.ProcessExecutionError):
        await shutting
    assert ledger.lines() == ["shut shut 3"]
