"""What an activity does to its process stays with it."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import weakref
from pathlib import Path

import pytest

import durabbit
from durabbit.ports import background
from durabbit.ports.interrupts import is_from_signal
from tests.integration.cli.probing import Prober
from tests.integration.workers import unruly
from tests.support.harness import failure_in
from tests.support.waiting import eventually
from tests.support.workers import worker_of


def sockets_of(pid):
    links = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.add(os.readlink(path))
    return {link for link in links if link.startswith("socket:")}


def connections_of(pid):
    inodes = (line.split()[9] for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return sockets_of(pid) & {f"socket:[{inode}]" for inode in inodes}


async def test_forks_leave_a_daemon_alone(embedded, ledger):
    daemon = await embedded.daemon(unruly, "--health-port", "0")
    prober = await Prober.of(daemon)
    async with embedded.app(unruly.app).connect() as client:
        assert await client.run(unruly.call, "end_forks") == ["returned", [-signal.SIGTERM] * 5 + [1]]
        for name in ("exit_in_fork", "exit_in_fork_of_loop"):
            assert await client.run(unruly.call, name, ledger.path) == ["returned", 3]
        assert ledger.lines() == []
        _, fork = await client.run(unruly.call, "leave_fork")
        try:
            assert connections_of(daemon.process.pid)
            await eventually(lambda: not connections_of(fork))
            assert await client.run(unruly.call, "pid") == ["returned", daemon.process.pid]
            await prober.until("/readyz", 200)
            await daemon.kill()
            socket.create_server(("127.0.0.1", prober.port)).close()
        finally:
            os.kill(fork, signal.SIGKILL)


def plain_factory(loop, coroutine, **options):
    return asyncio.Task(coroutine, loop=loop, **options)


@pytest.fixture(params=[None, getattr(asyncio, "eager_task_factory", plain_factory)])
async def factory(request):
    (loop := asyncio.get_running_loop()).set_task_factory(request.param)
    yield request.param
    loop.set_task_factory(None)


async def test_an_exit_or_a_stray_cancel_in_an_activity_stays_in_its_attempt(embedded, factory):
    async with embedded.app(unruly.app).worker() as client:
        assert await client.run(unruly.call, "cancel_all") == ["returned", [True]]
        hows = ["exit", "interrupt", "exit in a task", "interrupt in a task"]
        errors = [(await client.run(unruly.call, "leave", how))[0] for how in hows]
    assert errors == ["SystemExit", "KeyboardInterrupt", "Error", "Error"]
    assert asyncio.get_running_loop().get_task_factory() is factory


@pytest.mark.parametrize("handler", [signal.default_int_handler, lambda *_: exit(0)])
def test_an_exit_that_a_signal_asks_for_is_told_apart(handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises((KeyboardInterrupt, SystemExit)) as real:
            signal.raise_signal(signal.SIGINT)
        with pytest.raises(real.type) as raised:
            raise real.type
        assert (is_from_signal(real.value), is_from_signal(raised.value)) == (True, False)
    finally:
        signal.signal(signal.SIGINT, before)


async def test_failed_attempts_free_their_locals_without_the_collector(embedded):
    app, buffers = embedded.app(), weakref.WeakSet()

    class Buffer: ...

    @app.activity(retry=None)
    def parse() -> None:
        buffers.add(buffer := Buffer())
        error = ValueError(f"cannot parse {buffer}")  # The frame holds its own error.
        raise error

    @app.workflow
    async def job() -> list:
        return [await failure_in(parse()) for _ in range(10)]

    gc.disable()
    try:
        async with app.worker() as client:
            assert await client.run(job) == [["ValueError", 1]] * 10
            await eventually(lambda: not buffers, 5)
    finally:
        gc.enable()


async def test_hung_attempts_are_reported_and_fail_liveness(embedded):
    daemon = await embedded.daemon(unruly, "--health-port", "0", "--max-hung", "2")
    prober = await Prober.of(daemon)
    async with embedded.app(unruly.app).connect() as client:
        await client.run(unruly.call, "hang", "", 0.05)
        await prober.until("/readyz", 200, "ok, but attempts hang: 1 of hang")
        await client.run(unruly.call, "hang", "", 0.05)
        await prober.until("/livez", 503, "attempts hang: 2 of hang")
    await daemon.kill()


async def test_a_supervisor_replaces_a_worker_whose_attempts_hang(embedded):
    daemon = await embedded.daemon(unruly, "--processes", "2", "--max-hung", "1")
    async with embedded.app(unruly.app).connect() as client:
        await client.run(unruly.call, "hang", "", 0.05)
    await eventually(lambda: daemon.log().count("is ready") == 3)
    assert "stopping, to be replaced, since attempts hang: 1 of hang" in daemon.log()
    assert "exited with status 0" in daemon.log()
    daemon.send(signal.SIGTERM)
    assert await daemon.exit_status() == 0


async def test_hung_attempts_have_a_gauge(embedded, measured):
    app, released = embedded.app(), asyncio.Event()

    @app.activity(retry=None, timeout=0.01, cancel_timeout=0)
    async def deaf() -> None:
        with contextlib.suppress(asyncio.CancelledError):
            await released.wait()
        await released.wait()

    @app.workflow
    async def job() -> list:
        return await failure_in(deaf())

    async def shows(count):
        await worker_of(client).maintenance.gauges.sample()
        return [point.value for point in measured("durabbit.attempts.hung", "activity").values()] == [count]

    async with app.worker() as client:
        await client.run(job)
        await eventually(lambda: shows(1))
        released.set()
        await eventually(lambda: shows(0))


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError, SystemExit, KeyboardInterrupt])
async def test_a_loop_goes_on_after_any_error(monkeypatch, caplog, error):
    monkeypatch.setattr(background, "RESTART_SECONDS", 0.001)
    tasks, starts = background.Background(), []

    async def duty():
        starts.append(None)
        raise error

    tasks.keep_running(duty)
    await eventually(lambda: len(starts) > 2)
    await tasks.cancel()
    count = len(starts)
    await asyncio.sleep(0.01)
    assert len(starts) == count
    caplog.clear()


async def test_readiness_needs_writes_and_loops_and_recovers(embedded, monkeypatch, caplog):
    async def refuse(*_):
        raise durabbit.Unavailable("the server is read-only")

    async def says(problem):
        return await health.problem() == problem

    monkeypatch.setattr(background, "RESTART_SECONDS", 0.05)
    async with embedded.app(unruly.app).worker(lease=1) as client:
        worker = worker_of(client)
        health = worker.health
        await eventually(lambda: says(None))
        with monkeypatch.context() as patch:
            patch.setattr(client._connection_.store, "register", refuse)
            assert await says("the store takes no writes")
        with monkeypatch.context() as patch:
            patch.setattr(worker.maintenance, "prune", None)
            await eventually(lambda: says("one of its loops has failed, and is being started again"))
        await eventually(lambda: says(None))
    assert await says("it is stopping")
    caplog.clear()
