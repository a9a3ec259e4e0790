"""The app that the command line's tests reach."""

import asyncio

import durabbit

app = durabbit.App("an_office")


@app.activity(retry=None)
async def note(data: list[str]) -> list[str]:
    info = durabbit.activity_info()
    if info.payload == 13:
        raise ValueError("that is unlucky")
    return [*data, f"{info.actor} gave {info.payload}"]


@app.workflow
async def plain() -> None:
    await asyncio.Event().wait()


paper = app.machine("paper", data=list[str])
paper.state("draft", initial=True)
paper.state("review", actions=[note])
paper.state("aside")
paper.state("approved")
paper.state("done", final=True)
paper.transition("draft", "review", command="submit", payload=int, allow=lambda actor: actor == "ada")
paper.transition("review", "aside", fork=True)
paper.transition("review", "draft", after=3600)
paper.transition("review", "approved", command="approve")
paper.transition("approved", "done")
