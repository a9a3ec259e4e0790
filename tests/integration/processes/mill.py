"""An app whose activities run in processes, and misbehave there in every way."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

import pydantic
import tenacity
from opentelemetry import metrics, trace

import durabbit
from tests.support.stacks import Ledger, daemon_app

app = daemon_app()
HOUR = 3600
THRICE = tenacity.Retrying(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_none())


@dataclass
class Stone:
    pid: int


class Grain:
    def __init__(self, kind):
        self.kind = kind


class Sack(pydantic.BaseModel):
    kilos: int


class Damp(Exception):
    def __init__(self, percent):
        super().__init__(f"{percent} % water")
        self.percent = percent


class Jammed(Exception):
    """It holds what no payload can, as the errors of HTTP clients do."""

    def __init__(self, gear):
        super().__init__("jammed")
        self.gear = gear


app.converter(Grain, encode=lambda grain: grain.kind, decode=Grain)


@app.lifespan
async def stone():
    if os.environ.get("MILL_IS_BROKEN"):
        raise ConnectionError("no water")
    yield Stone(os.getpid())
    if path := os.environ.get("MILL_LEDGER"):
        Ledger(path).write(f"closed {os.getpid()}")


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def pids_in(ledger):
    return [int(pid) for line in ledger.lines() if line.startswith("pids") for pid in line.split()[1:]]


def hold_the_gil():
    ctypes.PyDLL(None).sleep(HOUR)


@app.workflow
async def call(name: str, args: list[Any], options: dict[str, Any] = {}) -> Any:  # noqa: B006
    try:
        return await globals()[name].options(**options)(*args)
    except durabbit.ActivityFailed as error:
        return [error.error_type, error.message, error.attempts]


@app.activity(process=True)
def pid(megabytes: int = 0) -> int:
    b"x" * (megabytes << 20)
    return os.getpid()


@app.activity(process=True, raises=Damp)
async def grind(grain: Grain, sack: Sack) -> tuple[Grain, Sack, bool]:
    if sack.kilos < 0:
        raise Damp(40)
    in_own_process = durabbit.activity_info().resource(Stone).pid == os.getpid()
    return Grain(f"{grain.kind} flour"), Sack(kilos=sack.kilos - 1), in_own_process


@app.workflow
async def grinding() -> list[Any]:
    flour, sack, in_own_process = await grind(Grain("rye"), Sack(kilos=5))
    try:
        await grind(Grain("rye"), Sack(kilos=-1))
    except Damp as damp:
        return [flour.kind, sack.kilos, in_own_process, damp.percent]
    return []


@app.activity(
    process=True,
    retry=tenacity.Retrying(
        wait=tenacity.wait_fixed(HOUR),
        retry=tenacity.retry_if_exception(lambda error: error.gear() < 3) | tenacity.retry_if_result(bool),
    ),
)
def jam() -> bool:
    if (attempt := durabbit.activity_info().attempt) == 2:
        return True
    raise Jammed(lambda: attempt)


@app.activity(process=True, retry=THRICE)
def item(number: int) -> list[Any]:
    info = durabbit.activity_info()
    if number == 1 and info.attempt == 1:
        for step in range(5):
            info.heartbeat(step)
        os._exit(3)
    return [number, info.attempt, info.last_heartbeat]


@app.workflow
async def items() -> list[list[Any]]:
    return await durabbit.batch(item, range(3), chunk=3)


@app.activity(process=True, retry=None)
def crash(how: str) -> None:
    print("last words before", how)
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "exit":
        os._exit(7)
    elif how == "sys.exit":
        sys.exit(2)
    os.kill(os.getppid() if how == "keeper" else os.getpid(), signal.SIGKILL)
    time.sleep(HOUR)


@app.activity(process=True, retry=None)
def spin(path: str, token: durabbit.CancellationToken) -> None:
    Ledger(path).write("begun")
    try:
        while True:
            token.raise_if_cancelled()
    finally:
        Ledger(path).write(f"stopped: {token.reason}")


@app.activity(process=True, retry=None)
async def spin_async(path: str, token: durabbit.CancellationToken) -> None:
    Ledger(path).write("begun")
    try:
        while True:
            token.raise_if_cancelled()
    finally:
        await asyncio.sleep(0.001)
        Ledger(path).write(f"stopped: {token.reason}")


@app.activity(process=True, retry=None)
async def doze(path: str) -> None:
    Ledger(path).write("begun")
    try:
        await asyncio.sleep(HOUR)
    except asyncio.CancelledError as error:
        Ledger(path).write(f"stopped: {error}")
        raise


@app.activity(process=True, retry=None, cancel_timeout=0.1)
def stubborn(path: str) -> None:
    """It starts a child and a daemon, which nothing links to it any more, and then lets no thread run."""
    child = subprocess.Popen(["sleep", "3600"])
    daemon = subprocess.check_output("sleep 3600 >&- 2>&- & echo $!", shell=True, start_new_session=True)
    Ledger(path).write(f"pids {os.getpid()} {child.pid} {int(daemon)}\nbegun")
    hold_the_gil()


@app.activity(process=True, retry=None)
async def careless(path: str) -> None:
    """Its cancellation leaves a thread at work."""

    def work():
        Ledger(path).write(f"pids {os.getpid()}\nbegun")
        while True:
            pass

    await asyncio.to_thread(work)


@app.activity(process=True, retry=None)
async def impatient(hangs: bool) -> None:
    """It fails, with its thread still at work or not."""
    await asyncio.to_thread(int)
    await asyncio.wait_for(asyncio.to_thread(time.sleep, HOUR) if hangs else asyncio.sleep(HOUR), 0.05)


@app.activity(process=True, retry=None)
async def untidy() -> list[Any]:
    """It does what a script may do."""
    folder = os.getcwd()
    os.chdir("/")
    own = asyncio.create_task(asyncio.sleep(HOUR))
    for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
        task.cancel()
    return [folder, others == {own}]


@app.activity
def tidy(path: str) -> None:
    ledger = Ledger(path)
    ledger.write(f"cleaned up beside {sum(map(is_alive, pids_in(ledger)))} processes")


@app.workflow
async def job(name: str, path: str) -> None:
    try:
        await globals()[name](path)
    finally:
        await durabbit.detached(tidy(path))


@app.activity(process=True, retry=THRICE)
def flood() -> int:
    info = durabbit.activity_info()
    if info.attempt > 1:
        return info.last_heartbeat
    for step in range(5_000):
        info.heartbeat(step)
    raise ValueError


@app.activity(process=True, retry=None)
def beat_and_stop(path: str, token: durabbit.CancellationToken) -> None:
    """It beats for longer than its timeout, and then no more."""
    Ledger(path).write("beating")
    for _ in range(60):
        durabbit.activity_info().heartbeat()
        time.sleep(0.02)
    Ledger(path).write(f"beaten, cancelled: {token.cancelled}")
    while True:
        token.raise_if_cancelled()
        time.sleep(0.01)


@app.activity(process=True)
def meet(path: str, count: int) -> int:
    (ledger := Ledger(path)).write(f"pids {os.getpid()}\nhere")
    while ledger.lines().count("here") < count:
        time.sleep(0.01)
    return os.getpid()


@app.activity(process=True)
def talk() -> None:
    metrics.get_meter("mill").create_counter("mill.sacks").add(2)
    with trace.get_tracer("mill").start_as_current_span("sift", attributes={"mesh": 3}) as span:
        span.add_event("shaken")
        try:
            raise Damp(12)
        except Damp:
            logging.getLogger("mill").warning("%d sacks", 2, exc_info=True, extra={"stone": Stone(1)})


@app.activity(process=True)
def in_a_pool() -> list[int]:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(abs, [-1, -2])


@app.activity(process=True)
def surroundings() -> list[Any]:
    return [hash("durabbit"), os.environ.get("PYTHONHASHSEED"), sys.flags.no_user_site]


@app.activity
def workers_surroundings() -> list[Any]:
    return surroundings.__wrapped__()


weight, finish = durabbit.Query("weight", int), durabbit.Signal("finish")


@app.workflow
async def weighing(kilos: int) -> int:
    weight.handle(lambda: kilos)
    await finish.receive()
    return 2 * kilos


@app.activity(process=True, retry=None)
async def use_client() -> list[Any]:
    client = durabbit.activity_info().client
    run = await client.start(weighing, 4)
    asked = await run.query(weight)
    await run.signal(finish)
    result = await run.result()
    await (await client.start(weighing, 5)).terminate()
    listed = [each.status async for each in client.list(workflow="weighing")]
    try:
        await client.get("nothing").describe()
    except durabbit.NotFound:
        return [asked, result, sorted(listed)]
    return []


@app.activity(process=True, retry=None)
async def start_within(url: str) -> int:
    import asyncpg

    client, connection = durabbit.activity_info().client, await asyncpg.connect(url)
    async with connection.transaction():
        run = await client.within(connection).start(weighing, 6)
    await connection.close()
    await run.signal(finish)
    return await run.result()


@app.activity(process=True)
def press(data: str, token: durabbit.CancellationToken) -> None:
    info = durabbit.activity_info()
    Ledger(data).write(f"{info.state} {info.command} {info.payload.kilos}")
    while True:
        token.raise_if_cancelled()


machine = app.machine("oil", data=str, token_handling="throw")
machine.state("open", initial=True)
machine.state("shut", actions=[press])
machine.transition("open", "shut", command="shut", payload=Sack)
