"""Turns each call of the store's port into one statement, which takes all of the call's rows at once."""

import asyncio
import contextlib
import copy
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, Self, TypeVar

from msgspec.structs import astuple, replace

from durabbit import Status
from durabbit.ports.inspection import StoreReport
from durabbit.ports.locks import Grant, LockChanges, LockRequest
from durabbit.ports.store import (
    ANSWER,
    SCHEDULE,
    Backlog,
    BackoffEnd,
    CancelRequest,
    Changed,
    ClaimRequest,
    Contended,
    Due,
    Holdup,
    LargeValue,
    Lease,
    Loaded,
    NewReset,
    NewRun,
    Opening,
    Peer,
    Post,
    Published,
    Renewal,
    RunCount,
    Settlement,
    Step,
    StoredBuild,
    StoredRun,
    StoredSchedule,
    Task,
    TaskCounts,
    Termination,
    TooLarge,
    Verdict,
    owner_of_schedule,
)
from durabbit.ports.streams import Appended, StreamPage, TaskWrite, WriteAnswer
from durabbit_adapters import sql
from durabbit_adapters.postgres import inspection, large_values, locks, schema, sharing, streams
from durabbit_adapters.postgres.cells import CellCalls
from durabbit_adapters.postgres.commits import Commits
from durabbit_adapters.postgres.database import Fetch, PostgresDatabase, TimedOut, impatiently
from durabbit_adapters.postgres.lanes import LaneCalls
from durabbit_adapters.postgres.queues import QueueCalls
from durabbit_adapters.postgres.rows import Call, columns, of_settlements, of_starts, of_steps
from durabbit_adapters.postgres.search import SearchCalls

T = TypeVar("T")

_REFUSED = ("full", "sealed", "closed")
_LARGE_BYTES = 2**18
_LAST_POSITION = 2**63 - 1
_large_values = attrgetter("large_values")
_takes_large_values = attrgetter("takes_large_values")
_next_run, _locks, _streams = attrgetter("next_run"), attrgetter("locks"), attrgetter("streams")


