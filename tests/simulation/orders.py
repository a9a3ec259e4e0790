"""An order with a child and a cleanup, and clients that ask for its id again in every way."""

import asyncio
import contextlib
import copy
import dataclasses

from msgspec import Struct

import durabbit
from durabbit.definitions.declarations import NamedWorkflow
from tests.simulation import stories, workflows
from tests.simulation.programs import Work

SHARE = 0.25
"""Of the seeds that have such a story."""
LABELS = {"kind": "order"}
TIMEOUT = 1000.0
VERBS = {"place", "place_other", "place_as_parcel", "place_rival"}

_PARCEL = "parcel"

definitions = durabbit.App("proof")


class Habits(Struct):
    continues: bool
    parcel_fails: bool
    refunds: bool
    refund_fails: bool


async def _perform(what, *, fails=False):
    once = workflows.perform.options(retry=workflows.retrying(1))
    await once(f"{durabbit.workflow_info().run_id}/{what}", Work(0.05, failures=int(fails), attempts=1), "")


@definitions.workflow(id=_PARCEL)
async def parcel(item: str, fails: bool) -> str:
    await asyncio.sleep(0.1)
    if fails:
        raise workflows.Planned(item)
    return item


@definitions.workflow(labels=LABELS, timeout=TIMEOUT)
async def order(habits: Habits, item: str, continued: bool = False) -> str:
    if habits.continues and not continued:
        order.continue_as_new(habits, item, True)
    try:
        try:
            await _perform("charge")
            return await parcel(item, habits.parcel_fails)
        except (asyncio.CancelledError, durabbit.WorkflowFailed):
            if habits.refunds:
                await durabbit.detached(_perform("refund", fails=habits.refund_fails))
            raise
    except durabbit.Error as error:
        raise workflows.Planned(item) from error


@dataclasses.dataclass
class Story:
    id: str
    habits: Habits
    knows: str
    """What the client has of the workflow: its "code", its "name", or a name that is "unpublished"."""
    retried: bool
    cancels_after: float | None
    reset = 0
    """The default point."""

    async def play(self, ledger, through):
        player = _Player(self, ledger, through)

        async def ask_again():
            await asyncio.gather(*map(player.call, ("place", "place_other", "place_as_parcel")))

        await asyncio.gather(player.call("place"), player.call("place"))
        await ask_again()
        if self.cancels_after is not None:
            await asyncio.sleep(self.cancels_after)
            await player.call("withdraw")
        await player.call("see_out")
        await ask_again()
        await player.call("place_rival")
        await asyncio.gather(player.call("reset"), player.call("reset"))
        await player.call("see_out")
        await player.call("reset")
        await ask_again()


def generate(random):
    """None or one."""
    if random.random() >= SHARE:
        return []
    habits = Habits(*(random.random() < 0.5 for _ in range(4)))
    cancels_after = random.choice([None, 0.2 * random.random()])
    knows = random.choice(["code", "name", "unpublished"])
    return [Story("order", habits, knows, random.random() < 0.3, cancels_after)]


class _Player(stories._WorkflowPlayer):
    workflow = order

    async def _order(self, client):
        options = {"id": self.story.id} | ({"retry": workflows.retrying(2)} if self.story.retried else {})
        if self.story.knows == "code":
            return order.options(**options)
        if self.story.knows == "unpublished":  # The workers are up before any client, so this is staged.
            return NamedWorkflow(order.name, None).options(**options)
        client = copy.copy(client)
        client._catalog_ = dataclasses.replace(client._catalog_, workflows={})
        return (await client.workflow(order.name)).options(**options)

    async def place(self, client, value):
        await client.start(await self._order(client), self.story.habits, "tea")

    async def place_other(self, client, value):
        await client.start(await self._order(client), self.story.habits, "rum")

    async def place_as_parcel(self, client, value):
        await client.start(
            parcel.options(id=self.story.id, if_running="join", if_closed="join"), "tea", False
        )

    async def place_rival(self, client, value):
        """Other orders, whose children have the id of the first one's."""
        with contextlib.suppress(durabbit.NotFound, durabbit.AlreadyStarted):
            await client.get(_PARCEL).describe()
            for item in ("tea", "rum"):
                await client.start(order.options(id=f"rival-{item}"), self.story.habits, item)

    async def withdraw(self, client, value):
        await self._run(client).cancel()

    async def see_out(self, client, value):
        with contextlib.suppress(durabbit.WorkflowFailed, durabbit.WorkflowCancelled):
            await self._run(client).result()
