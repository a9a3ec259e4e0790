"""Workflow code that does what cannot be replayed."""

import asyncio
import contextlib
import itertools
import logging
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types

import pytest

import durabbit
from durabbit.worker.workflows.watchdog import Watchdog
from tests.support.runs import Run, guarded


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("open", lambda path: path.write_text("x")),
        ("os.mkdir", lambda path: path.mkdir()),
        ("os.listdir", lambda path: os.listdir(path.parent)),
        (
            "subprocess.Popen",
            lambda path: subprocess.run([sys.executable, "-c", f"open({str(path)!r}, 'w')"]),
        ),
        ("Thread.start", lambda path: threading.Thread(target=path.touch).start()),
        ("asyncio.to_thread", lambda path: asyncio.to_thread(path.touch).send(None)),
        ("loop.add_reader", lambda path: asyncio.get_running_loop().add_reader(0, path.touch)),
    ],
)
async def test_io_or_a_thread_is_stopped_and_named_even_if_the_code_catches_all(tmp_path, name, call):
    async def flow():
        with contextlib.suppress(BaseException):
            call(tmp_path / "made")

    with pytest.raises(
        durabbit.NondeterminismError, match=rf"{name}.* at .*test_watchdog.py:\d+.* an activity"
    ):
        await guarded(flow)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("blocking", [True, False])
async def test_a_connection_is_stopped_before_it_is_made(blocking):
    async def flow():
        if blocking:
            client.connect(server.getsockname())
        await asyncio.open_connection(*server.getsockname())

    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        with pytest.raises(durabbit.NondeterminismError, match=r"socket\.connect|loop\.create_connection"):
            await guarded(flow)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


async def test_imports_and_logging_are_no_io(tmp_path, monkeypatch):
    async def flow():
        import imported_late

        logger.warning(imported_late.WORD)

    (tmp_path / "imported_late.py").write_text("WORD = 'logged'")
    monkeypatch.syspath_prepend(tmp_path)
    logger = logging.Logger("private")
    with contextlib.closing(logging.FileHandler(tmp_path / "log", delay=True)) as handler:
        logger.addHandler(handler)
        assert (await guarded(flow)).events[-1].kind == "run_completed"
    del sys.modules["imported_late"]
    assert (tmp_path / "log").read_text() == "logged\n"


LIBRARY = """
class {name}:
    def info(self, path):
        path.write_text("logged")
"""


@pytest.mark.parametrize("name", ["FileLogger", "Storage"])
async def test_an_unknown_library_may_do_io_only_in_its_logger(tmp_path, name):
    async def flow():
        library[name]().info(tmp_path / "log")

    (source := tmp_path / "site-packages" / "unknown.py").parent.mkdir()
    source.write_text(LIBRARY.format(name=name))
    library = runpy.run_path(str(source), run_name="unknown")
    with contextlib.suppress(durabbit.NondeterminismError):
        await guarded(flow)
    assert (tmp_path / "log").exists() == (name == "FileLogger")


async def test_an_attribute_that_is_named_replaying_excuses_nothing(tmp_path):
    async def flow():
        if not player.replaying:
            (tmp_path / "made").touch()

    player = types.SimpleNamespace(replaying=False)
    with pytest.raises(durabbit.NondeterminismError, match="called open"):
        await guarded(flow)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_finalizer_that_happens_to_run_during_a_step_is_not_the_workflows_io(tmp_path):
    async def flow():
        garbage.clear()

    garbage = [tempfile.TemporaryDirectory(dir=tmp_path)]
    assert (await guarded(flow)).events[-1].kind == "run_completed"
    assert not list(tmp_path.iterdir())


async def never_waits():
    while True:
        pass


async def waits_for_nothing():
    while True:
        await asyncio.sleep(0)


async def polls_in_a_task():
    async def poll():
        while True:
            with contextlib.suppress(Exception):
                time.monotonic()

    async with asyncio.TaskGroup() as group:
        group.create_task(poll())


@pytest.mark.parametrize("flow", [never_waits, waits_for_nothing, polls_in_a_task])
async def test_a_step_that_does_not_yield_stalls_and_frees_the_worker(flow):
    task = asyncio.current_task()
    with pytest.raises(durabbit.NondeterminismError, match=r"more than 0.2 s .* at .*test_watchdog.py:\d+"):
        await guarded(flow, step_timeout=0.2)
    await asyncio.sleep(0)
    assert asyncio.current_task() is task


async def test_the_line_that_has_started_the_worker_is_never_taken_for_workflow_code():
    watchdog, sites = Watchdog(600), []

    def work():
        yield sites.append(watchdog._site_in_slice())

    async def flow():
        pass

    instance = Run(flow).execution.instance
    watchdog.run_slice(instance, work(), [])
    watchdog.run_slice(instance, map(sites.append, itertools.starmap(watchdog._site_in_slice, [()])), [])
    assert sites[0].file == __file__ and sites[1] is None and watchdog._site_in_slice() is None
