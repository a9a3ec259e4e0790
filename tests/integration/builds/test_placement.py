"""Each run goes to the newest build that can take it. The workers are in the test's own process."""

import asyncio
import contextlib
import logging
import math
from collections import Counter
from dataclasses import dataclass

import pytest

import durabbit
from durabbit.connection.messages import RunOffered
from durabbit.worker.builds import pythons
from durabbit.worker.builds.runs import RunPlacement
from durabbit.worker.maintenance import Maintenance
from durabbit.worker.workflows.affinity import Affinity
from durabbit.worker.workflows.steps import Stepper
from durabbit.worker.workflows.worker import WorkflowWorker
from tests.formats.databases import database_at
from tests.integration.builds.orders import asleep, deployed, ended, go, here, seen, stalls, start, version
from tests.support.waiting import becomes, eventually, reaches
from tests.support.workers import worker_of


async def test_a_patched_deploy_stalls_no_run(rabbitmq, caplog):
    old, new = version(rabbitmq, "work"), version(rabbitmq, "check", "work", patched=["check"])
    async with deployed(old, "v1", cache=0) as first, old.connect() as client:
        before = [await asleep(client, f"before-{number}") for number in range(5)]
        async with deployed(new, "v2", first, cache=0):
            after = [await asleep(client, f"after-{number}", 2) for number in range(5)]
            results = await asyncio.gather(*(ended(run, 2) for run in before + after))
            assert {(await run.describe()).build for run in before + after} == {"v2"}
    assert results == [["v1", "v2", "v2", "v2"]] * 5 + [["v2"] * 4] * 5
    assert not stalls(caplog)


async def test_a_run_that_differs_stays_behind_and_is_tried_once(stack, caplog, monkeypatch):
    replays, new_execution = Counter(), Stepper.new_execution

    def counted(stepper, started):
        replays[stepper.placement.build] += 1
        return new_execution(stepper, started)

    async with deployed(version(stack, "work"), "v1") as first:
        run = await asleep(first, "behind", again=True)
        monkeypatch.setattr(Stepper, "new_execution", counted)
        async with deployed(version(stack, "check"), "v2", first) as second:
            await eventually(lambda: replays["v2"])
            assert await second.get("behind").query(seen) == ["v1"]
            tried = replays["v2"]
            for count in range(1, 4):
                await second.get("behind").signal(go, True)
                assert await second.get("behind").query(seen) == ["v1"] * (count + 1)
            assert replays["v2"] == tried <= 2  # The judge, and perhaps the query beside it.
            assert (await run.describe()).build == "v1"

            await run.signal(go, False)
            assert await ended(run) == ["v2", "v2"]  # It has continued as new.
    assert not stalls(caplog)


async def test_a_run_stalls_only_while_no_live_build_can_take_it(rabbitmq):
    old = version(rabbitmq, "work")
    async with deployed(old, "v1") as client:
        await asleep(client, "left")
    async with (
        deployed(version(rabbitmq, "check"), "v2") as second,
        deployed(version(rabbitmq), "v3", second),
    ):
        await (run := second.get("left")).signal(go, False)
        error = (await becomes(run, "stalled")).error
        assert "'v2'" in error and "'v3'" in error and error.count("no longer matches") == 2
        async with deployed(old, "v1"):
            assert await asyncio.wait_for(run.result(), 30) == ["v1", "v1"]


async def test_a_run_never_moves_to_an_older_build_until_a_rollback(rabbitmq):
    app = version(rabbitmq, "work")
    async with deployed(app, "v1") as first, deployed(app, "v2", first, cache=0) as second:
        run = await asleep(first, "inside the old worker")
        await run.signal(go, True)
        assert await run.query(seen) == ["v2", "v2"]
        await first.rollback("v1")
        await eventually(
            lambda: all(next(iter(worker_of(each).watch.fleet.builds)) == "v1" for each in (first, second))
        )
        assert await ended(run) == ["v2", "v2", "v1"]
        assert await ended(await start(second, "new")) == ["v1", "v1"]


