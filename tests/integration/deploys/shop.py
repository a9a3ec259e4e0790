"""An app in three releases, of which the variable RELEASE chooses one. The first also runs on abdaa26.

The second adds a patched call and a parameter. The third adds a field, and for large orders a call with no
patch, so that it and the others cannot replay each other's large orders.
"""

import asyncio
import dataclasses
import os

import durabbit
from tests.support.stacks import Ledger, daemon_app

RELEASE = int(os.environ.get("RELEASE", "1"))

app = daemon_app()
go = durabbit.Signal("go")


@dataclasses.dataclass
class Job:
    name: str
    caller: int
    """The release of the workflow's code."""
    if RELEASE >= 3:
        wrapping: str = ""


def done(job, coupon=""):
    """What was done, for which release, by which, and with which of the additions."""
    line = f"{job.name} {job.caller} {RELEASE} {coupon} {getattr(job, 'wrapping', '')}".strip()
    Ledger(os.environ["LEDGER"]).write(f"{durabbit.activity_info().id} {line}")
    return line


# With no retry, an attempt that is charged for a deploy fails its run.
if RELEASE == 1:

    @app.activity(retry=None)
    async def work(job: Job) -> str:
        return done(job)
else:

    @app.activity(retry=None)
    async def work(job: Job, coupon: str = "") -> str:
        return done(job, coupon)


async def do(name):
    job = Job(name, RELEASE, "wrapped") if RELEASE >= 3 else Job(name, RELEASE)
    return await (work(job, "coupon") if RELEASE >= 2 else work(job))


@app.workflow
async def order(is_large: bool, waits: bool) -> list[str]:
    lines = [await do("reserve")]
    if RELEASE >= 2 and durabbit.patched("check"):
        await asyncio.sleep(0.01)
        lines.append(await do("check"))
    if RELEASE >= 3 and is_large:
        await asyncio.sleep(0.01)
        lines.append(await do("screen"))
    lines.append(await do("charge"))
    await (go.receive() if waits else asyncio.sleep(0.1))
    return [*lines, await do("ship")]


if hasattr(durabbit.Client, "builds"):  # abdaa26 has no pins.

    @app.workflow(pinned=True)
    async def pinned_order() -> list[str]:
        lines = [await do("reserve"), await do("charge")]
        await go.receive()
        return [*lines, await do("ship")]
