"""How a worker starts, bounds, replaces and ends its activity processes."""

import asyncio
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import durabbit
from durabbit.worker.processes import pool
from tests.integration.processes import mill
from tests.support.harness import events
from tests.support.waiting import PATIENCE, eventually
from tests.support.workers import worker_of


async def gone(*pids):
    await eventually(lambda: not any(map(mill.is_alive, pids)))


async def test_processes_are_replaced_when_worn_out_and_leave_when_idle(embedded, ledger, monkeypatch):
    monkeypatch.setenv("MILL_LEDGER", ledger.path)
    async with embedded.app(mill.app).worker(process_attempts=2, process_memory=200) as client:
        pids = [await client.run(mill.call, "pid", [megabytes]) for megabytes in (0, 0, 200)]
        monkeypatch.setattr(pool, "IDLE_SECONDS", 0.05)
        pids.append(await client.run(mill.call, "pid", []))
        assert list(map(pids.index, pids)) == [0, 0, 2, 3]
        await gone(*pids)
        assert set(ledger.lines()) == {f"closed {pid}" for pid in pids}


async def test_attempts_run_side_by_side_up_to_the_limit(embedded, ledger):
    async with embedded.app(mill.app).worker(activity_processes=2) as client:
        runs = [await client.start(mill.call, "meet", [ledger.path, 2]) for _ in range(5)]
        pids = {await run.result() for run in runs}
        assert len(pids) == 2
        for pid in pids:  # The next attempt is sent to one that will never read it.
            os.kill(pid, signal.SIGSTOP)
        run = await client.start(mill.call, "pid", [])
        await eventually(lambda: worker_of(client).activities.running)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        last = await run.result()
        assert [each.attempts for each in await events(run, "activity_completed")] == [1]
    assert not mill.is_alive(last)


async def test_nothing_outlives_a_killed_worker(embedded, ledger):
    daemon = await embedded.spawn(mill, python=["-s"], PYTHONHASHSEED="5").ready()
    async with embedded.app(mill.app).connect() as client:
        seen = await client.run(mill.call, "surroundings", [])
        assert seen == await client.run(mill.call, "workers_surroundings", [])
        assert seen[1:] == ["5", 1]
        await client.start(mill.job, "stubborn", ledger.path)
        await ledger.shows("begun")
    assert all(map(mill.is_alive, mill.pids_in(ledger)))
    await daemon.kill()
    await gone(*mill.pids_in(ledger))


async def test_a_worker_that_stops_hands_its_attempts_back_uncharged(embedded, ledger):
    app = embedded.app(mill.app)
    async with app.worker(grace=0) as client:
        runs = [await client.start(mill.job, name, ledger.path) for name in ("spin", "stubborn")]
        await ledger.shows("begun", 2)
    assert "stopped: shutdown" in ledger.lines()
    assert not any(map(mill.is_alive, mill.pids_in(ledger)))
    async with app.connect() as client:
        for run in runs:
            [activity] = (await client.get(run.id).describe()).activities
            assert (activity.state, activity.attempt) == ("queued", 1)


async def test_a_process_that_cannot_start_costs_no_attempt_and_fails_readiness(
    embedded, monkeypatch, caplog
):
    async def says(problem):
        return await worker_of(client).health.problem() == problem

    monkeypatch.setattr(pool, "FIRST_PAUSE_SECONDS", 0.01)
    async with embedded.app(mill.app).worker(process_attempts=1) as client:
        monkeypatch.setenv("MILL_IS_BROKEN", "yes")
        await client.run(mill.call, "pid", [])
        run = await client.start(mill.call, "pid", [])
        await eventually(lambda: says("it cannot start an activity process"))
        monkeypatch.delenv("MILL_IS_BROKEN")
        await run.result()
        assert [each.attempts for each in await events(run, "activity_completed")] == [1]
        await eventually(lambda: says(None))
    assert "ConnectionError: no water" in caplog.text
    caplog.clear()


