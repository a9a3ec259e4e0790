"""The workflow side of a worker: the sole owner of the runs that it has in memory.

Theory of operation
-------------------
The store holds the truth, and a run in memory is a cache of its history. Dropping one costs a replay and
nothing else. A step feeds news to the run's code and commits the result on condition that nobody else has
stepped since. The code cannot be rewound, so a step that is refused or fails *unloads* the run.

A run has four kinds of news. It is *adopted* if this process has just started it, it has *results* if tasks
have ended, it is *woken* if the store may have something for it, and it may have *queries*. The first two
are stepped from memory, with one commit and no read. The other two need a load.

One loop serves all runs that are ready, one after the other, so that their steps share a commit. A run is
in one state at a time, so its steps never overlap within a worker. News that comes meanwhile waits on it.
`Admission` keeps the lines, `Stepper` takes the steps and `Queries` gives the answers.

=========== ============================================ ==============================================
state       what happens                                 next state
=========== ============================================ ==============================================
absent      News comes. (A result alone is declined.)    in line
idle        A result comes.                              ready
idle        Other news comes.                            in line
idle        The cache is full, and this is its oldest.   absent
in line     Its line's share has room.                   ready
in line     A result comes, and it is loaded.            ready
ready       It is adopted, and takes its first step.     committing
ready       It is an activity alone, from its queue.     ready, after one read: adopted if unbegun
ready       It is woken, or has queries.                 in a task, which loads, replays and steps
ready       Its results may skip the inbox.              committing
ready       Its results may not, and are declined.       released
ready       Its step is long or heavy, or is held back.  in a task, which takes the rest of it
ready       It has large values.                         the same
in a task   It needs a seat, or is contended.            the same, but parked: its line goes on
in a task   It waits for a seat, and has results.        the same, and they are declined
in a task   The task ends, and results may skip.         committing
in a task   The task ends otherwise.                     released
committing  The store answers.                           released
any         An error or a stop drops its news.           absent, until the sweeper finds it
released    It has more results.                         ready
released    It has other news.                           in line
released    It has none, and is loaded.                  idle
released    It has none, and is unloaded.                absent
=========== ============================================ ==============================================

"Released" takes no time. A declined result goes to the run's inbox, and wakes the run from there.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from durabbit.connection.connection import Connection
from durabbit.connection.messages import OfferAnswered, QueryRequest, RunOffered, RunReady, TaskEnded
from durabbit.connection.routes import ALONE, Route
from durabbit.definitions.catalog import Catalog
from durabbit.history import events as ev
from durabbit.ports.background import Background, wait_or_timeout
from durabbit.ports.store import Changed, Due, NewRun
from durabbit.telemetry.logs import log
from durabbit.worker.activities.worker import ActivityWorker
from durabbit.worker.agenda import Agenda
from durabbit.worker.builds.candidates import Standing
from durabbit.worker.builds.judge import Judge
from durabbit.worker.builds.offers import Offers
from durabbit.worker.builds.runs import RunPlacement
from durabbit.worker.builds.watch import FleetWatch
from durabbit.worker.results import Results, TaskResult
from durabbit.worker.settings import Settings
from durabbit.worker.workflows import unbegun
from durabbit.worker.workflows.admission import Admission
from durabbit.worker.workflows.affinity import Affinity
from durabbit.worker.workflows.cached_run import CachedRun
from durabbit.worker.workflows.commit import StepCommit
from durabbit.worker.workflows.inquiries import Inquiries
from durabbit.worker.workflows.queries import Queries
from durabbit.worker.workflows.seats import NoSeat
from durabbit.worker.workflows.steps import STALLS, Begun, Crowded, Stepper

MAX_CACHED_BYTES = 128 * 2**20
"""The most history that the loaded runs may stand for. A run keeps little that its history does not show."""
_LIGHT_START_BYTES = 4096
_LIGHT_RUN_BYTES = 64 * 2**10
_CONTENTION_CHECK_SECONDS = 0.05
_ROOM_CHECK_SECONDS = 0.02
_LONGEST_WAIT_FOR_ROOM = 0.25
_SECONDS_TO_A_SLOT = 0.05
"""How long a run that has been accepted counts against the free slots, before its first task does."""


class WorkflowWorker:
    """Takes the steps of runs and answers their queries. It has the activity worker start their tasks."""

    def __init__(
        self,
        catalog: Catalog,
        connection: Connection,
        settings: Settings,
        activities: ActivityWorker,
        results: Results,
        agenda: Agenda,
        watch: FleetWatch,
    ) -> None:
        self.offers = Offers(connection.notifier, self._take_back)
        self._placement = RunPlacement(connection, settings, watch, self.offers)
        self._lines = Admission(results.news)
        self._stepper = Stepper(
            catalog, connection, settings, activities, agenda, self._lines, self._placement
        )
        self.judge = Judge(connection, settings, watch, self._stepper, activities)
        self.inquiries = Inquiries(catalog)
        self._queries = Queries(connection, self._stepper, self.inquiries)
        self.watchdog = self._stepper.watchdog
        self.affinity = Affinity(connection.notifier)
        self._connection = connection
        self._settings = settings
        self._activities = activities
        self._results = results
        self._idle: dict[str, CachedRun] = {}
        """Least recently used first."""
        self._busy: dict[str, CachedRun] = {}
        """Those in any other state."""
        self._cached_bytes = 0
        self._ready: deque[CachedRun] = deque()
        self._starts: dict[CachedRun, ev.RunStarted] = {}
        """The first events of the adopted runs that have yet to be served."""
        self._accepted: deque[float] = deque()
        """When the latest offers were accepted."""
        self._tasks = Background()
        self._all_idle = asyncio.Event()
        self._is_hurrying = False
        self._contention_check: asyncio.TimerHandle | None = None

    # News

    def adopt(self, new: NewRun, started: ev.RunStarted) -> None:
        """Take the first step of a run that was stored with this process as its holder."""
        run_id, size = new.run_id, len(new.events[0])
        # A sweep or a message can overtake the store's answer to the start.
        is_known = run_id in self._busy or run_id in self._idle
        if is_known or (size > _LIGHT_START_BYTES and not self._has_room_for(new.route, size)):
            self.wake(run_id, new.route, is_new=True, priority=new.priority, key=new.key)
        elif run := self._line_up(run_id, new.route, is_new=True, priority=new.priority, key=new.key):
            if self._stepper.deferrals.should_move(run):
                run.woken = True
                return
            run.adopted, run.opening_bytes, self._starts[run] = True, size, started
            if size > _LIGHT_START_BYTES:
                self._cached_bytes += size
                run.counted = size

    def _has_room_for(self, route: str, size: int) -> bool:
        return self._cached_bytes + size <= MAX_CACHED_BYTES and not self._lines.is_crowded(route)

    def wake(
        self, run_id: str, route: str = "", *, is_new: bool = False, priority: int = 0, key: int = 0
    ) -> None:
        """Take a step on whatever the store has for the run. One that probably `is_new` waits longest."""
        if run := self._line_up(run_id, route, is_new=is_new, priority=priority, key=key):
            run.woken = True

    def wake_or_offer(self, run_id: str, route: str, priority: int = 0, key: int = 0) -> None:
        """For a wake from a queue. Its run is probably new, so it goes to a newer build unread."""
        is_known = self._placement.watch.is_alone or run_id in self._busy or run_id in self._idle
        if not is_known and (to := self._placement.destination(Standing(), route)):
            self._placement.send(run_id, route, to)
        elif not priority or not self._lines.is_crowded_for(route, priority, key):  # Or a sweep finds it.
            self.wake(run_id, route, is_new=True, priority=priority, key=key)
        if Route.parse(route).kind == ALONE and (run := self._busy.get(run_id)):
            run.may_be_unbegun = self._lines.is_waiting_as_new(run)

    def consider(self, offer: RunOffered) -> None:
        """Answer another build's offer, and take its run if there is capacity or no choice."""
        notifier, now = self._connection.notifier, asyncio.get_running_loop().time()
        while self._accepted and self._accepted[0] < now - _SECONDS_TO_A_SLOT:
            self._accepted.popleft()
        is_open = self._activities.accepting
        room = self._activities.slots.free - max(len(self._busy), len(self._accepted)) if is_open else 0
        if accepted := bool(offer.run_id) and is_open and (room > 0 or offer.insists):
            self.wake(offer.run_id, offer.route)
            self._accepted.append(now)
        notifier.send(
            offer.reply_to, OfferAnswered(offer.number, notifier.address, accepted, room > accepted)
        )

    def _take_back(self, run_id: str, route: str) -> None:
        if not self._activities.accepting:
            self._connection.notifier.publish(RunReady(run_id, route))
        elif run := self._line_up(run_id, route, is_new=False):
            run.woken = run.was_declined = True

    def query(self, request: QueryRequest) -> None:
        """Answer a query from the run's state."""
        run = self._line_up(request.run_id, request.route, is_new=False)
        # Its sender repeats it until it is answered.
        if run and all(each.request_id != request.request_id for each in run.queries):
            run.queries.append(request)

    def take_forwarded(self, ended: TaskEnded) -> None:
        """Record the result of a task that another worker holds, and tell that worker."""
        if result := self.affinity.receive(ended):
            self._take_result(result)

    def _take_result(self, result: TaskResult) -> None:
        if run := self._idle.pop(result.run_id, None):
            self._busy[run.run_id] = run
            self._make_ready(run)
        elif (run := self._busy.get(result.run_id)) is None:
            result.answer(False)
            return
        elif self._would_wait_long(run):
            result.answer(False)  # It would hold its lease and its bytes, and be lost with this worker.
            return
        elif self._lines.is_waiting(run):
            self._lines.leave(run)
            self._make_ready(run)
        run.results.append(result)

    def _would_wait_long(self, run: CachedRun) -> bool:
        if run.waits_for_seat or self._is_hurrying:
            return True
        return run.execution is None and (run in self._lines.parked or self._lines.is_waiting(run))

    # For those who bring news

    async def wait_for_room(self, runs: Iterable[tuple[str, int]] = ()) -> None:
        """Hold back whoever brings runs of these routes and keys, but briefly: others may wait behind it."""
        wanted = set(runs)
        for _ in range(int(_LONGEST_WAIT_FOR_ROOM / _ROOM_CHECK_SECONDS)):
            if not any(self._lines.is_crowded_for(route, 0, key) for route, key in wanted):
                return
            await asyncio.sleep(_ROOM_CHECK_SECONDS)

    def routes_with_room(self, priority: int | None = None) -> list[str]:
        """The routes on which it could use more runs, or more of this priority."""
        self._park_contended()
        return [route for route in self._settings.run_routes if not self._lines.is_crowded(route, priority)]

    def in_hand(self, routes: Iterable[str], priority: int | None = None) -> list[str]:
        """The runs of which it need not be told: the parked ones, and those in these routes' lines."""
        waiting = (run for route in routes for run in self._lines.waiting(route, priority) if run.woken)
        return [run.run_id for run in (*self._lines.parked, *waiting)]

    def timers(self, horizon: float) -> list[Due]:
        """The idle runs that are due by then, which a backlog may hide from the sweeper."""
        address = self._connection.address
        due = (run for run in self._idle.values() if run.due is not None and run.due <= horizon)
        return [Due(run.run_id, run.route, run.due or 0.0, address, run.priority) for run in due]

    # Starting and stopping

    async def run(self) -> None:
        """The step loop."""
        news = self._results.news
        while True:
            await news.wait()
            for result in self._results.take():
                if not self.affinity.forward(result):
                    self._take_result(result)
            news.clear()
            self._ready.extend(self._lines.admit())
            fed = self._serve(self._ready)
            if self._ready:  # One pause must not split the commit: its runs would stay apart from then on.
                await asyncio.sleep(0)
                fed += self._serve(self._ready)
            self._submit(fed)
            if self._ready:
                news.set()
                await asyncio.sleep(0)
            if self._contention_check is None and self._lines.has_waiting:
                self._contention_check = asyncio.get_running_loop().call_later(
                    _CONTENTION_CHECK_SECONDS, self._check_contention
                )

    @property
    def idle(self) -> bool:
        """Whether no run has news or a step under way."""
        return not self._busy

    def let_go(self) -> None:
        """Ask for no more news of its runs, and pass on those in line, since the worker is stopping."""
        self._stepper.address = None
        for route in self._settings.run_routes:
            for run in [*self._lines.waiting(route)]:
                if run.execution is None and not (run.adopted or run.queries):
                    run.woken = False
                    self._release(run)
                    self._connection.notifier.publish(RunReady(run.run_id, route, 0, run.priority, run.key))

    def hurry(self) -> None:
        """Let no result wait for a step, and no run for a seat, since the grace period is over."""
        self._is_hurrying = True
        self._stepper.close_lines()
        for run in self._busy.values():
            run.decline_results()
            for result in run.recording:  # The store takes it from the step or the inbox, whichever is first.
                result.answer(False)

    async def drain(self, timeout: float) -> None:
        """Wait until it is idle, for at most this long."""
        if self._busy:
            self._all_idle.clear()
            await wait_or_timeout(self._all_idle, timeout)

    async def halt(self) -> None:
        """Abandon the steps that are under way, and unload every run. The step loop must have ended."""
        await self._tasks.cancel()
        self.affinity.close()
        self.offers.close()
        if self._contention_check:
            self._contention_check.cancel()
        runs = [*self._busy.values(), *self._idle.values()]
        self._busy, self._idle = {}, {}
        for run in runs:
            self._stepper.unload(run)

    # A run's states

    def _line_up(
        self, run_id: str, route: str, *, is_new: bool, priority: int = 0, key: int = 0
    ) -> CachedRun | None:
        """The run, put in line unless it is busy already. None if it is left for the sweeper."""
        lines = self._lines
        if run := self._busy.get(run_id):
            if not is_new and lines.is_waiting_as_new(run):
                lines.leave(run)
                lines.enter(run, is_new=False)
            return run
        if run := self._idle.pop(run_id, None):
            is_new = False
        elif lines.is_full(route, priority, key):
            return None
        else:
            run = CachedRun(run_id, route, priority, key)
        self._busy[run_id] = run
        lines.enter(run, is_new=is_new)
        return run

    def _make_ready(self, run: CachedRun) -> None:
        self._ready.append(run)
        self._results.news.set()

    def _check_contention(self) -> None:
        self._contention_check = None
        self._park_contended()
        self._results.news.set()

    def _park_contended(self) -> None:
        """A run that waits for someone's transaction must keep no share of its line, no seat and no slot."""
        if self._connection.contended:
            self._activities.make_way_for_others(self._connection.contended)
        for run_id in self._connection.contended:
            if (run := self._busy.get(run_id)) and not self._lines.is_waiting(run):
                self._lines.park(run)
                run.leave_seats()

    def _serve(self, ready: deque[CachedRun], *, loaded: bool = False) -> list[tuple[CachedRun, Begun]]:
        """Move runs on from being ready, until workflow code has had its slice of this turn of the loop.

        Returns those that are to be committed. `loaded` says that a task has dealt with their other news.
        """
        stepper, now = self._stepper, self._connection.now()
        fed: list[tuple[CachedRun, Begun]] = []
        # Each phase is done for all runs in a row, which is kinder to the processor's caches.
        for _ in range(len(ready)):
            if self.watchdog.is_spent:
                break
            run = ready.popleft()
            try:
                if run.adopted:
                    run.execution, run.seq = stepper.new_execution(self._starts.pop(run)), 1
                elif (run.woken or run.queries) and not loaded:
                    self._in_task(run, self._adopt_unbegun if run.may_be_unbegun else self._serve_from_store)
                    continue
                else:
                    run.recording, run.results = run.results, []
                    if not (run.recording and stepper.may_skip_inbox(run, run.recording, now)):
                        self._release(run)
                        continue
                if (begun := stepper.begin_from_memory(run, now)).is_brief:
                    fed.append((run, begun))
                else:
                    self._in_task(run, partial(self._finish, begun))
            except Exception as error:
                self._fail(run, error)
        return fed

    def _submit(self, fed: list[tuple[CachedRun, Begun]]) -> None:
        stepper, after_grace = self._stepper, self._connection.after_grace()
        for run, begun in fed:
            try:
                if answer := stepper.submit(begun, after_grace):
                    answer.add_done_callback(partial(self._on_commit, run, begun.commit))
                else:
                    self._in_task(run, partial(self._finish, begun))
            except Exception as error:
                self._fail(run, error)

    def _in_task(self, run: CachedRun, work: Callable[[CachedRun], Awaitable[None]]) -> None:
        async def work_or_fail() -> None:
            try:
                await work(run)
            except Exception as error:
                self._fail(run, error)

        self._tasks.spawn(work_or_fail())

    async def _adopt_unbegun(self, run: CachedRun) -> None:
        run.may_be_unbegun = run.woken = False
        loaded = await self._stepper.load(run)
        started = unbegun.start_of(loaded, _LIGHT_START_BYTES)
        if loaded and started and not self._stepper.deferrals.should_move(run):
            run.opening_bytes, self._starts[run] = loaded.size, started
            run.adopted = run.has_crossed_broker = True
        else:
            run.woken = True
        self._make_ready(run)

    async def _serve_from_store(self, run: CachedRun) -> None:
        if run.woken:
            run.woken = False
            await self._stepper.from_store(run)
        if run.queries:
            requests, run.queries = run.queries, []
            await self._queries.answer(run, requests)
        if not run.results:
            self._release(run)
            return
        alone = deque([run])
        while alone:  # Now, so that a stream of wakes cannot keep its results waiting.
            self._submit(self._serve(alone, loaded=True))
            if alone:
                await asyncio.sleep(0)

    async def _finish(self, begun: Begun, run: CachedRun) -> None:
        self._release(run, recorded=await self._stepper.finish(run, begun))

    def _on_commit(self, run: CachedRun, commit: StepCommit, answer: asyncio.Future[Changed | None]) -> None:
        error = answer.exception()
        if run.run_id not in self._busy:  # The worker has halted.
            return
        try:
            recorded = self._stepper.conclude(run, commit, None if error else answer.result())
            if error:
                raise error
            self._release(run, recorded=recorded)
        except Exception as failure:
            self._fail(run, failure)

    def _release(self, run: CachedRun, *, recorded: bool = False) -> None:
        for result in run.recording:
            result.answer(recorded)
        run.recording = ()
        if run.seats:
            run.leave_seats()
        self._lines.leave(run)
        if run.adopted:
            run.adopted, run.woken = False, run.woken or not recorded
        size = run.size
        self._cached_bytes += size - run.counted
        run.counted = size
        if run.results:
            self._make_ready(run)
        elif run.woken or run.queries:
            self._lines.enter(run, is_new=False)
        else:
            del self._busy[run.run_id]
            if run.execution:
                self._idle[run.run_id] = run
            if not self._busy:
                self._all_idle.set()
        if len(self._idle) > self._settings.cache or self._cached_bytes > MAX_CACHED_BYTES:
            self._evict(run)

    def _fail(self, run: CachedRun, error: BaseException) -> None:
        """Unload a run whose step has raised an error."""
        self._activities.unreserve(run.run_id)
        self._stepper.unload(run)
        if isinstance(error, Crowded):
            run.woken = True
        elif isinstance(error, NoSeat):
            run.drop_news()
        # If a step from memory would stall, the step from the store that follows meets that, and records it.
        elif not (isinstance(error, STALLS) and (run.adopted or run.recording)):
            log.error(
                "a step of run %s failed; the sweeper will take it up again", run.run_id, exc_info=error
            )
            run.drop_news()  # It might only raise the same error again.
        if self._busy.get(run.run_id) is run:
            self._release(run)

    # The cache

    def _evict(self, latest: CachedRun) -> None:
        """Unload the oldest idle runs, and the one just released if busy runs fill the cache without it."""
        idle = self._idle
        while idle and (len(idle) > self._settings.cache or self._cached_bytes > MAX_CACHED_BYTES):
            oldest = next(iter(idle.values()))
            if oldest is latest and self._settings.cache:
                break
            self._drop(oldest)
        if self._cached_bytes - latest.counted > MAX_CACHED_BYTES and latest.counted > _LIGHT_RUN_BYTES:
            self._drop(latest)

    def _drop(self, run: CachedRun) -> None:
        self._idle.pop(run.run_id, None)
        self._stepper.unload(run)
        self._cached_bytes -= run.counted
        run.counted = 0
