"""The activity worker: the one owner of a worker's slots and leases.

Theory of operation
-------------------

A task is a row in the store. A worker *claims* it, which gives it a lease and the next fence, and from then
on the store takes writes to the task only under that fence. So nothing here has to be exclusive to be safe: a
worker that is late, or wrong about what it holds, is refused. A task that is dropped, even by a fault in this
code, comes due again when its lease ends, and the sweeper finds it.

| state    | lease | slot  | what happens                                   | next     | in                |
|----------|-------|-------|------------------------------------------------|----------|-------------------|
| reserved | soon  | yes   | the step that made it is committed             | claimed  | `issue`           |
|          |       |       | that step is refused, or fails                 | in doubt | `unreserve`       |
| in doubt | maybe | yes   | the store has it: only an answer was lost      | claimed  | `_settle_doubt`   |
|          |       |       | the store has not                              | gone     | `_settle_doubt`   |
| waiting  | no    | no    | the fetcher picks it, and the store agrees     | claimed  | `_keep_fetching`  |
|          |       |       | it is a system task, or cancelled, or expired  | claimed  | `_claim_slotless` |
|          |       |       | a claim that seemed to fail lands after all    | claimed  | `_start_late`     |
| claimed  | yes   | yes   | this worker cannot read it                     | waiting  | `_snooze`         |
|          |       |       | this worker lacks its encryption key           | waiting  | `_leave_for_key`  |
|          |       |       | a large value of its call is missing           | waiting  | `_read_values`    |
|          |       |       | it is for another build                        | waiting  | `_leave`          |
|          |       |       | it is a suspect, and others are on probation   | waiting  | `_execute`        |
|          |       |       | it was lost beside other suspects              | waiting  | `_execute`        |
|          |       |       | an earlier attempt has committed its outcome   | ended    | `_execute`        |
|          |       |       | its attempt starts                             | running  | `_start`          |
|          |       |       | it is cancelled, too late, or its worker died  | ended    | `_start`          |
| running  | yes   | yes   | a cancel, a timeout, shutdown, or a lost lease | stopping | `Attempt.stop`    |
|          |       |       | the function returns or raises                 | ended    | `_attempt_ended`  |
| stopping | yes   | yes   | the function ends, or is given up              | ended    | `_attempt_ended`  |
| ended    | yes   | no    | a step of its run, or its inbox, takes the end | gone     | `_step_answered`  |
|          |       |       | the same, for any end but an ordinary result   | gone     | `_record`         |
|          |       |       | it is to be retried, or is released            | waiting  | `_record`         |
| any held | yes   | any   | an unexpected error, and the lease runs out    | waiting  | `_close_on_error` |

`Slots` counts what is in hand on the activities' routes. A task on its run's route needs no slot, since it is
brief: it is a system task, or an activity that is only to be ended. `Slotless` counts those. A remote attempt
leaves its slot before it sends its request, and a function that hangs loses its slot after a second. A
reserved task loses its slot while its run is contended, and goes back to waiting if it then finds none.

An ordinary activity costs one asyncio task, the user's own, and goes `_start`, `_attempt_ended`,
`_step_answered`. Whatever must wait for something else goes through `_process`. Every claim, on every path,
ends in `_close`. An attempt that has written to streams keeps its slot until `streams.py` has stored that.

A cancellation goes `cancel`, `Leases.deliver_cancel`, `Claim.cancel`, `Attempt.stop`. If its message is lost,
the next renewal of the lease calls `Claim.cancel`.
"""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Container, Sequence
from functools import partial

