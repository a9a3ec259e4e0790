"""An app whose runs wait for people, in each of the ways that code does."""

import asyncio
import contextlib
import enum
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, Literal

import pydantic
import tenacity

import durabbit
from tests.support.stacks import daemon_app

DAY = 86400
app = daemon_app()


class Urgency(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclass
class Address:
    city: str
    floor: int = 0


@dataclass
class Decision:
    by: str
    amount: Decimal
    verdict: Literal["yes", "no"]
    until: date | None
    remind: datetime | None = None
    urgency: Urgency = Urgency.LOW
    ship_to: Address | None = None
    tags: list[str] = field(default_factory=list)


class Refund(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0, alias="amountInCents")
    is_final: bool = False


decide = durabbit.Signal("decide", Decision)
withdraw = durabbit.Signal("withdraw")
comment = durabbit.Signal("comment", str)
later = SimpleNamespace(archive=durabbit.Signal("archive", int))
refund = durabbit.Update("refund", Refund, int)
elsewhere = durabbit.Signal("elsewhere")


@app.workflow
async def review(budget: int, note: str = "none", *, within: timedelta = timedelta(days=7)) -> Any:
    def pay(asked: Refund) -> int:
        nonlocal budget
        budget -= asked.cents
        return budget

    def check(asked: Refund) -> None:
        if asked.cents > budget:
            raise ValueError(f"only {budget} are left")

    refund.handle(pay, validate=check)
    async with asyncio.timeout(within.total_seconds()):
        decision = await decide.receive()
    return [decision, await later.archive.receive()]


@app.workflow
async def racing() -> None:
    tasks = [asyncio.create_task(each.receive()) for each in (comment, withdraw)]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.sleep(DAY)


@app.workflow
async def grouped() -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(comment.receive())
        group.create_task(asyncio.wait_for(withdraw.receive(), DAY))


@app.workflow
async def polling() -> None:
    await durabbit.until(lambda: comment.pending or withdraw.pending)
    await asyncio.sleep(DAY)


@app.workflow
async def patient() -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(comment.receive(), 60)
    await asyncio.sleep(DAY)
    successor.continue_as_new()


@app.workflow
async def successor() -> None:
    await elsewhere.receive()


@app.workflow
async def restless(has_continued: bool = False) -> None:
    if not has_continued:
        await withdraw.receive()
        restless.continue_as_new(True)
    await asyncio.sleep(DAY)


@app.workflow
async def inventive() -> list[int]:
    return [await durabbit.Signal(f"reply-{number}", int).receive() for number in range(2)]


@app.activity(retry=tenacity.Retrying(wait=tenacity.wait_fixed(3600)))
async def call_partner(problem: str = "") -> str:
    if problem:
        raise ConnectionError(problem)
    return "answered"


@app.workflow
async def crowd() -> None:
    async def call(problem: str, after: float) -> None:
        await asyncio.sleep(after)
        await call_partner(problem)

    await asyncio.gather(*(call("a new one", 3 * 3600) for _ in range(5)), call("the oldest", 0))


@app.workflow(on_error="stall")
async def child(fate: str) -> None:
    if fate == "bug":
        raise KeyError("price")
    if fate == "lock":
        async with durabbit.lock("door"):
            await withdraw.receive()
    elif fate in ("down", "unserved", "done"):
        queue = "far" if fate == "unserved" else "default"
        await call_partner.options(queue=queue)("no route" * (fate == "down"))
    else:
        await withdraw.receive()


@app.workflow
async def family(fates: list[str], ticks: int = 0) -> None:
    id = durabbit.workflow_info().id
    calls = (child.options(id=f"{id}-{number}")(fate) for number, fate in enumerate(fates))
    children = asyncio.gather(*calls, return_exceptions=True)
    await asyncio.sleep(1 if ticks else 0)
    await asyncio.gather(*(asyncio.sleep(0.001) for _ in range(ticks)))
    await children


@app.workflow
async def holder(*names: str) -> None:
    async def hold(name: str) -> None:
        async with durabbit.lock(name):
            await asyncio.sleep(DAY)

    await asyncio.gather(*map(hold, names))


@app.activity(retry=None)
async def inspect_ticket(ticket: Address) -> Address:
    ticket.floor += 1
    if ticket.city == "Atlantis" and ticket.floor == 1:
        raise LookupError("no such city")
    return ticket


ticket = app.machine("ticket", data=Address)
ticket.state("new", initial=True)
ticket.state("open", actions=[inspect_ticket])
ticket.state("closed", final=True)
ticket.transition("new", "open", command="accept", payload=Refund, allow=["ada"])
ticket.transition("open", "open", command="poke")
ticket.transition("open", "new", command="move", payload=Address)
ticket.transition("open", "closed", command="close")
