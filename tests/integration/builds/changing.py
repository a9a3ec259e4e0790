"""The app of daemons whose code differs by the variable CODE. The first release can import it too."""

import os
import signal

import durabbit

app = durabbit.App(os.environ.get("TEST_APP_NAME", "unnamed"))
CODE = os.environ.get("CODE", "old")
go = durabbit.Signal("go")
steps = durabbit.Query("steps", int)


@app.activity
async def work() -> None: ...


@app.activity
async def check() -> None: ...


@app.workflow
async def order(kind: str = "same") -> str:
    count = 0
    steps.handle(lambda: count)
    if CODE == "new" and kind == "deadly":
        os.kill(os.getpid(), signal.SIGKILL)
    await (check if CODE == "new" and kind == "differs" else work)()
    while count < 2:
        await go.receive()
        count += 1
    return CODE
