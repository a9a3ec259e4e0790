"""When each action of a bulk job is refused, and how it takes effect only once.

A rule's `judge` changes nothing, and gives a mark: what it must remember of the run to see later that the
action has been done. Its `perform` is given that mark and the run as it is then, however often it is called.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

from msgspec import Raw

from durabbit.client import interfaces
from durabbit.client.bulk.actions import DONE, Order
from durabbit.client.bulk.parents import Parents
from durabbit.client.run import Run
from durabbit.client.waiting import ClientWaits
from durabbit.connection.connection import Connection
from durabbit.definitions.catalog import Catalog
from durabbit.errors import ConfigurationError, Error, NotFound, RunClosed, Unavailable
from durabbit.history import chunks, labels
from durabbit.history import events as ev
from durabbit.history.payloads import Codec
from durabbit.operations import backoffs, children, control, labelling, reads, reset_children, resets
from durabbit.ports.store import StoredRun, TooLarge
from durabbit.runtime import arguments
from durabbit.telemetry.logs import log
from durabbit.values import Status, storable

T = TypeVar("T")
Mark: TypeAlias = list[Any]

_REFUSAL_CHARACTERS = 1000


class Chosen(NamedTuple):
    """A run of a selection. One that was named by an id which no run had has an empty `run_id`."""

    id: str
    run_id: str
    tier: int = 0
    """Within a page, a run waits for all those of lower tiers."""


class Refusal(NamedTuple):
    """Why a run is left as it is."""

    text: str
    is_needless: bool = False
    """Whether that is only because it has no need of the action."""


class _Needless(Error):
    """The run is already as the action would leave it."""


class Judged(NamedTuple):
    """A run that an action can be applied to."""

    run: StoredRun
    mark: Mark


@dataclass(frozen=True)
class Means:
    """What a process has with which to touch runs."""

    connection: Connection
    waiting: ClientWaits
    catalog: Catalog


class Rule:
    """One job's action. `token` is the job's own, and makes the keys of what it posts."""

    is_for_open_runs: ClassVar[bool] = True
    needs_key: ClassVar[bool] = True
    """Whether a process needs one of the app's encryption keys to do it."""
    first: ClassVar[Literal["parents", "children"] | None] = None
    """Which are touched first where both are selected, if that matters."""
    _needless: ClassVar[tuple[type[Error], ...]] = (_Needless,)
    """The errors which say that a run has no need of the action."""
    _at_once: ClassVar[int] = 16
    """How many runs are touched at a time."""

    def __init__(self, means: Means, order: Order, value: Raw, token: str) -> None:
        self._means = means
        self._connection = means.connection
        self._order = order
        self._value = value
        self._key = f"bulk/{token}"
        self._accepted: set[str] = set()
        """The run ids of those that this object has judged, and has not refused."""

    @staticmethod
    def selects(run: StoredRun) -> bool:
        """Whether a filter takes this run, of those that match it."""
        return True

    async def judge_page(self, page: Sequence[Chosen]) -> list[Judged | Refusal]:
        """For each run, its mark, or why it is refused."""

        async def judge(chosen: Chosen) -> Judged:
            mark = await self.judge(run := await self._located(chosen))
            self._accepted.add(run.run_id)
            return Judged(run, mark)

        return await self._in_tiers([(chosen, partial(judge, chosen)) for chosen in page], len(page))

    async def perform_page(self, page: Sequence[tuple[Chosen, Mark]]) -> list[Refusal | None]:
        """Touch each run, and give why it is refused after all, or None."""
        calls = [(chosen, partial(self._perform_on, chosen, mark)) for chosen, mark in page]
        return await self._in_tiers(calls, self._at_once)

    async def judge(self, run: StoredRun) -> Mark:
        """Raise why the run is refused, or give its mark."""
        self._refuse_if_closed(run)
        return []

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        """Change the run unless that has been done, or raise why it no longer can be."""
        raise NotImplementedError

    async def _perform_on(self, chosen: Chosen, mark: Mark) -> None:
        await self.perform(await self._located(chosen), mark)

    async def _located(self, chosen: Chosen | StoredRun) -> StoredRun:
        if not chosen.run_id:
            raise Error(f"app {self._connection.app!r} had no run with the id {chosen.id!r}")
        return await reads.locate(self._connection, chosen.id, chosen.run_id)

    async def _in_tiers(
        self, calls: Sequence[tuple[Chosen, Callable[[], Awaitable[T]]]], at_once: int
    ) -> list[T | Refusal]:
        """Each call's result or refusal. Only an outage is raised, so no one run holds up the rest."""
        turns, answers = asyncio.Semaphore(at_once), dict[int, T | Refusal]()

        async def attempt(index: int) -> None:
            async with turns:
                try:
                    answers[index] = await calls[index][1]()
                except Exception as error:
                    if isinstance(error, Unavailable) and not isinstance(error, TooLarge):
                        raise
                    answers[index] = self._refusal(error)

        for tier in sorted({chosen.tier for chosen, _ in calls}):
            tasks = [
                asyncio.create_task(attempt(n)) for n, (each, _) in enumerate(calls) if each.tier == tier
            ]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        return [answers[index] for index in range(len(calls))]

    def _refusal(self, error: Exception) -> Refusal:
        if isinstance(error, Error):
            return Refusal(storable(str(error), _REFUSAL_CHARACTERS), isinstance(error, self._needless))
        log.exception("a bulk job has passed over a run")
        return Refusal(storable(f"{type(error).__name__}: {error}", _REFUSAL_CHARACTERS))

    def _refuse_if_closed(self, run: StoredRun) -> None:
        if run.outcome is not None:
            raise RunClosed(
                f"run {run.id!r} has ended ({run.status}), so it cannot be {DONE[self._order.action]}"
            )


