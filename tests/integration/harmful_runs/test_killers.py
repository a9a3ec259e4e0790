import asyncio
import contextlib
from types import SimpleNamespace

import pytest

import durabbit
from durabbit.history import events as ev
from durabbit.worker import worker
from durabbit.worker.activities.completer import Completer
from durabbit.worker.workflows import watchdog
from durabbit.worker.workflows.queries import Queries
from durabbit.worker.workflows.worker import WorkflowWorker
from tests.integration.harmful_runs import killers
from tests.support.waiting import becomes, eventually, reaches
from tests.support.workers import worker_of

FIVE_STARTS = 100
"""The most seconds that a busy machine needs to start that many daemons, one after the other."""


class Supervisor:
    """Keeps one daemon running, as an orchestrator does, and counts those that have died."""

    def __init__(self, stack):
        self.deaths = 0
        self._stack = stack

    @contextlib.asynccontextmanager
    async def running(self, build="broken", **variables):
        async def supervise():
            while True:
                daemon = self._stack.spawn(killers, "--lease", "1", "--build", build, **variables)
                await daemon.exit_status()
                self.deaths += 1

        task = asyncio.create_task(supervise())
        try:
            yield
        finally:
            task.cancel()
            await self._stack.daemons[-1].kill()

    def log(self):
        return "".join(daemon.log() for daemon in self._stack.daemons)


@pytest.fixture
def supervisor(rabbitmq):
    return Supervisor(rabbitmq)


@pytest.fixture
async def client(rabbitmq):
    async with rabbitmq.app(killers.app).connect() as client:
        yield client


async def is_tried_again(run):
    """Wait until a worker has looked at the stalled run once more."""
    before = (await run._locate_()).stalls

    async def has_more_stalls():
        return (await run._locate_()).stalls > before

    await eventually(has_more_stalls)


async def test_a_run_that_kills_workers_is_named_and_stalled_and_its_neighbours_are_not(supervisor, client):
    before = [await client.start(killers.innocent.with_signal(killers.go)) for _ in range(5)]
    killer = await client.start(killers.at_once.options(id="killer"))
    after = [await client.start(killers.innocent.with_signal(killers.go)) for _ in range(5)]
    async with supervisor.running():
        info = await becomes(killer, "stalled", FIVE_STARTS)
        assert [await run.result() for run in (*before, *after)] == [1] * 10
        await eventually(lambda: "run 'killer' is stalled: the run's code kills" in supervisor.log())
    assert supervisor.deaths == 3 and supervisor.log().count("is stalled:") == 1
    assert "kills its worker" in str(info)
    assert any("in a step under build 'broken'" in each.message for each in await killer.diagnose())

    async with supervisor.running():
        await is_tried_again(killer)
        assert supervisor.deaths == 3
        await killer.cancel("never mind")
        with pytest.raises(durabbit.WorkflowCancelled, match="never mind"):
            await killer.result()
    assert supervisor.deaths == 3


async def test_a_killer_in_a_later_step_is_tried_once_when_resumed_and_goes_on_in_a_new_build(
    supervisor, client
):
    killer = await client.start(killers.later)
    async with supervisor.running():
        await becomes(killer, "stalled", FIVE_STARTS)
        deaths = supervisor.deaths
        assert deaths == 4  # The first was in a step from memory, which holds no run.
        await killer.resume()
        await eventually(lambda: supervisor.deaths > deaths)
        await is_tried_again(killer)
    async with supervisor.running("fixed", TEST_FIXED="1"):
        assert await killer.result() == 1
    assert supervisor.deaths == deaths + 1


async def test_a_query_that_kills_workers_stalls_its_run_and_is_refused_even_once_that_has_closed(
    supervisor, client
):
    killer = await client.start(killers.asked)
    async with supervisor.running():
        await reaches(killer, "run_entered")
        with pytest.raises(durabbit.NondeterminismError, match=r"kills its worker.* in query 'fatal'"):
            await killer.query(killers.fatal, timeout=40)
        assert (await killer.describe()).status == "stalled"
        await killer.terminate()
        with pytest.raises(durabbit.NondeterminismError, match="kills its worker"):
            await killer.query(killers.fatal)
    assert supervisor.deaths == 3


async def test_a_run_whose_workers_keep_dying_for_other_reasons_is_not_stalled(app):
    app.include(killers.app)
    async with app.connect() as client:
        run = await client.start(killers.innocent.with_signal(killers.go))
        for holder in range(10):
            await client._connection_.store.claim_runs([(await run._locate_()).run_id], f"dead-{holder}", 0)
        assert (await run._locate_()).losses == 9
        async with app.worker():
            assert await run.result() == 1


async def test_a_trial_also_answers_the_queries_that_came_while_it_waited(embedded, monkeypatch):
    """Else a long line of trials answers only requests that have timed out, and never gets shorter."""

    async def always(*arguments):
        return True

    app, answer = embedded.app(), durabbit.Query("answer", int)

    @app.workflow
    async def oracle() -> None:
        answer.handle(lambda: 42)

    monkeypatch.setattr(Queries, "_needs_trial", always)
    async with app.worker() as client:
        await (run := await client.start(oracle)).result()
        workflows = worker_of(client).workflows
        await (seat := workflows._stepper.suspects.seat).take()
        given_up = asyncio.create_task(run.query(answer))
        await eventually(lambda: seat._line)
        given_up.cancel()
        next_in_line, asking = asyncio.create_task(seat.take()), asyncio.create_task(run.query(answer))
        [waiting] = workflows._busy.values()
        await eventually(lambda: waiting.queries)
        seat.leave()
        assert await asking == 42
        await next_in_line
        seat.leave()


