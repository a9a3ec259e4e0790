"""Takes the steps of runs: feeds news to their code and commits what it does.

A step *from memory* feeds a loaded run its results, and needs no read. A step *from the store* holds the run,
reads what is new, and replays it. Before that, it waits for a seat for each of these that applies to it:

| the run                                          | its seat                                              |
|--------------------------------------------------|-------------------------------------------------------|
| has built a heavy step, and found no seat for it | among the steps of that weight                        |
| has a heavy history or inbox to read             | among the loads of that weight                        |
| is stalled on a loop, or on a step too large     | the one for retries, which are spaced out             |
| may have killed a worker                         | the one for trials                                    |

Seats are always waited for in that order. A step that turns out heavy tries for a seat, and is dropped if it
finds none, since it would hold its bytes while it waited.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from operator import attrgetter

from durabbit.connection.batcher import Batcher
from durabbit.connection.connection import Connection
from durabbit.connection.fleet import BEFORE_BUILDS
from durabbit.connection.routes import Route
from durabbit.definitions import retries
from durabbit.definitions.catalog import Catalog
from durabbit.errors import ConfigurationError, MissingKey, NondeterminismError, Unavailable
from durabbit.history import events as ev
from durabbit.history import stalls
from durabbit.operations import control, large_values
from durabbit.ports.store import Changed, Loaded, Step, StoredRun, TooLarge
from durabbit.runtime.execution import Execution, StepProgress
from durabbit.runtime.shortfalls import Shortfall
from durabbit.telemetry import privacy
from durabbit.values import Status
from durabbit.worker import collector
from durabbit.worker.activities.worker import ActivityWorker
from durabbit.worker.agenda import Agenda
from durabbit.worker.builds.runs import RunPlacement
from durabbit.worker.results import TaskResult
from durabbit.worker.settings import Settings
from durabbit.worker.workflows import admission, provisional, reports, reset_locks, suspects
from durabbit.worker.workflows.admission import Admission
from durabbit.worker.workflows.cached_run import CachedRun
from durabbit.worker.workflows.commit import StepCommit, StepTask
from durabbit.worker.workflows.deferrals import Deferrals, step_after
from durabbit.worker.workflows.large_steps import StepPacker
from durabbit.worker.workflows.loading import Loader, Pages, TakeAgain
from durabbit.worker.workflows.seats import Budget, Seats
from durabbit.worker.workflows.suspects import Suspects, Trials
from durabbit.worker.workflows.watchdog import Watchdog

STALLS = (NondeterminismError, ConfigurationError, TooLarge)
"""The errors that stall a run, since its step would only raise them again."""
LIGHT_STEP_BYTES = 64 * 2**10
LOAD_BYTES = 16 * 2**20
STEP_BYTES = 64 * 2**20
_ENDS_BEFORE_A_SEAL = 3
_LONGEST_SEAL = 300
_SHARED_SECONDS = 5
_SHORT_HISTORY = 100
_MESSAGES = (ev.SignalReceived, ev.UpdateRequested, ev.RunLabelled)


class Crowded(Exception):
    """Raised when a step has grown heavy and has found no seat. Taken again, it waits for one first."""


@dataclass(slots=True)
class Begun:
    """A step whose code is being fed."""

    commit: StepCommit
    work: Iterator[StepProgress]
    last: list[StepProgress]
    """What `work` has last given, if anything."""
    is_brief: bool = False
    """Whether its code has ended within one slice, and has recorded little."""


class Stepper:
    """Loads, replays and steps the runs that it is given. It is given each for one thing at a time."""

    def __init__(
        self,
        catalog: Catalog,
        connection: Connection,
        settings: Settings,
        activities: ActivityWorker,
        agenda: Agenda,
        lines: Admission,
        placement: RunPlacement,
    ) -> None:
        self.placement = placement
        self.watchdog = Watchdog(settings.step_timeout)
        self.loader = Loader(connection)
        self.suspects = Suspects(connection, settings, self.watchdog)
        self.address = connection.address if settings.cache else None
        """Where the news of its runs should come, unless it keeps no runs."""
        self.steps_taken = 0
        self._catalog = catalog
        self._connection = connection
        self._settings = settings
        self._activities = activities
        self._agenda = agenda
        self._lines = lines
        self._loads, self._steps = Budget(LOAD_BYTES), Budget(STEP_BYTES)
        self._retry_seat = Seats(1)
        self._unloaded_bytes = 0
        self._claim: Batcher[str, bool] = Batcher(
            connection.background, self._claim_runs, contended=connection.contended, run=str
        )
        self._commit: Batcher[Step, Changed | None] = Batcher(
            connection.background,
            connection.store.commit,
            key=attrgetter("run_id"),
            size=attrgetter("size"),
            contended=connection.contended,
            run=attrgetter("run_id"),
        )
        self.deferrals = Deferrals(
            connection, settings, agenda, placement, self.loader, self.watchdog, self._commit
        )

    # A run's code

    def new_execution(self, started: ev.Event) -> Execution:
        """The code of the history that this event begins. None of it has run yet."""
        assert isinstance(started, ev.RunStarted)
        if (program := self._catalog.program(started)) is None:
            raise ConfigurationError(f"this worker does not know {started.noun} {started.workflow!r}")
        return Execution(started, program, self._settings.build, self.placement.watch.strays)

    def unload(self, run: CachedRun) -> None:
        """Drop the run's code, so that its next step must replay it."""
        if execution := run.execution:
            self._unloaded_bytes += run.opening_bytes + execution.size + execution.instance.journal.step_bytes
            if self._unloaded_bytes > collector.UNLOADED_BYTES:
                self._unloaded_bytes = 0
                collector.collect_soon()
        run.unload(self.watchdog)

    async def load(self, run: CachedRun) -> Loaded | None:
        """What the store has of the run beyond what its code has been fed, if that is light."""
        if run.execution and run.execution.instance.journal.format < ev.FORMAT:
            self.unload(run)  # Another worker may have upgraded it, with another seed.
        return await self.loader.load(run.run_id, run.seq, seated="load" in run.seats)

    async def replay(self, run: CachedRun, loaded: Loaded, *, reopened: set[int] | None = None) -> Execution:
        """Bring the run's code to the end of its stored history. `reopened` is for a reset to come."""
        stored, now = loaded.run, ev.moment(loaded.now)
        if stored.base >= run.seq:
            self.unload(run)
        pages, execution = Pages(self.loader, loaded, run.seq), run.execution
        if execution is None:
            started, run.opening_bytes = await pages.opening()
            execution = run.execution = self.new_execution(started)
            if execution.started.format == 1:  # Only the row has them, until the upgrade records them.
                execution.started.labels = stored.labels
            is_reset = stored.reset_from and not stored.taken and reopened is None
            execution.reopened = await self.loader.reopened(loaded) if is_reset else reopened
        if execution.instance.journal.format < ev.FORMAT and not loaded.whole:
            execution.expect_upgrade(await pages.upgrade_notes(), now)
        wariness = None
        if run.standing.is_checked_by(execution.build):
            wariness = self.placement.wariness(
                run.standing, stored.route, execution, is_open=stored.outcome is None
            )
        execution.beware(wariness)
        while not pages.is_finished:
            if run.claimed_at and not loaded.whole:
                await self._keep_holding(run)
            events, size = await pages.next()
            execution.size += size
            if events:
                run.shared_until = time.monotonic() + _SHARED_SECONDS
                await self.watchdog.drive(execution.instance, execution.replay(events, now))
        if pages.digests is not None:
            execution.stored_values = pages.digests.union(execution.stored_values or ())
        if execution.shortfalls:
            await self.watchdog.drive(execution.instance, execution.shortfalls.check_history(now))
            execution.beware(None)
        run.route, run.seq, run.taken = stored.route, stored.seq, stored.taken
        run.generation, run.priority = stored.generation, stored.priority
        return execution

    async def arrivals(self, loaded: Loaded, execution: Execution, *, whole: bool) -> list[ev.Event]:
        """The inbox of a run that has been replayed, or at least its first page.

        It raises a difference in arguments that the replay has found, unless the inbox accepts that.
        """
        difference = execution.arguments.difference
        goes_first = difference or (loaded.run.cancel and not execution.entered)
        arrivals = await self.loader.arrivals(loaded, execution, whole=whole or bool(goes_first))
        if difference and not any(isinstance(each, ev.ArgumentsAccepted) for each in arrivals):
            raise NondeterminismError(difference)
        return arrivals

    # Seats

    async def sit(self, run: CachedRun, purpose: str, seats: Seats) -> None:
        """Take a seat for the run, which is parked from now on."""
        self._lines.park(run)
        if not seats.try_take():
            run.decline_results()
            run.waits_for_seat = True
            try:
                await seats.take()
            finally:
                run.waits_for_seat = False
        run.seats[purpose] = seats

    def close_lines(self) -> None:
        """Let no run wait for a seat any more."""
        for seats in (*self._loads.classes, *self._steps.classes, self._retry_seat, self.suspects.seat):
            seats.close_line()

    async def sit_to_load(self, run: CachedRun, size: int) -> None:
        """Take a seat for reading this many bytes."""
        await self.sit(run, "load", self._loads.seats_for(size))

    async def sit_for_trial(self, run: CachedRun, stored: StoredRun) -> Trials:
        """Take the seat for trials, and read the run's."""
        await self.sit(run, "trial", self.suspects.seat)
        trials = await self.suspects.trials(stored)
        if trials.deaths and "trial" in run.seats:  # The others go first, while this worker lives.
            run.seats.pop("trial").leave()
            await self.sit(run, "trial", self.suspects.seat)
            trials = await self.suspects.trials(stored)
        return trials

    def _weigh(self, run: CachedRun) -> None:
        """See that the step which the run is building has a seat for its weight, or raise `Crowded`."""
        assert run.execution is not None
        size, seat = run.execution.instance.journal.step_bytes, run.seats.get("step")
        if size <= (seat.ceiling if seat else LIGHT_STEP_BYTES):
            return
        if not (larger := self._steps.seats_for(size)).try_take():
            run.step_bytes = size
            raise Crowded
        run.seats["step"] = larger
        if seat:
            seat.leave()

    # A step from memory

    def may_skip_inbox(self, run: CachedRun, results: Sequence[TaskResult], now: datetime) -> bool:
        """A step that is refused costs a replay, so try one only if the store has probably no other news."""
        execution = run.execution
        if execution is None or execution.ending or run.woken:
            return False
        if run.signalled_until and time.monotonic() < run.signalled_until:
            return False
        if (due := execution.due) and due <= now:
            return False
        if self.deferrals.should_move(run):
            return False
        instance = execution.instance
        calls = instance.calls.open
        if len(calls) > len(results) and time.monotonic() < run.shared_until:
            return False
        for result in results:
            number = result.reply.number
            if number not in calls and not (instance.locks and instance.locks.awaits(number)):
                return False
            if result.cancelled and not instance.activities.was_told(number):
                return False
        # A message may come twice, and a task that has lost its lease may end twice.
        return len(results) == 1 or len({result.reply.number for result in results}) == len(results)

    def begin_from_memory(self, run: CachedRun, now: datetime) -> Begun:
        """Feed the run the results that it is recording, for one slice if its code may run now."""
        execution = run.execution
        assert execution is not None
        instance, replies = execution.instance, []
        step = Step(
            run_id=run.run_id,
            seq=run.seq,
            taken=run.taken,
            saw_cancel=instance.cancel is not None,
            skipped_inbox=True,
        )
        for result in run.recording:
            step.ended.append(result.lease)
            replies.append(result.reply)
        begun = Begun(self._begin(run, step, replies, now), execution.advance(replies, now), [])
        if not self.watchdog.holds_back(instance):
            has_ended = self.watchdog.run_slice(instance, begun.work, begun.last)
            if instance.journal.step_bytes > LIGHT_STEP_BYTES:
                self._weigh(run)
            else:
                begun.is_brief = has_ended
        return begun

    def submit(self, begun: Begun, after_grace: float) -> asyncio.Future[Changed | None] | None:
        """Send a brief step to the store. `conclude` must follow, or `finish` if it has large values."""
        commit = begun.commit
        self._fill(commit, begun.last[0], after_grace)
        if commit.is_large:
            return None
        while commit.unissued:  # Those that a reset takes over.
            commit.issue_more()
        self._place(commit, commit.tasks)
        return self._commit(commit.step)

    async def finish(self, run: CachedRun, begun: Begun) -> bool:
        """Take any step to its end, while other runs go on. Returns whether the step was committed."""
        commit, instance = begun.commit, begun.commit.execution.instance
        progress = await self.watchdog.drive(instance, begun.work, partial(self._weigh, run))
        try:
            progress, packer, placed = progress or begun.last[0], None, 0
            if instance.journal.shared_bytes:
                await (packer := self._packer_of(commit)).pack_calls(progress.events)
            if not commit.is_large:  # Or else `submit` has filled it.
                self._fill(commit, progress, self._connection.after_grace())
            if commit.is_large:
                packer = packer or self._packer_of(commit)
            while True:
                if packer:
                    await packer.pack_tasks(commit.tasks[placed:])
                self._place(commit, commit.tasks[placed:])
                if not commit.unissued:
                    break
                placed = len(commit.tasks)
                await self.watchdog.give_way()
                commit.issue_more()
            if packer:
                await packer.pack_rest()
            changed = await self._commit(commit.step)
        except BaseException:
            self._activities.unreserve(run.run_id)
            raise
        return self.conclude(run, commit, changed)

    def _packer_of(self, commit: StepCommit) -> StepPacker:
        is_mixed = BEFORE_BUILDS.name in self.placement.watch.fleet.builds
        return StepPacker(self._connection, commit, beside_first_release=is_mixed)

    # A step from the store

    async def from_store(self, run: CachedRun) -> None:
        """Hold the run, read what is new in its history and its inbox, and take a step on that."""
        try:
            run.claimed_at = time.monotonic()
            if not await self._claim(run.run_id) or not (loaded := await self.load(run)):
                return
            stored, may_offer, run.was_declined = loaded.run, not run.was_declined, False
            if await self.deferrals.passes_over(run, loaded, may_offer=may_offer):
                return
            if loaded.whole and not (run.step_bytes or stored.losses or stalls.is_harmful(stored.stall)):
                await self._step(run, loaded)
            elif len(self._lines.parked) - len(self._connection.contended) < admission.MAX_PARKED:
                heavy = 0 if loaded.whole else loaded.size
                del loaded  # It may wait for long.
                await self._step_apart(run, stored, heavy)
        except MissingKey as error:
            await self.deferrals.leave_for_key(run, stored, error)
        except (Crowded, TakeAgain):
            self.unload(run)
            run.woken = True
        finally:
            run.claimed_at = 0.0
            run.leave_seats()

    async def _claim_runs(self, run_ids: list[str]) -> list[bool]:
        connection = self._connection
        won = await connection.store.claim_runs(run_ids, connection.address, self._settings.step_lease)
        return [run_id in won for run_id in run_ids]

    async def _keep_holding(self, run: CachedRun) -> None:
        """Renew the lease of a run whose step is slow. One that is contended has lost its seats."""
        if (now := time.monotonic()) > run.claimed_at + self._settings.step_lease / 3:
            run.claimed_at = now
            if not await self._claim(run.run_id):
                raise TakeAgain
        if not run.seats:
            raise TakeAgain

    async def _step_apart(self, run: CachedRun, stored: StoredRun, heavy: int) -> None:
        """Wait for the seats that the run needs, and step it unless its code must not run."""
        is_retry = stalls.is_costly(stored.stall)
        if run.step_bytes:
            await self.sit(run, "step", self._steps.seats_for(run.step_bytes))
        if heavy:
            await self.sit_to_load(run, heavy)
        if is_retry:
            await self.sit(run, "retry", self._retry_seat)
        trials = await self.sit_for_trial(run, stored) if suspects.is_suspect(stored) else None
        await self._keep_holding(run)
        if not (loaded := await self.load(run)):
            return
        # A step from another worker's memory needs no claim, and may have given the run to a newer build.
        if loaded.run.seq != stored.seq or not (loaded.whole or heavy):
            raise TakeAgain
        if await self.deferrals.passes_over(run, loaded, may_offer=False):  # Its build may have come back.
            return
        stored = loaded.run
        harm = trials and self.suspects.verdict(stored, trials)
        if stored.cancel and stored.seq == 1 and (harm or stalls.is_harmful(stored.stall)):
            await self._cancel_unentered(run, stored, ev.decode(stored.cancel))
        elif harm:
            await self.deferrals.refuse(run, loaded, harm)
        elif is_retry and stored.stall and loaded.now < self.deferrals.next_retry:
            await self.deferrals.stall(run, loaded, stored.stall)
        else:
            with self.watchdog.loopers.retry(stored.id) if is_retry else contextlib.nullcontext():
                async with (
                    self.suspects.trial(stored, trials, "a step") if trials else contextlib.nullcontext()
                ):
                    await self._step(run, loaded)

    async def _cancel_unentered(self, run: CachedRun, stored: StoredRun, cancel: ev.Event) -> None:
        """Code that harms its worker at once could never take a cancel. It has done nothing to clean up."""
        assert isinstance(cancel, ev.CancelRequested)
        self.unload(run)
        event = ev.RunCancelled(at=self._connection.now(), reason=cancel.reason)
        await control.close(self._connection, stored, event, cancel.reason or "cancelled", cancel.trace)

    async def _step(self, run: CachedRun, loaded: Loaded) -> None:
        stored = loaded.run
        if stored.outcome is not None or stored.status == Status.PAUSED:
            return
        step = step_after(stored)
        name, catalog = Route.parse(stored.route).name, self._catalog
        if name not in catalog.workflows and name not in catalog.activities:  # It has continued as another.
            await self.deferrals.snooze(run, step, loaded.now)
            self._connection.notifier.wake(run.run_id, stored.route)
            return
        try:
            execution = await self.replay(run, loaded)
            arrivals = await self.arrivals(loaded, execution, whole=run.reads_whole_inbox)
            if execution.instance.calls.open and any(isinstance(each, _MESSAGES) for each in arrivals):
                run.signalled_until = time.monotonic() + _SHARED_SECONDS
            if execution.started.provisional:
                await self._complete_start(run, stored, execution.started)
            elif await self._predecessor_is_open(execution):
                waited = loaded.now - execution.started.at.timestamp()
                await self.deferrals.snooze(run, step, loaded.now + min(0.05 + waited / 10, 5))
            elif not (
                execution.instance.locks
                and await reset_locks.hold_back(self._connection, self.deferrals, run, loaded, arrivals)
            ):
                await self._advance(run, loaded, self._begin(run, step, arrivals, ev.moment(loaded.now)))
        except MissingKey:
            raise
        except Shortfall as shortfall:
            await self.deferrals.refuse(run, loaded, shortfall)
        except STALLS as error:
            await self.deferrals.refuse(run, loaded, await self.deferrals.cause(run, stored, error))
        except (Unavailable, Crowded, TakeAgain):
            raise
        except Exception as error:
            await self.deferrals.refuse(
                run, loaded, f"its history or inbox may be damaged: a step raised {error!r}"
            )
            raise

    async def _advance(self, run: CachedRun, loaded: Loaded, commit: StepCommit) -> None:
        """Timers fire only here, against a time that was read from the store, so that none is ever early."""
        stored, now = loaded.run, commit.now
        more = len(commit.arrivals) < stored.posted - stored.taken
        work = commit.execution.advance(commit.arrivals, now, timers_until=now, more=more)
        if await self.finish(run, Begun(commit, _unless_counted(run, work) if more else work, [])):
            run.reads_whole_inbox = False
            if stored.stall:
                run.log(stored).info("run %r is no longer stalled", stored.id)
            return
        run.woken = True
        if more:  # The store refuses an end that leaves messages behind.
            run.reads_whole_inbox = commit.step.final or commit.step.outcome is not None
        elif commit.step.final:
            await self._hold_off_senders(run, stored)

    async def _hold_off_senders(self, run: CachedRun, stored: StoredRun) -> None:
        """A message that comes during a final step refuses it. If that goes on, senders wait for one step."""
        run.refused_ends += 1
        if (beyond := run.refused_ends - _ENDS_BEFORE_A_SEAL) >= 0:
            step, now = step_after(stored), self._connection.clock.now()
            step.sealed = now + min(2**beyond, _LONGEST_SEAL)  # It ends by itself if this worker dies.
            await self.deferrals.snooze(run, step, now)

    async def _complete_start(self, run: CachedRun, stored: StoredRun, started: ev.RunStarted) -> None:
        connection, workflow = self._connection, self._catalog.startable(started.workflow)
        assert workflow is not None
        run_log = run.log(stored)
        self.unload(run)
        if failed := provisional.failure(started, workflow, connection.now()):
            await control.close(connection, stored, failed, "failed", None)
            run_log.error("run %r failed: %s", stored.id, privacy.withheld(failed.failure.message))
            return
        step = step_after(stored)
        route = provisional.begin_again(connection, step, started, workflow)
        await large_values.Packer(connection).step(step)
        await self._commit(step)
        connection.notifier.wake(run.run_id, route)

    async def _predecessor_is_open(self, execution: Execution) -> bool:
        if execution.entered or (replaced := execution.started.replaces) is None:
            return False
        outcomes = await self._connection.store.outcomes([replaced])
        return outcomes.get(replaced, b"deleted") is None

    # What both kinds of step share

    def _begin(self, run: CachedRun, step: Step, arrivals: Sequence[ev.Event], now: datetime) -> StepCommit:
        assert run.execution is not None
        connection, step.worker = self._connection, self.address
        run.execution.beware(self.placement.wariness(run.standing, run.route, run.execution))
        caller = self._activities.placement.caller
        commit = StepCommit(
            connection.app, run.execution, step, run.route, run.generation, arrivals, now, caller
        )
        if run.has_crossed_broker:  # But it must not pass the tasks that wait for a slot.
            fetcher = self._activities.fetcher
            commit.is_local = not (fetcher.is_behind or fetcher.has_work)
        return commit

    def _fill(self, commit: StepCommit, progress: StepProgress, after_grace: float) -> None:
        workflow = self._catalog.workflows.get(commit.execution.started.workflow)
        commit.fill(progress, workflow._settings_.retry if workflow else retries.NEVER, after_grace)

    def _place(self, commit: StepCommit, tasks: Sequence[StepTask]) -> None:
        """Claim the tasks that this worker can begin at once, and put in the backlog those that must wait."""
        for new in tasks:
            task, run_id = new.task, commit.step.run_id
            if new.needs_slot and not (placement := self._activities.placement).watch.is_alone:
                placement.place(task, new.spec, starts_here=new.starts_here)
            if new.starts_here and (until := self._activities.reserve(run_id, task, slot=new.needs_slot)):
                task.holder, task.due = self._connection.address, until
            elif new.beyond_broker:
                commit.put_in_backlog(new)

    def conclude(self, run: CachedRun, commit: StepCommit, changed: Changed | None) -> bool:
        """Act on the store's answer to a step. Returns whether the step was committed."""
        if changed is None:
            self.unload(run)
            self._activities.unreserve(run.run_id)
            return False
        step, notifier = commit.step, self._connection.notifier
        run.seq, run.taken, run.due = step.seq + len(step.events), step.taken_after, step.due
        if step.events:
            run.step_bytes = 0
            run.standing = run.standing.after(step)
        run.refused_ends = 0
        self.steps_taken += 1
        commit.execution.size += sum(map(len, step.events))
        route = step.restart[2] if step.restart else run.route
        if step.streams:
            notifier.tell_written(run.run_id, step.streams.items, changed.appended)
        if changed.cancelled:
            cancel = commit.execution.instance.cancel
            reason, trace = (cancel.reason, cancel.trace) if cancel else (None, None)
            notifier.tell_cancelled(changed, None if step.outcome else route, reason, trace, commit.now)
        if changed.granted:
            notifier.tell_granted(changed.granted)
        for new in commit.tasks:
            self._activities.issue(run.run_id, new.task, new.spec, announce=new.announced)
        for address, answer in commit.answers:
            notifier.send(address, answer)
        if step.outcome or step.restart or (self._settings.forces_replays and _is_due_a_replay(commit)):
            self.unload(run)
        if step.next_run:
            notifier.wake(step.next_run.run_id, step.next_run.route, priority=step.next_run.priority)
        if step.outcome:
            notifier.tell_closed(changed, run.run_id, step.outcome)
        elif step.restart or changed.more:
            run.priority = run.priority if step.priority is None else step.priority
            notifier.wake(run.run_id, route, priority=run.priority)
        elif step.due:
            self._agenda.expect(step.due)
        reports.committed(commit)
        return True


def _unless_counted(run: CachedRun, work: Iterator[StepProgress]) -> Iterator[StepProgress]:
    """Drop a step on a part of the inbox once its code reads `Signal.pending`, which must count it all."""
    for progress in work:
        if progress.upcoming.was_counted:
            run.reads_whole_inbox = True
            raise TakeAgain
        yield progress


def _is_due_a_replay(commit: StepCommit) -> bool:
    """At each step of a short history, and at each doubling of a long one, which keeps the cost linear."""
    length = commit.execution.length
    return length <= _SHORT_HISTORY or length.bit_length() > (length - len(commit.events)).bit_length()
