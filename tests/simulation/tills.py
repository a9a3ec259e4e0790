"""An entity that returns when it is idle, and clients whose messages come just as it does."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass

from msgspec import Struct

import durabbit
from tests.simulation import stories, workflows

SHARE = 0.25
"""Of the seeds that have such a story."""
VERBS = {"bring", "drop", "pay", "linger", "survey"}

definitions = durabbit.App("proof")
item = durabbit.Signal("item", str)
pay = durabbit.Update("pay", str, str)
linger = durabbit.Update("linger", str, str)
"""Waits for what never happens."""


class Habits(Struct):
    idle: float
    work: float
    drains: bool
    """Whether it looks at `pending` before it returns."""
    continues: bool
    """Whether it continues as new after each item."""
    patient: bool
    """Whether it first lets its updates end."""
    fails: bool
    """Whether its first attempt fails on its first item."""


class Takings(Struct):
    items: list[str] = []
    paid: list[str] = []


@definitions.workflow(retry=workflows.retrying(2))
async def till(habits: Habits, takings: Takings) -> Takings:
    async def on_pay(value):
        await asyncio.sleep(habits.idle)
        takings.paid.append(value)
        return value

    pay.handle(on_pay)
    linger.handle(lambda _: durabbit.until(lambda: False))
    while True:
        try:
            value = await asyncio.wait_for(item.receive(), habits.idle)
        except TimeoutError:
            if habits.drains and item.pending:
                continue
            return takings
        if habits.fails and not takings.items and durabbit.workflow_info().attempt == 1:
            raise workflows.Planned(value)
        takings.items.append(value)
        await asyncio.sleep(habits.work)
        if habits.continues:
            if habits.patient:
                await durabbit.updates_ended()
            till.continue_as_new(habits, takings)


@dataclass
class Story:
    id: str
    habits: Habits
    calls: list[tuple[float, str]]
    patience: float | None
    """After how long a client cancels its first try at a signal, and makes another."""

    async def play(self, ledger, through):
        player = _Player(self, ledger, through)
        await player.call("bring", "first")
        async with asyncio.TaskGroup() as group:
            for number, (pause, verb) in enumerate(self.calls):
                await asyncio.sleep(pause)
                call = player.call(verb, f"{verb}-{number}")
                await call if verb in ("bring", "drop") else group.create_task(call)
        await player.call("survey")


def generate(random):
    """None or one."""
    if random.random() >= SHARE:
        return []
    flags = [random.random() < share for share in (0.5, 0.4, 0.5, 0.2)]
    habits = Habits(random.choice([0.1, 0.3]), random.choice([0.0, 0.05]), *flags)
    verbs = ["bring", "bring", "bring", "drop", "drop", "pay", "pay" if habits.patient else "linger"]
    near_its_end = habits.idle + habits.work
    calls = [
        (
            random.choice([0, near_its_end, near_its_end]) + random.choice([0.002, 0.02]) * random.random(),
            verb,
        )
        for verb in random.choices(verbs, k=random.choice([3, 6, 10]))
    ]
    return [Story("till", habits, calls, random.choice([None, None, 0.0002, 0.003]))]


class _Player(stories._Player):
    """The answer to a signal is how often it was sent. A key holds in one run, so a repeat may reach two."""

    workflow = till

    def __init__(self, story, ledger, through):
        super().__init__(story, ledger, through)
        self._tries = Counter()

    async def _send(self, value, send):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if self._tries[value] else self.story.patience):
                self._tries[value] += 1
                await send()
                return self._tries[value]
        return await self._send(value, send)

    async def bring(self, client, value):
        workflow = till.options(id=self.story.id).with_signal(item, value, key=value)
        return await self._send(value, lambda: client.start(workflow, self.story.habits, Takings()))

    async def drop(self, client, value):
        return await self._send(value, lambda: self._run(client).signal(item, value, key=value))

    async def pay(self, client, value):
        return await self._run(client).update(pay, value, key=value)

    async def linger(self, client, value):
        return await self._run(client).update(linger, value, key=value)

    async def survey(self, client, value):
        """What `describe` says that each of the id's runs has left."""
        await self._run(client).result()
        runs = [client.get(each.id, run_id=each.run_id) async for each in client.list(workflow=till)]
        return {info.run_id: info.unreceived for run in runs if (info := await run.describe()).closed_at}