from durabbit.client.client import Client
from durabbit.connection import task_specs
from durabbit.connection.connection import Connection
from durabbit.connection.encryption.rules import report_missing
from durabbit.connection.messages import CancelTask, TaskReady
from durabbit.connection.task_specs import TaskSpec
from durabbit.definitions.catalog import Catalog
from durabbit.errors import ConfigurationError, MissingKey, UnreadableData
from durabbit.history import events as ev
from durabbit.operations import large_values
from durabbit.operations.taken_ids import StillStarting
from durabbit.ports.background import Background
from durabbit.ports.gateway import Reader
from durabbit.ports.interrupts import is_from_signal
from durabbit.ports.store import Lease, NewTask, Task
from durabbit.telemetry import privacy
from durabbit.telemetry.logs import log
from durabbit.worker.activities.attempt import Ended, Stop
from durabbit.worker.activities.chunks import ChunkRunner
from durabbit.worker.activities.claiming import Claimer, Reservation
from durabbit.worker.activities.commits import CommitLog
from durabbit.worker.activities.completer import Completer
from durabbit.worker.activities.executor import Executor, Started
from durabbit.worker.activities.extension import Extend
from durabbit.worker.activities.fetcher import Fetcher
from durabbit.worker.activities.leases import Claim, LeaseLost, Leases
from durabbit.worker.activities.outcome import AttemptOutcome, Release, Retry, has_expired
from durabbit.worker.activities.placement import Leave, Placement
from durabbit.worker.activities.remote import RemoteAttempts, RemoteEnd
from durabbit.worker.activities.renewer import Renewer
from durabbit.worker.activities.slotless import Slotless
from durabbit.worker.activities.slots import InHand, Slots
from durabbit.worker.activities.streams import StreamCommits
from durabbit.worker.activities.suspects import SuspectAttempts, verdict
from durabbit.worker.agenda import Agenda
from durabbit.worker.builds.watch import FleetWatch
from durabbit.worker.results import Results
from durabbit.worker.settings import Settings
from durabbit.worker.system_tasks import SystemTask

_SYSTEM_TASK_PAUSE = 1.0
_KEY_PAUSE = 0.3
_LAST_WORDS_SECONDS = 1.0