async def test_a_result_takes_no_run_from_a_build_that_seems_dead_without_another_look(embedded, monkeypatch):
    async def note_look(placement, run, standing_of=RunPlacement.standing_of):
        looks.append(run.build)
        return await standing_of(placement, run)

    app, may_end, attempts, looks = embedded.app(), asyncio.Event(), [], []

    @app.activity
    async def work() -> None:
        attempts.append(None)
        await may_end.wait()

    @app.workflow
    async def order() -> None:
        seen.handle(list)
        await work()

    async with deployed(app, "v2", grace=0) as newer:
        await newer.start(order.options(id="order"))
        await eventually(lambda: attempts)
    async with deployed(app, "v1") as other:
        await eventually(lambda: len(attempts) == 2)
        await (run := other.get("order")).query(seen)  # That loads it.
        monkeypatch.setattr(Affinity, "forward", lambda *_: False)  # As after one result that got no receipt.
        monkeypatch.setattr(RunPlacement, "standing_of", note_look)
        may_end.set()
        await run.result()
    assert "v2" in looks


async def test_a_run_that_its_own_build_stalls_goes_to_an_older_one_once_that_has_stopped(rabbitmq):
    good, bad = rabbitmq.app(), rabbitmq.app()

    @good.workflow(name="order")
    async def works() -> str:
        await go.receive()
        return here()

    @bad.workflow(name="order", on_error="stall")
    async def raises() -> str:
        await go.receive()
        raise KeyError("a bug")

    async with deployed(good, "v1") as first:
        before = await first.start(works)
        await reaches(before, "run_entered")
        async with deployed(bad, "v2", first):
            assert await ended(before) == "v1"
            await reaches(after := await first.start(works), "run_entered")
            await after.signal(go, False)
            assert "'v1' is older" in (await becomes(after, "stalled")).error
        assert await asyncio.wait_for(after.result(), 30) == "v1"


async def test_a_pinned_run_stays_until_it_continues_and_waits_for_its_build(rabbitmq):
    app = version(rabbitmq, "work", pinned=True)
    async with deployed(app, "v1") as client:
        await asleep(client, "pinned", again=True)
        await client.start(app._catalog_.workflows["order"].options(id="free", pinned=False))
        await reaches(client.get("free"), "activity_completed")
    async with deployed(app, "v2") as second:
        assert await ended(second.get("free")) == ["v1", "v2"]
        await (run := second.get("pinned")).signal(go, True)
        assert "pinned to build 'v1'" in (await becomes(run, "stalled")).error
        with pytest.raises(durabbit.NondeterminismError, match="pinned"):
            await run.query(seen)
        async with deployed(app, "v1", second):
            assert await run.query(seen) == ["v1", "v1"]
            await run.signal(go, False)
            assert await ended(run) == ["v2", "v2"]


async def test_timers_children_and_cron_ticks_move(rabbitmq):
    app, ticks = rabbitmq.app(), []

    @app.activity
    async def note(build: str) -> None:
        ticks.append(build)

    @app.workflow(pinned=True, cron="@every 1s")
    async def tick() -> None:
        await note(here())

    @app.workflow
    async def child() -> str:
        return here()

    @app.workflow(pinned=True)
    async def parent() -> list:
        await go.receive()
        return [await child(), here()]

    @app.workflow
    async def polls() -> None:
        while here() == "v1":
            await asyncio.sleep(0.05)

    async with deployed(app, "v1") as first:
        _, family, polling = [await first.start(each) for each in (tick, parent, polls)]
        await eventually(lambda: ticks)
        async with deployed(app, "v2", first):
            assert await ended(family) == ["v2", "v1"]
            await asyncio.wait_for(polling.result(), 30)
            await eventually(lambda: ticks[-1] == "v2")


async def test_builds_compete_only_for_one_name_on_one_queue(embedded):
    app = version(embedded, "work")
    async with deployed(app, "v1") as first, deployed(app, "v2", first, queues=["other"]):
        assert await ended(await start(first, "mine")) == ["v1", "v1"]


async def test_a_closed_run_is_queried_and_checked_for_a_reset_by_a_build_that_replays_it(rabbitmq):
    async with deployed(version(rabbitmq, "work"), "v1") as first:
        await ended(await start(first, "closed"))
        async with deployed(version(rabbitmq, "check"), "v2", first) as second:
            for client in (first, second):
                assert await client.get("closed").query(seen) == ["v1"]
                with pytest.raises(durabbit.NotFound, match="no handler"):
                    await client.get("closed").query("unheard of")
            assert await asyncio.wait_for((await second.get("closed").reset()).result(), 30) == ["v1", "v1"]


