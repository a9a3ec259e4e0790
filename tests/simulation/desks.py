"""A run that labels itself and backs off for longer than a seed lasts, and an operator who steers it."""

import asyncio
import contextlib
from dataclasses import dataclass
from datetime import timedelta

import tenacity

import durabbit
from tests.simulation import stories, workflows
from tests.simulation.programs import Work

SHARE = 1 / 8
"""Of the seeds that choose their own weather."""
IN_EACH_SEED = False
BACKOFF = 1000.0

definitions = durabbit.App("proof")


def _slowly(attempts):
    return tenacity.Retrying(stop=tenacity.stop_after_attempt(attempts), wait=tenacity.wait_fixed(BACKOFF))


@definitions.workflow(labels={"kind": "desk"}, retry=_slowly(2))
async def desk(activity: str, rounds: int, fails: bool) -> None:
    """Each call's arguments have the labels, so a replay that sees others fails."""
    info, work = durabbit.workflow_info(), Work(0.05, failures=1, activity=activity)
    call = workflows.ACTIVITIES[activity].options(retry=_slowly(work.attempts))
    for number in range(2):
        durabbit.label(stage=f"code {rounds}.{number}", even="yes" if number == 0 else None)
        with contextlib.suppress(durabbit.ActivityFailed):
            await call(f"{info.run_id}/{number}/{durabbit.workflow_info().labels}/", work, "")
    durabbit.label(stage="code end", last=info.run_id)
    if rounds > 1:
        desk.continue_as_new(activity, rounds - 1, fails)
    if fails and info.attempt == 1:
        raise workflows.Planned(info.id)


@dataclass
class Story:
    id: str
    arguments: tuple[str, int, bool]
    pauses: list[float]
    """Between the operator's rounds, over and over."""

    async def play(self, ledger, through):
        player = _Player(self, ledger, through)
        await player.call("open_desk")
        number = 0
        while not player.has_closed:
            await asyncio.sleep(self.pauses[(number := number + 1) % len(self.pauses)])
            await player.call("retry_now")
            await player.call("label", f"operator {number}")
            await player.call("read_labels")


def generate(random, *, is_free):
    """None or one. Its `random` is its own, so that it shifts no seed which lacks it."""
    if not (IN_EACH_SEED or (is_free and random.random() < SHARE)):
        return []
    arguments = random.choice(["perform", "scarce", "keyed"]), random.choice([1, 2]), random.random() < 0.5
    return [Story("desk", arguments, [0.8 * random.random() for _ in range(3)])]


class _Player(stories._Player):
    workflow = desk
    has_closed = False

    async def open_desk(self, client, value):
        await client.start(desk.options(id=self.story.id, if_closed="join"), *self.story.arguments)

    async def label(self, client, value):
        """Only the operator sets `mine`."""
        await self._run(client).label(mine=value, stage=value)

    async def read_labels(self, client, value):
        return (await self._run(client).describe()).labels

    async def retry_now(self, client, value):
        """Its answer is the backoffs that were there both before it and after it."""
        before = await self._backoffs(client)
        try:
            await self._run(client).retry_now()
        except durabbit.RunClosed:
            self.has_closed = True
        return sorted(before & await self._backoffs(client))

    async def _backoffs(self, client):
        info, far = (
            await self._run(client).describe(),
            client._connection_.now() + timedelta(seconds=BACKOFF / 2),
        )
        ends = info.not_before, *(activity.retry_at for activity in info.activities)
        return {end.isoformat() for end in ends if end and end > far}