class ActivityWorker:
    """Claims tasks, as many as it has slots for, and processes each until the store has its outcome."""

    def __init__(
        self,
        catalog: Catalog,
        connection: Connection,
        settings: Settings,
        client: Client,
        resources: Sequence[object],
        results: Results,
        agenda: Agenda,
        extend: Extend,
        watch: FleetWatch,
    ) -> None:
        self.accepting = True
        self.leases = Leases(connection, settings.lease)
        self._claimer = Claimer(connection, self.leases, settings)
        self.slots, self.slotless = Slots(settings), Slotless(self._claimer, settings.slotless_routes)
        self.placement = Placement(catalog, connection, settings, watch)
        self.fetcher = Fetcher(connection, settings, self.slots, self._claimer, agenda, self.placement)
        self._throttles = self.fetcher.throttles
        self.renewer = Renewer(connection, self.leases, self._claimer, settings.lease)
        self._suspects = SuspectAttempts(connection, self.leases, settings.lease)
        streams = StreamCommits(connection, catalog.coding)
        self.executor = Executor(catalog, connection.clock, self.leases, streams, client, resources)
        self.remote = RemoteAttempts(catalog, connection, self.leases)
        self._completer = Completer(connection, agenda, self.placement)
        self._catalog = catalog
        self._connection = connection
        self._settings = settings
        self._results = results
        self._agenda = agenda
        self._extend = extend
        self._transactional = {
            name for name, each in catalog.activities.items() if each._settings_.transaction
        }
        self._open: dict[Claim, None] = {}
        """Every claim that is not closed, also one that has lost its lease."""
        self._ended_under_limits: dict[Claim, None] = {}
        """The open claims that only wait to be recorded, and still count under a limiter."""
        self._slotless_round: asyncio.Future[None] | None = None
        """The end of the current claim of tasks without a slot, while such claims are being made."""
        self._all_closed = asyncio.Event()
        self._halted = False
        self._renewing, self._fetching = Background(), Background()
        self._processing = Background()
        """The asyncio tasks that each process one claim."""
        self._requests = Background()
        """Calls to the store about tasks that are not open."""

    @property
    def free_slots(self) -> int:
        """How many more attempts may start."""
        return self.slots.free

    @property
    def used_slots(self) -> int:
        """How many slots have an attempt, or are about to."""
        return len(self.slots.taken)

    @property
    def running(self) -> list[Claim]:
        """The claims that are in an attempt, or between two items of a chunk."""
        return [claim for claim in self.leases.held.values() if claim.running]

    @property
    def is_settled(self) -> bool:
        """Whether nothing more will happen here until an attempt ends, or news comes."""
        can_fetch = self.fetcher.is_fetching or (self.free_slots > 0 and self.fetcher.has_work)
        return not can_fetch and not self._requests and len(self._open) == len(self.running)

    # Starting and stopping

    async def start(self) -> None:
        """Begin to fetch tasks and to renew leases."""
        self._renewing.keep_running(self.renewer.run)
        self._renewing.keep_running(self.leases.keep_current)
        self._renewing.keep_running(self._start_late)
        self._fetching.keep_running(self._keep_fetching)
        await self.fetcher.consume()

    def stop_accepting(self) -> None:
        """Take no more tasks, hand the remote attempts over to other workers, and give the rest notice."""
        self.accepting = False
        self.fetcher.wake()
        self.remote.leave()
        self.executor.give_notice()

    async def drain(self, grace_ends: float, last_records: float) -> None:
        """Let attempts finish until the loop's time is `grace_ends`."""
        await self._fetching.drain(last_records)
        if attempts := len(self.running):
            log.info("stopping: %d running attempts have %g s to finish", attempts, self._settings.grace)
        await self._wait_until_closed(max(grace_ends - asyncio.get_running_loop().time(), 0.001))

    async def release_rest(self, last_records: float) -> None:
        """Stop and release the attempts that still run, and wait for every outcome to be recorded."""
        for claim in self.running:
            claim.stop(Stop.SHUTDOWN, "shutdown")
        await self._wait_until_closed(last_records)

    async def halt(self) -> None:
        """Record nothing more, and cancel the functions that still run, before their resources go away."""
        self.accepting, self._halted = False, True
        attempts = self.slots.attempts
        for attempt in attempts:
            attempt.ended.cancel()
        for tasks in (self._processing, self._fetching, self._requests, self._renewing):
            await tasks.cancel()
        await self._claimer.watching.cancel()
        if interrupted := [
            task for attempt in attempts if attempt.is_alive and (task := attempt.interrupt())
        ]:
            await asyncio.wait(interrupted, timeout=_LAST_WORDS_SECONDS)
        self.executor.threads.close()

    async def _wait_until_closed(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._open or self._requests:
                    await self._requests.drain(seconds)
                    if self._open:
                        self._all_closed.clear()
                        await self._all_closed.wait()

    # Tasks that a step makes

    def reserve(self, run_id: str, task: NewTask, *, slot: bool) -> float | None:
        """The end of its lease, if this worker takes a new task. Then `issue` or `unreserve` must follow."""
        if in_doubt := self._claimer.reserved.pop(task.id, None):  # So its step was really refused.
            self._forget(in_doubt)
        if not self.accepting:
            return None
        if slot and (task.route not in self.slots.routes or self.fetcher.room(task.route) <= 0):
            return None
        if not slot and self.slotless.room(run_id) <= 0:
            return None
        reservation = Reservation(run_id, task, self._connection.clock.now())
        self._claimer.reserved[task.id] = reservation
        self._take(reservation, run_id)
        return reservation.since + self._settings.lease

    def unreserve(self, run_id: str) -> None:
        """Deal with the tasks that are still reserved for a run whose step was refused, or has failed."""
        reserved = self._claimer.reserved.values()
        if in_doubt := [each for each in reserved if each.run_id == run_id and not each.in_doubt]:
            for reservation in in_doubt:
                reservation.in_doubt = True
            self._requests.spawn(self._settle_doubt(in_doubt))

    def make_way_for_others(self, run_ids: Container[str]) -> None:
        """These runs' writes may wait for long, so give up their reserved slots and places under limiters."""
        for reservation in self._claimer.reserved.values():
            if reservation.run_id in run_ids:
                self.slots.leave(reservation)
        if ended := [claim for claim in self._ended_under_limits if claim.task.run_id in run_ids]:
            for claim in ended:
                del self._ended_under_limits[claim]
            self._requests.spawn(self._vacate([claim.task for claim in ended]))

    async def _vacate(self, tasks: list[Task]) -> None:
        await self._connection.store.vacate([Lease(task.id, task.fence) for task in tasks])
        for task in tasks:
            self.fetcher.note_end(task.route)

    def issue(self, run_id: str, new: NewTask, spec: TaskSpec, *, announce: bool) -> None:
        """Start a committed task if it was reserved, and otherwise tell the fleet of it."""
        if new.holder is None:
            if announce:
                self.placement.announce(TaskReady(new.id, new.route, new.priority), spec.trace)
                if new.priority or new.terms:
                    self.fetcher.expect(new)
                if self.fetcher.is_behind:
                    self.fetcher.wake()
            if new.expires:
                self._agenda.expect(new.expires)
            return
        reservation = self._claimer.reserved[new.id]
        task, has_lost_slot = reservation.as_claimed(self._settings.lease), self._has_lost_slot(reservation)
        self._forget(reservation)
        if has_lost_slot:
            self._start_if_room(task)
        else:
            self._start(self._claim_of(task, spec))
        del self._claimer.reserved[new.id]

    def _has_lost_slot(self, reservation: Reservation) -> bool:
        return reservation not in self.slots.taken and reservation.task.route in self.slots.routes

    async def _settle_doubt(self, in_doubt: list[Reservation]) -> None:
        committed: dict[str, Task] = {}
        try:
            committed = await self._claimer.committed_tasks(in_doubt)
        finally:
            for reservation in in_doubt:
                has_lost_slot = self._has_lost_slot(reservation)
                self._forget(reservation)
                if self._claimer.reserved.get(task_id := reservation.task.id) is reservation:
                    del self._claimer.reserved[task_id]
                    if task_id in committed and has_lost_slot:
                        self._start_if_room(committed[task_id])
                    elif task_id in committed:
                        self._start_all([committed[task_id]])

    # Tasks that wait in the store

    async def _keep_fetching(self) -> None:
        """Fill the free slots from the fetcher's sources in turn, until this worker takes no more tasks."""
        fetcher = self.fetcher
        while self.accepting:
            if self.slots.free > 0 and (source := fetcher.next_source()):
                async with contextlib.aclosing(fetcher.fetch(source)) as claims:
                    async for tasks in claims:
                        self._start_all(tasks)
            else:
                await fetcher.wait()
        await fetcher.give_back()

    def hear_of(self, hint: TaskReady) -> None:
        """Take the hint of a task that is reserved for this worker's build."""
        if self.accepting:
            self.fetcher.take_hint(hint)
        else:
            self.placement.announce(hint, elsewhere=True)

    def hear_of_throttle(self) -> None:
        """Take the hint that a throttle has been set or lifted."""
        if self.accepting:
            self._requests.spawn(self.fetcher.check_backlog())

    def claim_without_slot(self, task_id: str) -> asyncio.Future[None]:
        """Claim and start a task on its run's route, in its run's turn. The future waits for one claim."""
        self.slotless.offer(task_id)
        return self._claim_slotless_soon()

    def _claim_slotless_soon(self) -> asyncio.Future[None]:
        if self._slotless_round is None:
            self._slotless_round = asyncio.get_running_loop().create_future()
            self._requests.spawn(self._claim_slotless())
        return self._slotless_round

    async def _claim_slotless(self) -> None:
        try:
            while (tasks := await self.slotless.claim_next()) is not None:
                self._start_all(tasks)
                self._end_slotless_round(asyncio.get_running_loop().create_future())
        finally:
            self._end_slotless_round(None)

    def _end_slotless_round(self, following: asyncio.Future[None] | None) -> None:
        ended, self._slotless_round = self._slotless_round, following
        if ended and not ended.done():
            ended.set_result(None)

    async def _start_late(self) -> None:
        while True:
            for task in await self._claimer.late.get():
                self._start_if_room(task)

    def _start_if_room(self, task: Task) -> None:
        """No slot was kept for this task. A lost one needs none, and a release would hide its loss."""
        if task.lost or task.route not in self.slots.routes or self.slots.room(task.route) > 0:
            self._start_all([task])
        else:
            self._requests.spawn(self._snooze(task, 0))

    def _start_all(self, tasks: list[Task]) -> None:
        for task in tasks:
            try:
                claim = self._claim_of(task, task_specs.read_spec(task.body))
                if task.lost:
                    self.remote.refuse_if_unheard(claim)
            except MissingKey as error:
                self._requests.spawn(self._leave_for_key(task, error))
            except ConfigurationError as error:
                log.error("task %s is left for another worker: %s", task.id, error)
                # The others stay held: a release would hide a lost attempt, or make them due again at once.
                if task.route in self.slots.routes and not (task.lost or task.cancelled):
                    self._requests.spawn(self._snooze(task, self._settings.lease))
                else:
                    self._requests.spawn(self._vacate([task]))
            else:
                self._start(claim)

    def _claim_of(self, task: Task, spec: TaskSpec) -> Claim:
        extension = self._extend(task.run_id, spec) if spec.action_context else None
        return Claim(task, spec, extension, self._catalog.propagation)

    async def _snooze(self, task: Task, seconds: float) -> None:
        with self.leases.giving_back(task):
            await self._completer.snooze(task, seconds)
        self.fetcher.wake_backlog()

    async def _leave_for_key(self, task: Task, error: MissingKey) -> None:
        """Let another worker have the task soon. Chance decides whose sweep is first."""
        report_missing(error, self._connection.encryption)
        pause = _KEY_PAUSE * (1 + 2 * random.random())
        if task.lost or task.cancelled:  # A release would hide the loss, or make it due again at once.
            await self._connection.store.renew([Lease(task.id, task.fence)], pause)
        else:
            await self._snooze(task, pause)

    # From the claim to the outcome

    def cancel(self, message: CancelTask) -> None:
        """Take the news that a task is cancelled."""
        self.leases.deliver_cancel(message)

    def _start(self, claim: Claim) -> None:
        """Open a claim, and start its attempt."""
        if self._halted:
            return
        task, job, now = claim.task, claim.spec.job, self._connection.clock.now()
        self._open[claim] = None
        in_slot = self._take(claim, task.run_id)
        try:
            self.leases.hold(claim)
            if task.large_bytes and in_slot:
                self._close_after(claim, self._read_values)
                return
            if in_slot and not self.placement.takes(claim):
                self._close_after(claim, self._leave)
                return
            is_plain = type(job) is ev.ActivityScheduled and not (
                job.chunk or job.transaction or job.name in self._transactional
            )
            is_local = is_plain and not self.remote.peer_for(claim)
            is_suspect = task.lost or claim.progress.suspicion
            if not is_local or is_suspect or claim.extension or claim.lost or now >= claim.held_until:
                self._close_after(claim, self._process)
                return
            started = self.executor.start(claim, now, in_slot=in_slot, expired=has_expired(task, now))
            if isinstance(started, Started):
                started.attempt.ended.add_done_callback(partial(self._attempt_ended, started))
            else:
                self._close_after(claim, partial(self._record, outcome=started))
        except BaseException as error:
            self._close_on_error(claim, error)

    def _attempt_ended(self, started: Started, _: asyncio.Future[Ended]) -> None:
        claim = started.claim
        try:
            if self._halted:
                self.executor.abandon(started)
                self._close(claim)
            elif started.attempt.writer or claim.task.streams:
                self._close_after(claim, partial(self._record_after_writes, started))
            elif type(outcome := self.executor.finish(started)) is ev.ActivityCompleted:
                self.slots.add_result(claim, len(outcome.result))
                self._note_end(claim)
                recorded = self._results.put(claim.task, claim.spec, outcome, cancelled=claim.cancelled)
                recorded.add_done_callback(partial(self._step_answered, claim, outcome))
            else:
                self._close_after(claim, partial(self._record, outcome=outcome))
        except BaseException as error:
            self._close_on_error(claim, error)

    async def _record_after_writes(self, started: Started, claim: Claim) -> None:
        await self._record(claim, await self.executor.finish_after_writes(started))

    def _step_answered(self, claim: Claim, reply: ev.Reply, recorded: asyncio.Future[bool]) -> None:
        if self._halted or (not recorded.cancelled() and recorded.result()):
            self._close(claim)
        else:
            self._close_after(claim, partial(self._completer.complete, reply=reply))

    async def _read_values(self, claim: Claim) -> None:
        """Process a task once it has the large values of its call."""
        task = claim.task
        try:
            spec = await large_values.whole(self._connection, task.run_id, claim.spec)
        except UnreadableData as error:
            if not await self.leases.confirm(claim):  # Another has ended the call, and its values went.
                return
            claim.log().error("run %r: %s cannot start: %s", claim.spec.id, claim.call.name, error)
            if not (task.lost or claim.cancelled):  # Those need no values to be judged.
                with self.leases.giving_back(task):
                    self.leases.drop(claim)
                    await self._completer.hold_up(claim, f"UnreadableData: {error}", self._settings.lease)
                return
        else:
            claim.take_whole(spec, self._extend(task.run_id, spec) if spec.action_context else None)
        await (self._process(claim) if self.placement.takes(claim) else self._leave(claim))

    async def _leave(self, claim: Claim) -> None:
        """Leave a task to another build, unless a fresh view of the fleet shows that it is for this one."""
        if leave := await self.placement.leave(claim):
            await self._record(claim, leave)
        else:
            await self._process(claim)

    async def _process(self, claim: Claim) -> None:
        """Process a system task, a remote activity, a chunk, a suspect, or one that must ask the store."""
        in_slot = claim in self.slots.taken
        if not isinstance(claim.spec.job, ev.ActivityScheduled):
            await self._process_system_task(claim)
        elif peer := self.remote.peer_for(claim):
            self.slots.leave(claim)
            if end := await self.remote.execute(claim, peer, may_send=in_slot):
                await self._record_remote(claim, end)
        else:
            try:
                await self._record(claim, await self._execute(claim, in_slot=in_slot))
            finally:
                self._suspects.forget(claim)

    async def _execute(self, claim: Claim, *, in_slot: bool) -> AttemptOutcome:
        if claim.extension:
            await claim.extension.refresh()
        clock, call, executor = self._connection.clock, claim.call, self.executor
        commits = None
        if call.transaction or call.name in self._transactional:
            commits = await CommitLog.of(claim, self._connection, self.leases)
            if commits and (committed := commits.outcome(claim.task.id)):
                return committed
        expired = has_expired(claim.task, clock.now())
        execute = partial(
            ChunkRunner(executor, clock, self._throttles).execute if call.chunk else executor.execute,
            claim,
            in_slot=in_slot,
            expired=expired,
            log=commits,
        )
        goes_on = in_slot and not claim.cancelled
        if not claim.task.lost:
            is_suspect = claim.progress.suspicion and goes_on and not expired
            return await (self._suspects.try_out(claim, execute) if is_suspect else execute())
        if self._suspects.forgives(claim) and goes_on and executor.retries_a_loss(call):
            claim.log().warning(
                "run %r: %s lost its worker beside other suspects, and runs again with no attempt charged",
                *(claim.spec.id, call.name),
            )
            return Release()
        return verdict(claim, await execute())

    async def _process_system_task(self, claim: Claim) -> None:
        connection = self._connection
        try:
            reply = await connection.repeat(
                lambda once: SystemTask(self._catalog, once, self.leases, claim).execute()
            )
        except StillStarting:
            self.leases.drop(claim)  # It may be claimed again before the store answers.
            await self._completer.snooze(claim.task, _SYSTEM_TASK_PAUSE)
            self._agenda.expect(connection.clock.now() + _SYSTEM_TASK_PAUSE)
        except MissingKey as error:
            self.leases.drop(claim)
            await self._leave_for_key(claim.task, error)
        except LeaseLost:
            return
        except UnreadableData:
            if await self.leases.confirm(claim):  # Else another has ended the call, and its values went.
                raise
        else:
            await (self._complete(claim, reply) if reply else self._completer.complete(claim, None))

    async def settle_reply(self, request_id: str, read: Reader) -> bool:
        """Record the reply to a remote attempt, under the lease of whoever holds its task, alive or not.

        Returns False if the reply is for a worker that knows its activity and has its key. The store takes
        one ending for a lease, so a reply that is late, doubled or unknown changes nothing.
        """
        remote = self.remote
        try:
            claim = remote.held_claim(request_id) or await remote.stored_claim(request_id)
        except MissingKey:
            return False
        while claim:
            if (peer := remote.peer_for(claim)) is None:
                return False
            with contextlib.suppress(LeaseLost):
                if (end := await remote.read_reply(claim, peer, read)) is None:
                    return True
                recorded = await self._record_remote(claim, end)
                remote.stop_waiting(claim, recorded=recorded)
                if recorded:
                    return True
            claim = await remote.stored_claim(request_id)  # It may just have changed hands.
        return True

    # From the outcome to the store

    async def _record(self, claim: Claim, outcome: AttemptOutcome | Leave) -> bool:
        """Record an activity's outcome. Returns False if another worker holds its lease."""
        if isinstance(outcome, ev.ActivityCompleted):
            self.slots.add_result(claim, len(outcome.result))
        self._note_end(claim)
        if not isinstance(outcome, ev.ActivityEnded):
            with self.leases.giving_back(claim.task):
                self.leases.drop(claim)  # It may be claimed again before the store answers.
                if isinstance(outcome, Retry):
                    return await self._completer.retry(claim, outcome)
                if isinstance(outcome, Leave):
                    return await self._completer.leave(claim.task, outcome)
                return await self._completer.release(claim, outcome)
        recorded = await self._complete(claim, outcome)
        if recorded and isinstance(outcome, ev.ActivityGaveUp) and not (failure := outcome.failure).answer:
            claim.log(outcome.attempts).warning(
                "run %r: %s gave up: %s: %s",
                *(claim.spec.id, outcome.name, failure.type, privacy.withheld(failure.message)),
            )
        return recorded

    def _note_end(self, claim: Claim) -> None:
        self.slots.leave(claim)
        is_counted = getattr(claim.spec.job, "limit", None) or claim.task.route in self._throttles.counted
        if is_counted and claim in self._open:
            self._ended_under_limits[claim] = None

    async def _record_remote(self, claim: Claim, end: RemoteEnd) -> bool:
        async with self.remote.turn(claim):
            recorded = await self._record(claim, end.outcome)
        # The claim of a reply may be another worker's, which is never closed here.
        if claim.call.limit or claim.task.route in self._throttles.counted:
            self.fetcher.note_end(claim.task.route)
        if recorded and end.was_attempted:
            self.remote.report(claim, end.outcome)
        return recorded

    async def _complete(self, claim: Claim, reply: ev.Reply) -> bool:
        """Record a task's end: with its run's next step if that can be, and otherwise in the run's inbox."""
        recorded = await self._results.put(claim.task, claim.spec, reply, cancelled=claim.cancelled)
        return recorded or await self._completer.complete(claim, reply)

    # Closing a claim

    def _close_after(self, claim: Claim, work: Callable[[Claim], Awaitable[object]]) -> None:
        """Do the rest of a claim's work in an asyncio task, and then close the claim, come what may."""

        async def work_and_close() -> None:
            try:
                await work(claim)
            finally:
                self._close(claim)

        self._processing.spawn(work_and_close())

    def _close_on_error(self, claim: Claim, error: BaseException) -> None:
        """An error of any kind stays with its claim, since the caller's loop serves the other claims too."""
        self._close(claim)
        if is_from_signal(error):
            raise error
        claim.log().exception("run %r: a task failed, and is tried again when its lease ends", claim.spec.id)

    def _close(self, claim: Claim) -> None:
        self.leases.drop(claim)
        self._forget(claim)
        del self._open[claim]
        if not self._open:
            self._all_closed.set()
        if self._ended_under_limits:
            self._ended_under_limits.pop(claim, None)
        if getattr(claim.spec.job, "limit", None) or claim.task.route in self._throttles.counted:
            self.fetcher.note_end(claim.task.route)

    def _take(self, holder: InHand, run_id: str) -> bool:
        """Count a task as in hand, and say whether it has a slot."""
        if in_slot := holder.task.route in self.slots.routes:
            self.slots.take(holder)
        else:
            self.slotless.take(holder, run_id)
        return in_slot

    def _forget(self, holder: InHand) -> None:
        if holder.task.route in self.slots.routes:
            self.slots.forget(holder)
            return
        self.slotless.forget(holder)
        if self.slotless.is_behind and self.accepting:
            self._claim_slotless_soon()