class _Reset(Rule):
    """The store lets a run be reset once. The mark says whether it counts on the resets of children.

    Nobody looks at each run of a job, so a reset with no point must not repeat a child's work either, nor
    do what a parent has made up for.
    """

    is_for_open_runs = False
    first = "children"
    _at_once = 50  # They share their commits.
    _served: set[str]
    _parents: Parents

    async def judge_page(self, page: Sequence[Chosen]) -> list[Judged | Refusal]:
        self._served, self._parents = await self._connection.served_routes(), Parents(self._connection)
        return await super().judge_page(page)

    async def judge(self, run: StoredRun) -> Mark:
        if await self._is_done(run):
            raise _Needless(f"run {run.id!r} has been reset already, to the same point")
        connection, waiting, catalog = self._connection, self._means.waiting, self._means.catalog
        handle: Run[Any] = Run(connection, waiting, catalog.coding, run.id, Codec(Any, "the run's result"))
        replay = partial(handle._mismatch_in_, run, self._served)
        division, _ = await resets.divide(connection, run, self._order.to, replay)
        if self._order.to is not None:
            return []
        if run.status != Status.COMPLETED and not division.stays_cancelled:
            await self._refuse_if_given_up(run, division.kept[0])
        again = await reset_children.started_again(connection, run, division)
        for child in again:
            if child.run_id not in self._accepted:
                await self._refuse_to_repeat(run, child)
        return [True] if any(child.run_id in self._accepted for child in again) else []

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        if await self._is_done(run):
            return
        if mark:
            division, _ = await resets.divide(self._connection, run, None, None)
            for child in await reset_children.started_again(self._connection, run, division):
                await self._refuse_to_repeat(run, child)
        await resets.reset(self._connection, run, self._order.to, self._order.reason, None, only_latest=True)

    async def _refuse_if_given_up(self, run: StoredRun, started: ev.Event) -> None:
        assert isinstance(started, ev.RunStarted)
        if parent := await self._parents.gone_on_without(run, started):
            raise ConfigurationError(
                f"run {run.id!r} was not reset, since {parent!r}, whose work it is part of, has gone on "
                "without it and may have made up for it. If its work is still wanted, give `to`, or reset "
                "this run by itself."
            )

    async def _refuse_to_repeat(self, run: StoredRun, child: StoredRun) -> None:
        if await reset_children.has_done_work(self._connection, child):
            raise ConfigurationError(
                f"run {run.id!r} was not reset, since its child {child.id!r} ({child.status}) would start "
                "again from the top, and repeat what it has done. Reset the child too, once it has closed. "
                f"To repeat that work, give `to` {child.workflow!r}."
            )

    async def _is_done(self, run: StoredRun) -> bool:
        is_latest = (await reads.locate(self._connection, run.id, None)).run_id == run.run_id
        if await resets.repeated(
            self._connection, run if is_latest else await self._located(run), self._order.to, by_id=False
        ):
            return True
        if not is_latest:
            raise resets.started_again(run)
        return False


class _RetryNow(Rule):
    """The mark names the run's backoffs, so the one after the next attempt is not ended too."""

    async def judge(self, run: StoredRun) -> Mark:
        if run.status == Status.COMPLETED:
            raise _Needless(f"run {run.id!r} has completed")
        if not (waits := await backoffs.retry_now(self._connection, run, dry_run=True)):
            raise _Needless(f"run {run.id!r} is in no backoff. `durabbit diagnose` says what it waits for.")
        return [*waits]

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        with contextlib.suppress(RunClosed):  # The retry may be why.
            await backoffs.retry_now(self._connection, run, dry_run=False, only={*mark})


class _Label(Rule):
    """An open run's post has a key. A closed run takes none, so the mark has the values to be replaced."""

    is_for_open_runs = False

    async def judge(self, run: StoredRun) -> Mark:
        labels.changed(run.id, run.labels, changes := self._order.labels or {})
        return [run.labels.get(key) for key in changes]

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        changes = {
            key: value
            for (key, value), before in zip((self._order.labels or {}).items(), mark, strict=True)
            if run.outcome is None or run.labels.get(key) == before
        }
        await labelling.label(self._connection, run, changes, self._key)


