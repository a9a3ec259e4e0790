"""An approval that waits for a person, reminds them, and expires at a deadline.

python examples/approval.py
"""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import durabbit

app = durabbit.App("approvals")


@dataclass
class Request:
    subject: str
    approver: str
    deadline: timedelta = timedelta(days=7)
    remind_every: timedelta = timedelta(days=2)


@dataclass
class Decision:
    approved: bool
    by: str


decide = durabbit.Signal("decide", Decision)
reminders = durabbit.Query("reminders", int)


@app.activity
async def notify(person: str, message: str) -> None:
    print(f"  to {person}: {message}")


@app.workflow
async def approval(request: Request) -> Literal["approved", "rejected", "expired"]:
    sent = 0
    reminders.handle(lambda: sent)

    async def keep_reminding() -> None:
        nonlocal sent
        while True:
            await asyncio.sleep(request.remind_every.total_seconds())
            try:
                await notify(request.approver, f"reminder: {request.subject}")
                sent += 1
            except durabbit.ActivityFailed as error:
                durabbit.logger.warning("a reminder was not sent: %s", error)

    await notify(request.approver, f"please decide: {request.subject}")
    reminding = asyncio.create_task(keep_reminding())
    try:
        async with asyncio.timeout(request.deadline.total_seconds()):
            while (decision := await decide.receive()).by != request.approver:
                durabbit.logger.warning("%s may not decide this", decision.by)
    except TimeoutError:
        return "expired"
    finally:
        reminding.cancel()
    return "approved" if decision.approved else "rejected"


async def main() -> None:
    async with app.worker() as client:
        print("A request that is approved after a reminder:")
        run = await client.start(approval, Request("a laptop", "ada", remind_every=timedelta(seconds=0.5)))
        while not await run.query(reminders):
            await asyncio.sleep(0.05)
        await run.signal(decide, Decision(approved=True, by="ada"))
        print(" ", await run.result())

        print("A request that nobody answers:")
        print(" ", await client.run(approval, Request("a yacht", "ada", deadline=timedelta(seconds=0.5))))


if __name__ == "__main__":
    asyncio.run(main())