@pytest.mark.parametrize("is_retiring", [False, True])
async def test_older_builds_take_what_the_newest_has_no_capacity_for(rabbitmq, is_retiring):
    app, release = rabbitmq.app(), asyncio.Event()

    @app.activity
    async def slow() -> None:
        await release.wait()

    @app.workflow
    async def job() -> str:
        build = here()
        await slow()
        return build

    async with deployed(app, "v1") as first, deployed(app, "v2", first, concurrency=2):
        if is_retiring:
            await first.wait_until_unneeded("v1")
        runs = await asyncio.gather(*(first.start(job) for _ in range(20)))
        for run in runs:
            await reaches(run, "activity_scheduled")
        release.set()
        begun = Counter([await run.result() for run in runs])
    assert begun == {"v2": 20} if is_retiring else begun["v1"] > begun["v2"] > 0


@dataclass
class Plain:
    sku: str


@dataclass
class Gift:
    sku: str
    note: str = ""


def basket(stack, item):
    """An app whose items are of this class."""
    app = stack.app()
    add, swap = durabbit.Signal("add", item), durabbit.Update("swap", item, str)

    @app.activity
    async def hold() -> None:
        await asyncio.Event().wait()

    @app.workflow
    async def holder() -> None:
        await hold()

    async def order(first) -> list:
        items = [first]
        if item is Gift:
            durabbit.Query("count", int).handle(lambda: len(items))
        swap.handle(lambda new: items.append(new) or here())
        while (added := await add.receive()).sku != "end":
            items.append(added)
        return [[getattr(each, "note", None) for each in items], here()]

    order.__annotations__["first"] = item
    app.workflow(order)
    return app, add, swap


@contextlib.asynccontextmanager
async def full(app, build, *others):
    """A worker with no capacity, which the others have found out."""
    async with deployed(app, build, *others, concurrency=1, grace=0) as client:
        await client.start("holder")
        await eventually(lambda: not worker_of(client).activities.slots.free)
        yield client


@pytest.mark.parametrize("carrier", ["argument", "signal", "update"])
async def test_an_old_build_loses_no_field_while_a_newer_one_can_take_the_run(rabbitmq, carrier):
    (old, *_), (new, _add, _swap) = basket(rabbitmq, Plain), basket(rabbitmq, Gift)
    async with deployed(old, "v1") as first, full(new, "v2", first), rabbitmq.app().connect() as client:
        gift = {"sku": "tea", "note": "for you"}
        plain = await first.start("order", {"sku": "cup"})
        run = await client.start("order", gift if carrier == "argument" else {"sku": "cup"})
        await reaches(run, "run_entered")
        if carrier == "signal":
            await run.signal("add", gift)
        elif carrier == "update":
            assert await run.update("swap", gift) == "v2"
        for each in (plain, run):
            await each.signal("add", {"sku": "end"})
        notes, build = await run.result()
        assert (notes[-1], build) == ("for you", "v2")
        assert await plain.result() == [[None], "v1"]


async def test_a_query_reaches_the_build_that_has_its_handler(rabbitmq):
    (old, *_), (new, *_) = basket(rabbitmq, Plain), basket(rabbitmq, Gift)
    async with deployed(old, "v1") as first, full(new, "v2", first):
        run = await first.start("order", {"sku": "cup"})
        await reaches(run, "run_entered")
        assert await run.query("count") == 1


async def test_a_rollback_loses_no_field_while_the_build_that_has_it_lives(rabbitmq):
    (old, *_), (new, add, _) = basket(rabbitmq, Plain), basket(rabbitmq, Gift)
    async with deployed(old, "v1") as first, deployed(new, "v2", first) as second:
        run = await second.start("order", {"sku": "cup"})
        await run.signal(add, Gift("tea", "for you"))
        assert await run.query("count") == 2
        await first.rollback("v1")
        await eventually(lambda: next(iter(worker_of(second).watch.fleet.builds)) == "v1")
        await run.signal("add", {"sku": "end"})
        assert await run.result() == [["", "for you"], "v2"]