SCRIPT = """
import asyncio, dataclasses, durabbit
app = durabbit.App("script", store="memory://")

@dataclasses.dataclass
class Answer:
    module: str

def where() -> Answer:
    return Answer(__name__)

@app.workflow
async def flow() -> str:
    return (await activity()).module

async def main():
    async with app.worker() as client:
        print(await client.run(flow))
"""
DECLARE = "activity = app.activity(process=True)(where)\n"
GUARD = "if __name__ == '__main__':\n    "
RUN = "asyncio.run(main())\n"


async def python(folder, *arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    ended = await asyncio.to_thread(
        subprocess.run, command, cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    return (ended.stdout or ended.stderr).strip().splitlines()[-1]


async def test_a_script_works_or_is_refused_before_it_takes_work(tmp_path):
    async def check(name, ending, expected, *arguments):
        (tmp_path / f"shop/{name}.py").write_text(SCRIPT + ending)
        assert expected in await python(tmp_path, *arguments or [f"shop/{name}.py"]), name

    (tmp_path / "shop").mkdir()
    await asyncio.gather(
        check("script", DECLARE + GUARD + RUN, "__mp_main__"),
        check("module", f"from . import __doc__\n{DECLARE}{GUARD}{RUN}", "__mp_main__", "-m", "shop.module"),
        check("no_guard", DECLARE + RUN, "no_guard.py. Start the worker under `if __name__"),
        check("beside_the_guard", f"{DECLARE}{GUARD}pass\n{RUN}", "importing the app starts a worker"),
        check("under_the_guard", f"{GUARD}{DECLARE}    {RUN}", "does not declare activity 'where'"),
        check("no_file", "", "at a prompt or in a notebook", "-c", SCRIPT + DECLARE + RUN),
    )


async def test_django_is_set_up_as_in_the_worker_and_a_changed_file_is_named(tmp_path):
    files = {
        "settings": """
            INSTALLED_APPS = ["django.contrib.contenttypes"]
            DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "real"}}
        """,
        "flows": """
            import durabbit
            from django.conf import settings
            from django.contrib.contenttypes.models import ContentType
            app = durabbit.App("django")

            @app.activity(process=True, retry=None)
            def look() -> str:
                return f"{ContentType.objects.get().model} {settings.EMAIL_BACKEND.split('.')[-2]}"

            @app.workflow
            async def flow() -> str:
                return await look()
        """,
        "manage": """
            import asyncio, logging.handlers, os, django, django.test.utils, durabbit.testing
            os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
            django.setup()
            import flows
            django.test.utils.setup_test_environment()
            django.db.connection.settings_dict["TEST"]["NAME"] = "for tests"
            django.db.connection.creation.create_test_db(verbosity=0)
            logging.root.addHandler(logged := logging.handlers.BufferingHandler(10))

            async def main():
                async with durabbit.testing.environment(flows.app) as env:
                    await asyncio.sleep(0.02)  # Files are dated by a coarse clock.
                    os.utime(flows.__file__)
                    print(await env.run(flows.flow), [each.getMessage() for each in logged.buffer])
            asyncio.run(main())
        """,
    }
    for name, source in files.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    said = await python(tmp_path, "manage.py")
    assert said.startswith("contenttype locmem"), said
    assert "flows.py has changed since this worker started" in said


async def test_what_no_process_could_import_is_refused_at_the_start(embedded):
    app = embedded.app()
    app.activity(process=True)(os.getpid)
    for opened in app.worker(), durabbit.testing.environment(app):
        with pytest.raises(durabbit.ConfigurationError, match="no module holds an app that has activity"):
            async with opened:
                pass


@pytest.mark.parametrize("setting", ["activity_processes", "process_attempts", "process_memory"])
async def test_a_wrong_setting_is_refused(setting):
    with pytest.raises(durabbit.ConfigurationError, match=f"{setting} must be a whole number of 1 or more"):
        async with mill.app.worker(**{setting: 0}):
            pass


def test_the_option_belongs_on_the_decorator():
    with pytest.raises(durabbit.ConfigurationError, match="the process of 'tidy' belongs on its decorator"):
        mill.tidy.options(process=True)
