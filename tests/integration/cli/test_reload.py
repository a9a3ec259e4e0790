"""`durabbit worker --reload`, as real processes."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.stacks import Daemon
from tests.support.waiting import eventually

FLOWS = """
import importlib, durabbit
import wording
app = durabbit.App("test")
@app.workflow
async def greet() -> str:
    return wording.WORD
app.activity(importlib.import_module("plug" + "in").extra)
"""


@pytest.fixture
def start(embedded, tmp_path):
    (tmp_path / "flows.py").write_text(FLOWS)
    (tmp_path / "plugin.py").write_text("async def extra() -> None: ...\n")

    def start(module="flows"):
        environment = embedded.environment | {"PYTHONDONTWRITEBYTECODE": "", "DURABBIT_BUILD": ""}
        command = sys.executable, "-m", "durabbit", "worker", "-A", module, "--reload"
        with (path := tmp_path / "reload.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=tmp_path, env=environment, stderr=log, start_new_session=True
            )
        embedded.daemons.append(Daemon(process, path))
        return embedded.daemons[-1]

    return start


def write(path, text):
    """Always at one time, as if within a second, which fools Python's cache of bytecode."""
    (draft := path.with_suffix(".draft")).write_text(text)
    os.utime(draft, (1e9, 1e9))
    draft.replace(path)


async def says(daemon, words, times):
    await eventually(lambda: daemon.log().count(words) == times)


async def test_the_worker_follows_its_source_through_faults_and_an_undo(start, embedded, tmp_path):
    daemon, wording = start(), tmp_path / "wording.py"
    await says(daemon, "starts again when its source changes", 1)
    assert "No module named 'wording'" in daemon.log()
    async with embedded.app().connect() as client:

        async def build_that_says(word, number):
            write(wording, f"WORD = {word!r}\n")
            await says(daemon, "is the newest", number)
            assert await client.run("greet") == word
            [worker] = await client.workers()
            return worker.build

        first, second = await build_that_says("one", 1), await build_that_says("two", 2)
        write(tmp_path / "plugin.py", "async def extra(\n")
        await says(daemon, "starts again when its source changes", 2)
        assert "SyntaxError" in daemon.log()
        write(wording, "WORD = 'one'\n")
        write(tmp_path / "plugin.py", "async def extra() -> None: ...\n")
        assert await build_that_says("one", 3) == first != second
        order = await client._connection_.store.builds("test", [first, second])
        assert [build.name for build in order] == [first, second]

        os.killpg(daemon.process.pid, signal.SIGINT)  # As Ctrl-C does.
        assert await daemon.exit_status() == 0
        assert await client.workers() == []
    assert daemon.log().count("the worker has stopped") == 3
    assert "Traceback" not in daemon.log()
    with pytest.raises(ProcessLookupError):
        os.killpg(daemon.process.pid, 0)


async def test_the_worker_stops_when_the_reloader_is_killed(start, tmp_path):
    write(tmp_path / "wording.py", "")
    await (daemon := await start().ready()).kill()
    await says(daemon, "the worker has stopped", 1)


async def test_a_module_that_does_not_exist_ends_the_command(start):
    daemon = start("flwos")
    assert await daemon.exit_status() == 1
    assert re.fullmatch("error: there is no module 'flwos' .*\n", daemon.log())


async def test_what_cannot_be_reloaded_is_refused(cli):
    assert "--processes" in (await cli("worker", "-A", "flows", "--reload", "--processes", "2")).error(2)
    assert "build of its own" in (await cli("worker", "-A", "flows", "--reload", "--build", "v1")).error(2)