async def test_a_run_whose_build_has_gone_loses_no_field_until_a_rollback(rabbitmq):
    (old, *_), (new, *_) = basket(rabbitmq, Plain), basket(rabbitmq, Gift)
    async with deployed(old, "v1") as first:
        async with deployed(new, "v2", first) as second:
            await reaches(await second.start("order", Gift("tea", "for you")), "run_entered")
            [info] = [each async for each in second.list()]
        await (run := first.get(info.id)).signal("add", {"sku": "end"})
        assert "would lose `$.note`" in (await becomes(run, "stalled")).error
        await first.rollback("v1")
        assert await run.result() == [[None], "v1"]


async def test_the_part_of_a_batch_that_loses_nothing_does_not_wait_for_a_build_that_has_gone(
    rabbitmq, caplog
):
    app, begun, release = rabbitmq.app(), asyncio.Event(), asyncio.Event()

    @app.activity
    async def pack(item: Gift) -> str:
        begun.set()
        await release.wait()
        return item.note

    @app.workflow
    async def job() -> list[str]:
        return await durabbit.batch(pack, [Gift("tea", "for you")], per_child=1)

    async with deployed(app, "v1") as first:
        async with deployed(app, "v2", first, grace=0):
            run = await first.start(job)
            await begun.wait()
        release.set()
        assert await asyncio.wait_for(run.result(), 30) == ["for you"]
    assert not stalls(caplog)


async def test_an_update_that_comes_before_a_delayed_start_is_no_reason_to_go_back(rabbitmq):
    app = version(rabbitmq, "work")
    async with deployed(app, "v1") as first, deployed(app, "v2", first):
        run = await first.start(app._catalog_.workflows["order"].options(delay=3600))
        with pytest.raises(durabbit.Error):
            await run.update("early")
        assert (await first._connection_.find(run.id)).refusals is None


@dataclass
class Card:
    sku: str
    message: str = ""


@pytest.mark.parametrize(("item", "stays"), [(Card, True), (Plain, False)])
async def test_a_renamed_field_keeps_a_run_behind_and_a_removed_one_does_not(rabbitmq, item, stays):
    (old, *_), (new, *_) = basket(rabbitmq, Gift), basket(rabbitmq, item)
    async with deployed(old, "v1") as first, rabbitmq.app().connect() as client:
        await reaches(before := await first.start("order", Gift("tea", "for you")), "run_entered")
        async with deployed(new, "v2", first):
            after = await first.start("order", Gift("tea", "for you"))
            unknown_to_both = await client.start("order", {"sku": "cup", "tracking": 1})
            for run in (before, after, unknown_to_both):
                await run.signal("add", {"sku": "end"})
            expected = [["for you"], "v1"] if stays else [[None], "v2"]
            assert [await before.result(), await after.result()] == [expected] * 2
            assert await unknown_to_both.result() == [[None], "v2"]


@dataclass
class Strict:
    sku: str
    note: str


async def test_what_the_newest_build_cannot_decode_goes_to_an_older_one_that_can(rabbitmq, caplog):
    caplog.set_level(logging.WARNING)
    (old, *_), (new, *_) = basket(rabbitmq, Plain), basket(rabbitmq, Strict)
    whole, end = {"sku": "cup", "note": ""}, {"sku": "end", "note": ""}
    async with deployed(old, "v1") as first:
        signalled = await first.start("order", whole)
        await signalled.signal("add", {"sku": "tea"})
        await reaches(signalled, "signal_received")
        async with deployed(new, "v2", first), rabbitmq.app().connect() as client:
            started, garbled = await client.start("order", {"sku": "cup"}), await client.start("order", 7)
            for run in (started, signalled):
                await run.signal("add", end)
            assert await started.result() == [[None], "v1"]
            assert await signalled.result() == [[None, None], "v1"]
            with pytest.raises(durabbit.WorkflowFailed, match="InvalidPayload"):
                await garbled.result()
    assert not stalls(caplog)


def reviews(stack, item, *, target):
    """An app with a machine and a batch, whose activities say which note they were given."""
    app, notes = basket(stack, item)[0], []

    async def look(data):
        notes.append(getattr(data, "note", None))
        return data

    async def fans_out() -> None:
        await durabbit.batch(look, [item("tea", "for you")] * 4, per_child=2)

    look.__annotations__ = {"data": item, "return": item}
    look = app.activity(look)
    if item is Gift:
        app.workflow(fans_out)
    machine = app.machine("review", data=item)
    machine.state("draft", initial=True, actions=[look])
    machine.state(target, final=True)
    machine.transition("draft", target, command="finish")
    return app, machine, notes


