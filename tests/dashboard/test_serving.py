"""The command, and the dashboard's connection to its store."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import sys

import httpx
import pytest

from durabbit.dashboard import Dashboard
from tests.dashboard import shop
from tests.dashboard.visiting import Visitor
from tests.support.proxy import Proxy, changed

PASSWORD = "DURABBIT_DASHBOARD_PASSWORD"


@pytest.fixture
async def command(embedded):
    """Starts it with the app's name alone, and gives the process and its first line."""
    processes = []

    async def command(*flags, program=("-m", "durabbit"), **variables):
        target = ["-A", embedded.name, "--store", embedded.store, "--broker", embedded.broker]
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, *program, "dashboard", *target, *flags),
            cwd=embedded.directory,
            env=os.environ | {PASSWORD: ""} | variables,
            stderr=asyncio.subprocess.PIPE,
        )
        processes.append(process)
        return process, (await process.stderr.readline()).decode()

    async with embedded.app(shop.app).connect() as client:
        await client.start(shop.sleeper.options(id="order-1"))
    yield command
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
async def test_it_serves_on_loopback_until_a_signal(command, stop):
    process, line = await command(
        "--port", "0", "--read-only", "--allow-host", "ops.test", **{PASSWORD: "pw"}
    )
    url = re.fullmatch(r"the dashboard is ready at (http://127\.0\.0\.1:\d+/)\n", line)[1]
    async with httpx.AsyncClient(base_url=url, trust_env=False, auth=("", "pw"), timeout=60) as http:
        assert "order-1" in (await http.get("", headers={"host": "ops.test"})).text
        assert (await http.get("", headers={"host": "other.test"})).status_code == 400
        assert (await http.get("", auth=None)).status_code == 401
        assert "read-only" in (await http.post("run?id=order-1&act=pause")).text
    process.send_signal(stop)
    assert await process.communicate() == (None, b"") and process.returncode == 0


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ([], {}, f"is not loopback.*{PASSWORD}.*--allow-anonymous"),
        (["--allow-anonymous"], {}, "cannot listen .* already in use"),
        ([], {PASSWORD: "pw"}, "cannot listen .* already in use"),
    ],
)
async def test_another_address_needs_a_password_or_a_flag(command, flags, variables, message):
    """The port is taken, so nothing ever listens beyond loopback."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        process, line = await command("--host", "0.0.0.0", "--port", port, *flags, **variables)
    assert re.search(message, line) and await process.wait() == 1


async def test_a_missing_extra_is_named(command):
    script = "import sys; sys.modules['uvicorn'] = None; from durabbit.cli import main; sys.exit(main())"
    process, line = await command("--port", "0", program=("-c", script))
    assert "needs uvicorn" in line and "`dashboard` extra" in line and await process.wait() == 1


async def test_it_rides_out_a_store_that_is_away_at_first_or_later(rabbitmq):
    async with Proxy(rabbitmq.store) as proxy:
        site = Dashboard(
            rabbitmq.name, store=changed(proxy.url, login="postgres:s3cret"), broker=rabbitmq.broker
        )
        async with contextlib.aclosing(site), Visitor(site) as visitor:
            for _ in range(2):
                await proxy.cut()
                for page in await asyncio.gather(visitor.open(""), visitor.open("workers")):
                    assert page.status == 503 and "PostgreSQL" in page.alert and "s3cret" not in page.source
                proxy.restore()
                assert "No runs yet" in (await visitor.open("")).text