class PostgresStore(CellCalls, Commits, LaneCalls, QueueCalls, SearchCalls):
    """The store for `postgresql://` URLs."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._database = PostgresDatabase(url)
        self._fetch: Fetch = self._database.fetch
        self._is_enlisted = False

    async def open(self) -> str:
        return await self._database.open()

    async def close(self) -> None:
        await self._database.close()

    def for_another_thread(self) -> "PostgresStore":
        other = PostgresStore(self._url)
        other._database.address.connections = 1
        other._database.identity = self._database.identity
        return other

    async def inspect(self) -> StoreReport:
        return await inspection.inspect(self._database)

    async def enlist(self, connection: object, *, blocking: bool) -> tuple[Self, str]:
        enlisted = copy.copy(self)
        enlisted._fetch, transaction = await sharing.enlist(self._database, connection, blocking=blocking)
        enlisted._is_enlisted = True
        return enlisted, transaction

    async def _transact(self, work: Callable[[Fetch], Awaitable[T]]) -> T:
        if not self._is_enlisted:
            return await self._database.transact(work)
        try:
            return await work(self._fetch)
        except (asyncio.CancelledError, KeyboardInterrupt):
            with contextlib.suppress(Exception):
                await self._fetch("spoil")
            raise

    async def committed(self, transactions: Sequence[str]) -> list[bool | None]:
        return [row[0] for row in await self._fetch("committed", transactions)]

    async def now(self) -> float:
        return float((await self._fetch("now"))[0][0])

    async def start(self, runs: Sequence[NewRun]) -> list[bool]:
        call = of_starts(runs)
        with _too_large_if(len(runs) > 1):
            if call.rest or any(run.keys or run.large_values for run in runs):
                return await self._transact(lambda fetch: _start(fetch, runs, call))
            return await _start(self._fetch, runs, call)

    async def reset(self, resets: Sequence[NewReset]) -> list[bool]:
        async def start_and_link(fetch: Fetch) -> list[bool]:
            made = await _start(fetch, runs := [each.run for each in resets], of_starts(runs))
            if links := [(each.run.run_id, each.source, each.cancel) for each in compress(resets, made)]:
                await fetch("link_reset", *columns(3, links))
            return made

        with _too_large_if(len(resets) > 1):
            return await self._database.transact(start_and_link)

    async def find(self, app: str, wanted: Sequence[tuple[str, str | None]]) -> list[StoredRun | None]:
        found = {row[0]: sql.run_of(row[1:]) for row in await self._fetch("find", app, *columns(2, wanted))}
        return [found.get(n + 1) for n in range(len(wanted))]

    async def runs(
        self, app: str, *, status: str | None, workflow: str | None, before: str | None, limit: int
    ) -> list[StoredRun]:
        statuses = [status] if status else list(Status)
        rows = await self._fetch("runs", app, statuses, workflow, before, limit)
        return [sql.run_of(row) for row in rows]

    async def load(
        self, wanted: Sequence[tuple[str, int]], max_bytes: float = math.inf
    ) -> list[Loaded | None]:
        if self._is_enlisted:
            return [await sharing.load(self._fetch, *each) for each in wanted]
        with _too_large_if(len(wanted) > 1 or max_bytes > _LARGE_BYTES):
            rows = await self._fetch("load", *columns(2, wanted), max_bytes)
        found: dict[int, Loaded] = {}
        for n, kind, _, body, run in rows:
            if run:
                now, size = run[:2]
                found[n] = Loaded(sql.run_of(run[2:]), [], [], now, size, size <= max_bytes)
            else:
                (found[n].events if kind == 1 else found[n].inbox).append(body)
        return [found.get(n + 1) for n in range(len(wanted))]

    async def events(self, run_id: str, start: int, limit: int, max_bytes: float = math.inf) -> list[bytes]:
        with _too_large_if(limit > 1):
            return [row[0] for row in await self._fetch("events", run_id, start, limit, max_bytes)]

    async def openings(self, run_ids: Sequence[str]) -> list[Opening]:
        return [Opening(*row) for row in await self._fetch("openings", run_ids)]

    async def continued_runs(self, app: str, most: int) -> list[str]:
        return [run_id for (run_id,) in await self._fetch("continued_runs", app, most)]

    async def inbox(self, run_id: str, after: int, limit: int, max_bytes: float = math.inf) -> list[bytes]:
        with _too_large_if(limit > 1):
            return [row[0] for row in await self._fetch("inbox", run_id, after, limit, max_bytes)]

    async def holdups(self, run_ids: Sequence[str]) -> list[Holdup]:
        return [Holdup(*row) for row in await self._fetch("holdups", run_ids)]

    async def tasks(self, run_id: str, holder: str | None = None) -> list[Task]:
        return [sql.unparked(Task(*row)) for row in await self._fetch("tasks", run_id, holder)]

    async def post(self, posts: Sequence[Post]) -> list[str]:
        rows = [*map(astuple, posts)]

        async def enter(fetch: Fetch) -> list[str]:
            answers = [row[0] for row in await fetch("post", *columns(8, rows)[:7])]
            if is_large:
                posted = (post for post, answer in zip(posts, answers, strict=True) if answer == "posted")
                await large_values.keep_of_entries(
                    fetch, [(each.run_id, each.large_values) for each in posted]
                )
            return answers

        is_large = any(map(_large_values, posts))
        with _too_large_if(len(posts) > 1):
            answers = await (self._transact(enter) if is_large else enter(self._fetch))
        keys = [(post.run_id, post.key) for post in posts]
        refused = [
            key
            for key, answer in zip(keys, answers, strict=True)
            if key[1] is not None and answer in _REFUSED
        ]
        # A second statement sees the key of any post that the first had to wait for.
        known = {*map(tuple, await self._fetch("known_keys", *columns(2, refused)))} if refused else ()
        return ["duplicate" if key in known else answer for key, answer in zip(keys, answers, strict=True)]

    async def reply(self, run_id: str, key: str) -> bytes | None:
        return next((row[0] for row in await self._fetch("reply", run_id, key)), None)

    async def keep_reply(self, run_id: str, key: str, reply: bytes | None) -> None:
        if reply is None:
            await self._fetch("forget_key", run_id, key)
        else:
            await self._fetch("keep_reply", run_id, key, reply)

    async def keys(self, run_id: str) -> dict[str, bytes | None]:
        return dict(await self._fetch("keys", run_id))

    async def request_cancel(self, requests: Sequence[CancelRequest]) -> list[Changed | None]:
        with _too_large_if(len(requests) > 1):
            rows = await self._fetch("request_cancel", *columns(3, [*map(astuple, requests)]))
        changed = {run_id: Changed(True, []) for run_id, _, _ in rows}
        for run_id, task, holder in rows:
            if task:
                changed[run_id].cancelled.append((task, holder))
        return [changed.get(request.run_id) for request in requests]

    async def set_paused(self, run_id: str, paused: bool, event: bytes, control_requests: int) -> bool | None:
        async def change(fetch: Fetch) -> bool | None:
            if not await fetch("count_control_request", run_id, control_requests):
                return None
            return bool(await fetch("set_paused", run_id, paused, event))

        return await self._transact(change)  # To replace a run that is being cancelled ends its pause.

    async def relabel(
        self, post: Post, before: dict[str, str], after: dict[str, str], control_requests: int
    ) -> str:
        async def change(fetch: Fetch) -> str:
            if not await fetch("lock_for_labels", post.run_id, sql.labels_text(before), control_requests):
                return "stale"
            [(answer,)] = await fetch("post", *columns(8, [astuple(post)])[:7])
            if answer in ("posted", "closed"):
                await fetch("relabel", post.run_id, sql.labels_text(after))
            return str(answer)

        return await self._database.transact(change)

    async def end_backoffs(self, run_id: str, ends: Sequence[BackoffEnd]) -> set[str]:
        return {
            row[0] for row in await self._fetch("end_backoffs", run_id, *columns(4, [*map(astuple, ends)]))
        }

    async def terminate(self, terminations: Sequence[Termination]) -> list[Changed | None]:
        rows = [
            (each.run_id, each.status, each.event, task.id, task.route, task.body, task.due)
            for each in terminations
            for task in [each.close_task]
        ]

        # The second statement sees the tasks of any step that the first had to wait for.
        async def close_runs(fetch: Fetch) -> list[Changed | None]:
            closed = await fetch("terminate", *columns(7, rows))
            changed = {run_id: Changed(True, [], watchers) for run_id, watchers in closed}
            for run_id, task, holder in await fetch("end_tasks", [*changed]):
                changed[run_id].cancelled.append((task, holder))
            return [changed.get(each.run_id) for each in terminations]

        with _too_large_if(len(terminations) > 1):
            return await self._database.transact(close_runs)

    async def contended(self, run_ids: Sequence[str]) -> dict[str, str]:
        return dict(await self._fetch("contended", run_ids))

    async def watch(self, run_ids: Sequence[str], address: str) -> None:
        await self._fetch("watch", run_ids, address)

    async def outcomes(self, run_ids: Sequence[str]) -> dict[str, bytes | None]:
        return dict(await self._fetch("outcomes", run_ids))

    async def delete(self, run_ids: Sequence[str]) -> None:
        await self._fetch("delete", run_ids)

    async def prune(self, app: str, before: float, limit: int) -> int:
        await self._fetch("trim", app, before, limit)
        old = [row[0] for row in await self._fetch("prunable", app, before, limit)]
        return len(await self._fetch("delete", old)) if old else 0

    async def large_values(self, owner: str, digests: Sequence[str]) -> dict[str, bytes]:
        return dict(await self._fetch("large_values", owner, digests))

    async def keep_answer(self, owner: str, values: Sequence[LargeValue]) -> None:
        await self._transact(lambda fetch: large_values.keep(fetch, owner, values))

    async def drop_answer(self, owner: str) -> None:
        await self._fetch("drop_uses", owner, ANSWER, _LAST_POSITION)

    async def claim_runs(self, run_ids: Sequence[str], holder: str, lease: float) -> set[str]:
        return {row[0] for row in await self._fetch("claim_runs", run_ids, holder, lease)}

    async def commit(self, steps: Sequence[Step]) -> list[Changed | None]:
        if self._database.narrow_encoding:
            steps = [*map(_with_ascii_stall, steps)]
        call = of_steps(steps)
        appended: dict[str, list[Appended]] = {}

        async def commit_with_more(fetch: Fetch) -> tuple[list[Any], dict[str, list[Grant]]]:
            rows = await _perform(fetch, call)
            stepped = {row[0] for row in rows}
            for step in (each for each in steps if each.run_id in stepped):
                await large_values.keep_of_step(fetch, step)
            if runs := [s.next_run for s in steps if s.next_run and s.run_id in stepped]:
                await _start(fetch, runs, of_starts(runs))
            nonlocal appended
            writes = {s.run_id: s.streams for s in steps if s.streams and s.run_id in stepped}
            appended = await streams.write_for_steps(fetch, writes)
            if changes := {s.run_id: s.locks for s in steps if s.locks and s.run_id in stepped}:
                return rows, {next(iter(changes)): await locks.change(fetch, changes)}
            return rows, {}

        with _too_large_if(len(steps) != 1 or bool(call.rest) or steps[0].size > _LARGE_BYTES):
            is_large = any(map(_large_values, steps)) or any(map(_takes_large_values, steps))
            has_more = any(map(_next_run, steps)) or any(map(_locks, steps)) or any(map(_streams, steps))
            if call.rest or is_large or has_more:
                rows, grants = await self._database.transact(commit_with_more)
            else:
                rows, grants = await self._fetch(call.statement, *call.arguments), {}
        won = {
            run_id: Changed(more, [], watchers or []) for run_id, more, watchers, task, _ in rows if not task
        }
        for run_id, _, _, task, holder in rows:
            if task:
                won[run_id].cancelled.append((task, holder))
        for run_id in grants:
            won[run_id].granted = grants[run_id]
        for run_id in appended:
            won[run_id].appended = appended[run_id]
        return [won.get(step.run_id) for step in steps]

    async def due_runs(
        self, routes: Sequence[str], horizon: float, limit: int, without: Sequence[str] = ()
    ) -> list[Due]:
        return [Due(*row) for row in await self._fetch("due_runs", routes, horizon, limit, without)]

    async def urgent_runs(self, routes: Sequence[str], limit: int, without: Sequence[str]) -> list[Due]:
        return [Due(*row) for row in await self._fetch("urgent_runs", routes, limit, without)]

    async def revive(self, routes: Sequence[str]) -> None:
        await self._fetch("revive", routes)

    async def claim_tasks(
        self,
        task_ids: Sequence[str],
        routes: Sequence[str],
        holder: str,
        lease: float,
        *,
        number: int = 0,
        max_bytes: float = math.inf,
    ) -> list[Task]:
        rows = await self._fetch("claim_tasks", holder, lease, number, max_bytes, task_ids, routes)
        return [Task(*row) for row in rows]

    async def reclaim(self, routes: Sequence[str], holder: str, number: int, lease: float) -> list[Task]:
        return [Task(*row) for row in await self._fetch("reclaim", routes, holder, number, lease)]

    async def backlogs(self, limiters: Mapping[str, str | None]) -> list[Backlog]:
        return [Backlog(*row) for row in await self._fetch("backlogs", [*limiters], [*limiters.values()])]

    async def claim_backlog(
        self,
        request: ClaimRequest,
        holder: str,
        lease: float,
        *,
        number: int = 0,
        max_bytes: float = math.inf,
    ) -> list[Task]:
        *wanted, least_priority, by_age = holder, lease, number, max_bytes, *astuple(request)
        statement = ("claim_oldest", *wanted) if by_age else ("claim_backlog", *wanted, least_priority)
        return [Task(*row) for row in await self._fetch(*statement)]

    async def vacate(self, leases: Sequence[Lease]) -> None:
        await self._fetch("vacate", *columns(2, [(each.task_id, each.fence) for each in leases]))

    async def count_tasks(self, app: str) -> list[TaskCounts]:
        return [TaskCounts(*row) for row in await self._fetch("count_tasks", app)]

    async def renew(self, leases: Sequence[Lease], lease: float, *, waits: bool = True) -> list[Renewal]:
        rows = [*map(astuple, leases)]
        found = [Renewal(*row) for row in await self._fetch("renew_unlocked", *columns(4, rows), lease)]
        renewals = [each for each in found if not each.is_locked]
        locked = {each.task_id: each for each in found if each.is_locked}
        try:
            with impatiently(not waits):
                # Alone, so that the wait for one row holds no other, and cannot end in a deadlock.
                for row in (each for each in rows if each[0] in locked):
                    renewals += [Renewal(*renewal) for renewal in await self._fetch("renew_one", *row, lease)]
                    del locked[row[0]]
        except Contended:
            if waits:
                raise
        return [*renewals, *locked.values()]

    async def settle(self, settlements: Sequence[Settlement]) -> list[bool]:
        async def settle_with_values(fetch: Fetch) -> list[Any]:
            rows = await fetch("settle", *of_settlements(settlements))
            ended = (settlements[index] for (index,) in sorted(map(tuple, rows)))
            entries = [(each.run_id, each.large_values) for each in ended if each.event is not None]
            await large_values.keep_of_entries(fetch, entries)
            return rows

        with _too_large_if(len(settlements) > 1):
            if any(map(_large_values, settlements)):
                rows = await self._transact(settle_with_values)
            else:
                rows = await self._fetch("settle", *of_settlements(settlements))
        valid = {row[0] for row in rows}
        return [index in valid for index in range(len(settlements))]

    async def due_tasks(self, routes: Sequence[str], horizon: float, limit: int) -> list[Due]:
        return [Due(*row) for row in await self._fetch("due_tasks", routes, horizon, limit)]

    async def expire_tasks(self, app: str) -> float | None:
        expiry: float | None = (await self._fetch("expire_tasks", app))[0][0]
        return expiry

    async def lock_requests(self, run_id: str) -> list[LockRequest]:
        return [LockRequest(*row) for row in await self._fetch("lock_requests", run_id)]

    async def lock_line(self, app: str, name: str, limit: int) -> list[LockRequest]:
        return [LockRequest(*row) for row in await self._fetch("lock_line", app, name, limit)]

    async def lock_waiters(self, app: str, before: str | None, limit: int) -> list[str]:
        return [row[0] for row in await self._fetch("lock_waiters", app, before, limit)]

    async def free_locks(self, app: str, due: float, limit: int) -> list[Grant]:
        if not (spent := await self._fetch("spent_lock_requests", app, limit)):
            return []
        changes = {"": LockChanges(app, due, released=spent)}
        return await self._database.transact(lambda fetch: locks.change(fetch, changes))

    async def write_streams(
        self, writes: Sequence[TaskWrite], max_items: int, max_bytes: int
    ) -> list[WriteAnswer]:
        with _too_large_if(len(writes) > 1):
            return await streams.write(self._fetch, writes, max_items, max_bytes)

    async def read_streams(
        self, wanted: Sequence[tuple[str, str, int]], limit: int, max_bytes: int
    ) -> list[StreamPage | None]:
        with _too_large_if(len(wanted) > 1 and limit > 0):
            return await streams.read(self._fetch, wanted, limit, max_bytes)

    async def watch_streams(self, wanted: Sequence[tuple[str, str]], address: str, seconds: float) -> None:
        await self._fetch("watch_streams", *columns(2, wanted), address, seconds)

    async def schedule(self, app: str, id: str) -> StoredSchedule | None:
        return next((StoredSchedule(*row) for row in await self._fetch("schedule", app, id)), None)

    async def schedules(self, app: str, after: str, limit: int) -> list[StoredSchedule]:
        return [StoredSchedule(*row) for row in await self._fetch("schedules", app, after, limit)]

    async def save_schedule(
        self,
        app: str,
        id: str,
        version: int,
        body: bytes,
        due: float | None,
        runs: Sequence[NewRun],
        large_values: Sequence[LargeValue] | None = None,
    ) -> bool:
        if not version:
            return bool(await self._fetch("add_schedule", app, id, body, due))

        async def save(fetch: Fetch) -> bool:
            if (saved := await fetch("save_schedule", app, id, body, due, version)) and runs:
                await _start(fetch, runs, of_starts(runs))
            if saved and large_values is not None:
                await _replace_values(fetch, owner_of_schedule(app, id), version, large_values)
            return bool(saved)

        is_one_statement = not runs and large_values is None
        return await (save(self._fetch) if is_one_statement else self._database.transact(save))

    async def delete_schedule(self, app: str, id: str, version: int) -> bool:
        return bool(await self._fetch("delete_schedule", app, id, version))

    async def due_schedules(self, app: str, horizon: float, limit: int) -> list[Due]:
        return [Due(*row) for row in await self._fetch("due_schedules", app, horizon, limit)]

    async def add_build(self, app: str, name: str, python: str) -> StoredBuild:
        return StoredBuild(*(await self._fetch("add_build", app, name, python))[0])

    async def promote_build(self, app: str, name: str) -> StoredBuild | None:
        return next((StoredBuild(*row) for row in await self._fetch("promote_build", app, name)), None)

    async def retire_build(self, app: str, name: str) -> None:
        await self._fetch("retire_build", app, name)

    async def builds(self, app: str, names: Sequence[str]) -> list[StoredBuild]:
        return [StoredBuild(*row) for row in await self._fetch("builds", app, names)]

    async def add_layouts(self, app: str, bodies: Mapping[str, bytes]) -> None:
        await self._fetch("add_layouts", app, [*bodies], [*bodies.values()])

    async def layouts(self, app: str) -> list[bytes]:
        return [row[0] for row in await self._fetch("layouts", app)]

    async def judge(self, verdicts: Sequence[Verdict]) -> list[bool]:
        kept = {row[0] for row in await self._fetch("judge", *columns(4, [*map(astuple, verdicts)]))}
        return [verdict.run_id in kept for verdict in verdicts]

    async def unjudged_runs(
        self, app: str, build: str, status: str, after: str, limit: int
    ) -> list[StoredRun]:
        return [*map(sql.run_of, await self._fetch("unjudged_runs", app, build, status, after, limit))]

    async def runs_of_build(
        self, app: str, build: str | None, status: str, after: str, limit: int
    ) -> list[StoredRun]:
        return [*map(sql.run_of, await self._fetch("runs_of_build", app, build, status, after, limit))]

    async def count_runs(self, app: str) -> list[RunCount]:
        return [RunCount(*row) for row in await self._fetch("count_runs", app)]

    async def task_routes(self, app: str) -> list[str]:
        return [row[0] for row in await self._fetch("task_routes", app)]

    async def reroute(self, route: str, to: str, limit: int) -> int:
        return int((await self._fetch("reroute", route, to, limit))[0][0])

    async def register(self, app: str, peer: Peer, lease: float) -> bool:
        [(version,)] = await self._fetch("register", peer.address, app, peer.info, lease)
        await self._database.end_abandoned()
        return bool(version > sql.latest_version(schema.PACKAGE))

    async def workers(self, app: str) -> list[Peer]:
        return [Peer(*row) for row in await self._fetch("workers", app)]

    async def publish(self, app: str, declarations: Mapping[str, bytes]) -> None:
        await self._fetch("publish", app, [*declarations], [*declarations.values()])

    async def published(self, app: str, workflow: str) -> Published:
        by_address = dict(await self._fetch("published", app, workflow))
        return Published(by_address.pop(None, None), [Peer(*each) for each in by_address.items()])


@contextlib.contextmanager
def _too_large_if(is_large: bool) -> Iterator[None]:
    """Blame a timeout on the size of a large call. With a small one, it is the server that is in trouble."""
    try:
        yield
    except TimedOut as error:
        if is_large:
            raise TooLarge(str(error)) from None
        raise


async def _perform(fetch: Fetch, call: Call) -> list[Any]:
    """Run a statement whose rows each begin with the id of a run that it has written, and then its parts."""
    rows = await fetch(call.statement, *call.arguments)
    if call.rest and (written := [*{row[0] for row in rows}]):
        for part in call.rest.parts():
            await fetch("add_rows", written, *part)
    return rows


async def _start(fetch: Fetch, runs: Sequence[NewRun], call: Call) -> list[bool]:
    made = {row[0] for row in await _perform(fetch, call)}
    for run in (each for each in runs if (each.keys or each.large_values) and each.run_id in made):
        if run.keys:
            await fetch("add_keys", run.run_id, [*run.keys], [*run.keys.values()])
        await large_values.keep(fetch, run.run_id, run.large_values)
    return [run.run_id in made for run in runs]


async def _replace_values(fetch: Fetch, owner: str, version: int, values: Sequence[LargeValue]) -> None:
    await large_values.keep(fetch, owner, [replace(each, position=version) for each in values])
    await fetch("drop_uses", owner, SCHEDULE, version - 1)


def _with_ascii_stall(step: Step) -> Step:
    return replace(step, stall=step.stall and step.stall.encode("ascii", "backslashreplace").decode())
