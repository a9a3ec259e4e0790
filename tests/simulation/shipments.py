"""A workflow whose code differs from build to build, and a model of which build can replay what."""

import asyncio
import contextlib
import json
from dataclasses import dataclass
from functools import cache
from typing import Literal

import msgspec
from msgspec import Struct

import durabbit
from durabbit.history import events as ev
from tests.simulation import programs, stories, workflows
from tests.simulation.programs import Work

VERSIONS = {"one": 0, "another": 0, "second": 1, "third": 2, "fourth": 3}
"""The code of each build. Those after the first two are deployed in this order."""
WORKFLOWS = {"shipment": False, "pinned_shipment": True}
CARRIERS = ("carry", "haul")
ID = "shipment"

position = durabbit.Query("position", int)


class Leg(Struct):
    """An inspection, in some versions, and then a call and a sleep."""

    change: Literal["none", "patched", "unpatched"]
    since: int
    """The version that has added the inspection."""
    carrier: str
    work: float
    sleep: float


def extras_of(version):
    """What this version adds to a call: 1 has a new parameter, and each later one a new field."""
    return ["insured", "sealed", "weighed"][:version]


@cache
def definitions(version):
    app = durabbit.App("proof")
    fields = extras_of(version)[1:]
    Crate = msgspec.defstruct("Crate", [("work", float), *((name, str, "") for name in fields)])

    async def carry(label: str, crate: Crate, insured: str = "") -> workflows.Receipt:
        got = filter(None, [insured, *(getattr(crate, name) for name in fields)])
        return await workflows.take_effect("carry", " ".join([label, *got]), Work(crate.work))

    async def carry_uninsured(label: str, crate: Crate) -> workflows.Receipt:
        return await carry(label, crate)

    function, retry = carry if version else carry_uninsured, workflows.retrying(5)
    carriers = {
        "carry": app.activity(name="carry", retry=retry)(function),
        "haul": app.activity(name="haul", retry=retry, queue=programs.QUEUES[1], limit=2)(function),
    }

    @app.activity(retry=retry)
    async def inspect(label: str) -> workflows.Receipt:
        return await workflows.take_effect("inspect", label, Work(0.0))

    async def shipment(routes: list[list[Leg]]) -> None:
        """Each route is one history."""
        position.handle(lambda: number)
        for number, leg in enumerate(routes[0]):
            has_change = leg.change != "none" and version >= leg.since
            if has_change and (leg.change == "unpatched" or durabbit.patched(f"inspection-{number}")):
                with contextlib.suppress(durabbit.ActivityFailed):
                    await inspect(f"{number}/{version}")
            crate = Crate(leg.work, *fields)
            with contextlib.suppress(durabbit.ActivityFailed):  # A rule looks at why.
                await carriers[leg.carrier](f"{number}/{version}", crate, *extras_of(version)[:1])
            await asyncio.sleep(leg.sleep)
        if routes[1:]:
            declared[durabbit.workflow_info().workflow].continue_as_new(routes[1:])

    declared = {name: app.workflow(name=name, pinned=pinned)(shipment) for name, pinned in WORKFLOWS.items()}
    return app


def author_of(history):
    """The code that took a shipment's last step. None for any other history."""
    if history[0].workflow not in WORKFLOWS:
        return None
    builds = [event.build for event in history if isinstance(event, ev.Input) and event.build]
    return definitions(VERSIONS[builds[-1]] if builds else 0)


# The model, which runs none of that code


def origin_of(call):
    """The number of a call's leg, and the version that made it."""
    return tuple(map(int, json.loads(bytes(call.args[0])).split("/")))


def can_replay(build, history):
    """Whether this build would inspect just the legs that the history has inspected."""
    if history[0].workflow not in WORKFLOWS:
        return True
    legs = msgspec.json.decode(history[0].args[0], type=list[list[Leg]])[0]
    inspected = {}
    for call in history:
        if isinstance(call, ev.ActivityScheduled):
            inspected.setdefault(origin_of(call)[0], call.name == "inspect")
    for number, was_inspected in inspected.items():
        leg = legs[number]
        has_change = leg.change != "none" and VERSIONS[build] >= leg.since
        if has_change != was_inspected and not (has_change and leg.change == "patched"):
            return False
    return True


@dataclass
class Story:
    id: str
    workflow: str
    routes: list[list[Leg]]
    delay: float
    tracks_after: float

    async def play(self, ledger, through):
        player = _Player(self, ledger, through)
        await asyncio.sleep(self.delay)
        await player.call("start")
        await asyncio.sleep(self.tracks_after)
        await player.call("track")
        await player.call("result")


def generate(random):
    def leg():
        change = random.choice(["none", "patched", "unpatched"])
        carrier = random.choice(["carry", "carry", "haul"])
        return Leg(change, random.choice([1, 1, 2, 3]), carrier, *random.choices([0.01, 0.1, 0.3, 1.2], k=2))

    def story(number):
        routes = [[leg() for _ in range(random.choice([2, 3, 5]))] for _ in range(random.choice([1, 1, 2]))]
        workflow = "pinned_shipment" if random.random() < 0.25 else "shipment"
        return Story(f"{ID}-{number}", workflow, routes, number * 1.5 * random.random(), 3 * random.random())

    return [story(number) for number in range(random.choice([2, 3]))]


class _Player(stories._Player):
    async def start(self, client, value):
        workflow = client._catalog_.workflows[self.story.workflow]
        await client.start(workflow.options(id=self.story.id, if_closed="join"), self.story.routes)

    async def track(self, client, value):
        return await self._run(client).query(position)