async def test_a_record_that_lands_again_after_its_trial_counts_as_no_death(embedded, monkeypatch):
    async def late_once(store, run_id, key, reply):
        if not unanswered:
            unanswered.append((store, run_id, key, reply))
            raise durabbit.Unavailable("no answer")
        await keep_reply(store, run_id, key, reply)

    async with embedded.app().worker() as client:
        stored = await (await client.start("unserved"))._locate_()
        suspects, kind = worker_of(client).workflows._stepper.suspects, type(client._connection_.store)
        unanswered, keep_reply = [], kind.keep_reply
        monkeypatch.setattr(kind, "keep_reply", late_once)
        async with suspects.trial(stored, await suspects.trials(stored), "a step"):
            assert (await suspects.trials(stored)).deaths == 1
        await keep_reply(*unanswered[0])
        assert (await suspects.trials(stored)).deaths == 0


class TestALongLineOfTrials:
    """The test holds the seat for trials, as the suspects of a dead worker would."""

    @pytest.fixture(autouse=True)
    def every_query_is_tried(self, monkeypatch):
        async def always(*arguments):
            return True

        monkeypatch.setattr(Queries, "_needs_trial", always)

    @pytest.fixture
    def shop(self, embedded):
        shop = SimpleNamespace(app=embedded.app(), state=durabbit.Query("state", int))
        shop.charges, shop.may_end = [], asyncio.Event()

        @shop.app.activity
        async def charge() -> int:
            shop.charges.append(durabbit.activity_info().attempt)
            await shop.may_end.wait()
            return 7

        @shop.app.workflow
        async def order() -> int:
            shop.state.handle(lambda: 0)
            return await charge()

        shop.order = order
        return shop

    async def line_up(self, shop, client):
        run = await client.start(shop.order.options(id="order"))
        await eventually(lambda: shop.charges)
        await (seat := worker_of(client).workflows._stepper.suspects.seat).take()
        asking = asyncio.create_task(run.query(shop.state))
        await eventually(lambda: seat._line)
        asking.cancel()
        return run, seat

    async def test_a_result_is_stored_while_its_run_waits(self, shop):
        async def is_stored():
            return (await run._locate_()).posted

        async with shop.app.worker() as client:
            run, seat = await self.line_up(shop, client)
            shop.may_end.set()
            await eventually(is_stored)
            seat.leave()
            assert await run.result() == 7

    async def test_a_worker_that_stops_sends_the_line_away_and_loses_no_result(
        self, shop, monkeypatch, caplog
    ):
        async def halt(workflows):
            abandoned.extend(workflows._busy)
            await really_halt(workflows)

        abandoned, really_halt = [], WorkflowWorker.halt
        monkeypatch.setattr(WorkflowWorker, "halt", halt)
        monkeypatch.setattr(worker, "_LAST_RECORDS_SECONDS", 1)
        async with shop.app.worker() as client:
            await self.line_up(shop, client)
            shop.may_end.set()
        assert not abandoned
        async with shop.app.worker() as client:
            assert await client.get("order").result() == 7
        assert shop.charges == [1]
        assert "failed" not in caplog.text

    async def test_a_result_does_not_wait_for_a_slow_step_beyond_the_grace_period(self, shop, monkeypatch):
        async def for_ever(*arguments):
            is_busy.set()
            await asyncio.Event().wait()

        is_busy = asyncio.Event()
        monkeypatch.setattr(worker, "_LAST_RECORDS_SECONDS", 1)
        async with shop.app.worker(grace=0.1) as client:
            run = await client.start(shop.order.options(id="order"))
            await eventually(lambda: shop.charges)
            monkeypatch.setattr(worker_of(client).workflows._queries, "answer", for_ever)
            asking = asyncio.create_task(run.query(shop.state))
            await is_busy.wait()
            asking.cancel()
            shop.may_end.set()
            await eventually(lambda: any(run.results for run in worker_of(client).workflows._busy.values()))
        async with shop.app.worker() as client:
            assert await client.get("order").result() == 7
        assert shop.charges == [1]

    @pytest.mark.parametrize("step_goes_on", [False, True])
    async def test_nor_does_a_result_inside_a_step_that_is_held_back(
        self, shop, monkeypatch, caplog, step_goes_on
    ):
        async def complete(completer, claim, reply):
            settled = await really_complete(completer, claim, reply)
            if step_goes_on:
                holding.close()
            return settled

        really_complete = Completer.complete
        monkeypatch.setattr(Completer, "complete", complete)
        monkeypatch.setattr(worker, "_LAST_RECORDS_SECONDS", 1)
        monkeypatch.setattr(watchdog, "_LONGEST_SOLO", 1000)
        with contextlib.ExitStack() as holding:
            async with shop.app.worker(grace=0.1) as client:
                await client.start(shop.order.options(id="order"))
                await eventually(lambda: shop.charges)
                workflows = worker_of(client).workflows
                holding.enter_context(workflows.watchdog.only("another"))
                shop.may_end.set()
                await eventually(lambda: any(run.recording for run in workflows._busy.values()))
        async with shop.app.worker() as client:
            assert await (run := client.get("order")).result() == 7
            assert sum(isinstance(each, ev.ActivityCompleted) for each in await run.history()) == 1
        assert shop.charges == [1]
        assert "failed" not in caplog.text
