"""A document's approval as a state machine: two reviews side by side, a deadline, and a caller who hangs up.

python examples/document_approval.py
"""

import asyncio
from dataclasses import dataclass, field, replace
from datetime import timedelta

import durabbit
from durabbit import CancellationToken, CancellationTokenHandling

app = durabbit.App("documents")

REVIEWERS = {"legal": "ada", "finance": "bob"}


@dataclass
class Document:
    title: str
    review_time: timedelta = timedelta(days=2)
    signatures: set[str] = field(default_factory=set)


@app.activity
async def archive(document: Document) -> None:
    print(f"  archived {document.title}")


@app.activity
async def sign(document: Document) -> Document:
    actor = durabbit.activity_info().actor or "nobody"
    print(f"  {actor} signed {document.title}")
    return replace(document, signatures={actor})


@app.activity
async def fully_signed(document: Document) -> bool:
    return document.signatures == set(REVIEWERS.values())


def collect_signatures(document: Document, reviewed: Document) -> Document:
    return replace(document, signatures=document.signatures | reviewed.signatures)


def define(name: str, token_handling: CancellationTokenHandling) -> durabbit.Machine[Document]:
    machine = app.machine(name, data=Document, token_handling=token_handling)
    machine.state("draft", initial=True)
    machine.state("review", actions=[archive])
    machine.state("signed", actions=[sign], final=True)
    machine.state("approved", final=True)
    machine.state("expired", final=True)
    machine.transition("draft", "review", command="submit")
    for department, reviewer in REVIEWERS.items():
        machine.state(department)
        machine.transition("review", department, fork=True, merge=collect_signatures)
        machine.transition(department, "signed", command="sign", allow=[reviewer])
    machine.transition("review", "approved", when=fully_signed)
    machine.transition("review", "expired", after=lambda document: document.review_time)
    return machine


lenient = define("lenient", CancellationTokenHandling.IGNORE)
strict = define("strict", CancellationTokenHandling.THROW)


async def show(process: durabbit.Process[Document]) -> None:
    snapshot = await process.snapshot()
    print(f"  {snapshot.status} in {snapshot.state}, with {len(snapshot.subprocesses)} open reviews")


async def main() -> None:
    hung_up = CancellationToken()
    hung_up.cancel("the caller hung up")

    async with app.worker() as client:
        print("IGNORE: the reviews begin, although the token has fired.")
        process = await client.start(lenient, Document("the lease"))
        await process.command("submit", token=hung_up)
        await show(process)
        for reviewer in REVIEWERS.values():
            await process.command("sign", actor=reviewer)
        await process.result()
        await show(process)

        print("THROW: the state's work is kept, and nothing follows it until someone proceeds.")
        process = await client.start(strict, Document("the merger"))
        try:
            await process.command("submit", token=hung_up)
        except durabbit.ProcessExecutionError as error:
            print(f"  {error.__cause__!r}")
        await show(process)
        await process.proceed()
        await show(process)
        await process.cancel()

        print("Nobody signs in time.")
        process = await client.start(strict, Document("the memo", review_time=timedelta(seconds=0.2)))
        await process.command("submit")
        await process.result()
        await show(process)


if __name__ == "__main__":
    asyncio.run(main())