class _Signal(Rule):
    """The store takes one post with a key, and knows the key even once the run has closed."""

    @staticmethod
    def selects(run: StoredRun) -> bool:
        return run.workflow != chunks.PART_WORKFLOW  # It has none of the user's code, so it takes no signal.

    async def judge(self, run: StoredRun) -> Mark:
        self._refuse_if_closed(run)
        name, key = self._order.signal, self._order.key
        assert name is not None
        if key and await control.has_had_signal(self._connection, run, name, key):
            raise _Needless(f"run {run.id!r} has had the signal {name!r} with the key {key!r} already")
        if self._order.check is not False:
            await interfaces.check_message(
                self._connection, self._means.waiting, run, "signal", name, self._value
            )
        return []

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        order = self._order
        assert order.signal is not None
        key = order.key or self._key
        await control.signal(self._connection, run, order.signal, self._value, key, None, layout=order.layout)


class _Pause(Rule):
    """The store takes a request only from a row that has missed no other. The history then tells the rest.

    The mark has the run's count of requests, the length of its history, and the pauses in its inbox.
    """

    needs_key = False
    _needless = (_Needless, RunClosed, NotFound)
    _pauses: ClassVar[bool] = True
    _needless_in: ClassVar[Status] = Status.PAUSED

    async def judge(self, run: StoredRun) -> Mark:
        self._refuse_if_closed(run)
        if run.status == self._needless_in:
            raise _Needless(f"run {run.id!r} is {run.status} already")
        return await self._mark(run)

    async def _mark(self, run: StoredRun) -> Mark:
        is_so_already = (run.status == Status.PAUSED) == self._pauses
        return [run.control_requests, run.seq, -1 if is_so_already else await self._changes(run, run.seq)]

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        requests, seq, changes = mark
        while run.control_requests == requests or await self._changes(run, seq) <= changes:
            self._refuse_if_closed(run)
            if await control.try_to_set_paused(self._connection, run, self._pauses):
                return
            run = await self._located(run)

    async def _changes(self, run: StoredRun, seq: int) -> int:
        """How often the run has been paused, or else resumed, from this position of its history on."""
        connection, kind = self._connection, ev.RunPaused if self._pauses else ev.RunResumed
        if (loaded := await connection.load((run.run_id, seq))) is None:
            raise NotFound(f"run {run.id!r} has been deleted")
        base = loaded.run.base
        earlier = await connection.store.events(run.run_id, seq, base - seq) if seq < base else []
        return sum(isinstance(each, kind) for each in ev.salvage((*earlier, *loaded.events, *loaded.inbox)))


class _Resume(_Pause):
    """The reverse of `_Pause`. It also gives a run that kills its workers another try."""

    _pauses = False
    _needless_in = Status.RUNNING


class _Cancel(_Resume):
    """A run keeps its first request. To a run that has had one, it is only the end of a pause.

    A parent goes first, or it would take its child's end for a failure, and might go on with other work.
    """

    first = "parents"

    async def judge(self, run: StoredRun) -> Mark:
        self._refuse_if_closed(run)
        return [] if run.cancel is None else await self._mark(run)

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        if mark:
            await super().perform(run, mark)
        elif run.cancel is None:
            await control.cancel(self._connection, run, self._order.reason, None)
            if (run := await self._located(run)).cancel is None:
                self._refuse_if_closed(run)


class _Terminate(Rule):
    """A run closes once. A parent goes first, or its code would act on its child's end."""

    needs_key = False
    first = "parents"
    _needless = (RunClosed, NotFound)

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        if run.outcome is None:
            await control.terminate(self._connection, run, self._order.reason, None)
            run = await self._located(run)
        if run.status != Status.TERMINATED:
            self._refuse_if_closed(run)


class _Accept(Rule):
    """The post has a key, so it never accepts a later stall."""

    @staticmethod
    def selects(run: StoredRun) -> bool:
        return arguments.is_their_stall(run.stall)

    async def judge(self, run: StoredRun) -> Mark:
        control.check_acceptable(run)
        return []

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        if self._key not in await self._connection.store.keys(run.run_id):
            await control.accept_arguments(self._connection, run, self._order.reason, self._key)


class _Delete(Rule):
    """A run that was there when it was judged, and is gone, has been deleted."""

    is_for_open_runs = False
    needs_key = False
    _needless = (NotFound,)

    async def judge(self, run: StoredRun) -> Mark:
        await children.check_deletable(self._connection, run)
        return []

    async def perform(self, run: StoredRun, mark: Mark) -> None:
        await children.delete(self._connection, run)

    async def _perform_on(self, chosen: Chosen, mark: Mark) -> None:
        if run := await self._connection.find(chosen.id, chosen.run_id):
            await self.perform(run, mark)


RULES: dict[str, type[Rule]] = {
    "reset": _Reset,
    "retry_now": _RetryNow,
    "label": _Label,
    "signal": _Signal,
    "pause": _Pause,
    "resume": _Resume,
    "cancel": _Cancel,
    "terminate": _Terminate,
    "accept": _Accept,
    "delete": _Delete,
}
"""By the name of the action."""
