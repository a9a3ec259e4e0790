"""An app whose activities do to their own process what careless code does."""

import asyncio
import atexit
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import durabbit
from tests.support.stacks import Ledger, daemon_app

app = daemon_app()
HOUR = 3600
forking = multiprocessing.get_context("fork")


@app.workflow
async def call(name: str, argument: str = "", timeout: float | None = None) -> list:
    try:
        return ["returned", await globals()[name].options(timeout=timeout)(argument)]
    except durabbit.ActivityFailed as error:
        return [error.error_type, error.attempts]


@app.activity(retry=None)
def end_forks(_: str) -> list[int]:
    """Each is signalled as soon as it exists."""
    codes = []
    for _ in range(5):
        (fork := forking.Process(target=time.sleep, args=[20])).start()
        fork.terminate()
        fork.join()
        codes.append(fork.exitcode)
    with forking.Pool(2) as pool:
        return codes + pool.map(abs, [-1])


@app.activity(retry=None)
def exit_in_fork(path: str) -> int:
    atexit.register(Ledger(path).write, "an exit function ran")
    if (pid := os.fork()) == 0:
        sys.exit(3)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@app.activity(retry=None)
async def exit_in_fork_of_loop(path: str) -> int:
    return exit_in_fork.__wrapped__(path)


@app.activity(retry=None)
def leave_fork(_: str) -> int:
    (fork := forking.Process(target=time.sleep, args=[60])).start()
    return fork.pid


@app.activity(retry=None)
async def leave(how: str) -> None:
    async def raise_it():
        raise SystemExit(1) if "exit" in how else KeyboardInterrupt

    await (asyncio.gather(raise_it()) if "task" in how else raise_it())


@app.activity(retry=None)
async def cancel_all(_: str) -> list[bool]:
    own = asyncio.create_task(asyncio.sleep(HOUR))
    for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
        task.cancel()
    await asyncio.wait(others)
    return [task is own for task in others]


@app.activity(retry=None, cancel_timeout=0)
def hang(_: str) -> None:
    """Python waits at its exit for the thread of an executor."""
    ThreadPoolExecutor().submit(time.sleep, HOUR).result()


@app.activity
def pid(_: str) -> int:
    return os.getpid()
