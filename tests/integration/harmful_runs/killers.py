"""An app for daemons, whose workflow code kills its process unless the daemon is told that it is fixed."""

import os
import signal

import durabbit
from tests.support.stacks import daemon_app

app = daemon_app()
go = durabbit.Signal("go")
fatal = durabbit.Query("fatal", int)
IS_FIXED = "TEST_FIXED" in os.environ


def die():
    if not IS_FIXED:
        os.kill(os.getpid(), signal.SIGKILL)


@app.activity
async def one() -> int:
    return 1


@app.workflow
async def innocent() -> int:
    await go.receive()
    return 1


@app.workflow
async def at_once() -> int:
    if not IS_FIXED:
        os._exit(137)
    return 1


@app.workflow
async def later() -> int:
    result = await one()
    die()
    return result


@app.workflow
async def asked() -> int:
    fatal.handle(lambda: die() or 1)
    await go.receive()
    return 1