async def test_machines_and_batches_lose_no_field_to_an_old_build_that_has_capacity(rabbitmq):
    (old, plain, seen_by_old), (new, gift, seen_by_new) = (
        reviews(rabbitmq, Plain, target="done"),
        reviews(rabbitmq, Gift, target="archived"),
    )
    async with deployed(old, "v1") as first:
        resting = await first.start(plain, Plain("cup"))
        await eventually(lambda: seen_by_old)
        async with deployed(new, "v2", first) as second, new.connect() as client:
            # It has slots for tasks, and declines every run.
            worker_of(second).workflows._accepted.extend([math.inf] * 1000)
            await client.start(gift, Gift("tea", "for you"))
            await client.run("fans_out")
            await eventually(lambda: len(seen_by_new) == 5)
            assert (seen_by_old, seen_by_new) == ([None], ["for you"] * 5)

            await resting.migrate()
            await resting.command("finish")
            assert (await resting.snapshot()).state == "archived"


async def test_a_process_moves_back_after_a_rollback(rabbitmq):
    app, machine, notes = reviews(rabbitmq, Plain, target="done")
    async with deployed(app, "v1") as first, deployed(app, "v2", first) as second:
        process = await second.start(machine, Plain("cup"))
        await reaches(process, "activity_completed")
        await second.rollback("v1")
        await second.wait_until_unneeded("v2", timeout=30)
        await process.command("finish")
        assert ((await process.describe()).build, notes) == ("v1", [None])


async def test_an_old_worker_that_restarts_does_not_publish_its_options(embedded):
    old, new = version(embedded, labels={"by": "v1"}), version(embedded, labels={"by": "v2"})

    async def published():
        async with embedded.app().connect() as client:
            return (await (await client.start("order")).describe()).labels["by"]

    async with deployed(old, "v1"):
        pass
    async with deployed(new, "v2") as second, deployed(old, "v1", second):
        assert await published() == "v2"
        await second.rollback("v1")

        async def has_followed():
            return await published() == "v1"

        await eventually(has_followed)


async def test_another_version_of_python_is_another_build_under_a_given_name(embedded, monkeypatch):
    app = version(embedded, "work")
    async with deployed(app, "v1") as first:
        monkeypatch.setattr(pythons, "PYTHON", "3.99")
        async with app.worker(build="v1"):
            await eventually(lambda: worker_of(first).watch.fleet.is_mixed)
            assert [each.name for each in await first.builds()] == ["v1-py399", "v1"]
            assert await ended(await start(first, "new")) == ["v1-py399"] * 2


async def test_a_worker_hears_an_offer_that_is_sent_as_soon_as_it_has_registered(embedded, monkeypatch):
    offer, heard, register = RunOffered(1, "another", "", ""), [], Maintenance.register

    async def register_and_be_offered(maintenance, *args, **kwargs):
        await register(maintenance, *args, **kwargs)
        if not heard:
            heard.append("registered")
            maintenance._connection.notifier.deliver(offer)

    monkeypatch.setattr(Maintenance, "register", register_and_be_offered)
    monkeypatch.setattr(WorkflowWorker, "consider", lambda worker, offered: heard.append(offered))
    async with deployed(version(embedded, "work"), "v1"):
        assert heard == ["registered", offer]


async def test_a_run_that_has_waited_for_a_seat_goes_to_its_build_if_that_is_back(embedded):
    app = version(embedded, "work")
    async with deployed(app, "v1") as first:
        async with deployed(app, "v2", first):
            run = await asleep(first, "suspect")
        workflows = worker_of(first).workflows
        await eventually(lambda: worker_of(first).watch.is_alone)
        await database_at(embedded.store).query("UPDATE durabbit.runs SET losses = 2")
        await (seat := workflows._stepper.suspects.seat).take()
        await run.signal(go, True)
        await eventually(lambda: workflows._lines.parked)
        async with deployed(app, "v2", first):
            seat.leave()
            assert await ended(run) == ["v2"] * 3
