"""Large values arrive whole wherever a value goes, are stored once, and go when nothing uses them."""

import asyncio
import json
import tracemalloc
import zlib
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import asyncpg
import pytest
from msgspec import Raw

import durabbit
from durabbit.connection.outbox import Outbox
from durabbit.history import events as ev
from durabbit.operations import taken_ids
from durabbit.testing import environment, replay
from durabbit.worker.activities import slots
from durabbit.worker.workflows import loading
from tests.formats.databases import database_at
from tests.integration.values import large
from tests.integration.values.large import SIZE, add, desk, flows, go, longest_row, stored, text
from tests.support.harness import pending
from tests.support.waiting import becomes, eventually, reaches
from tests.support.workers import worker_of

SMALL = 4000
on_sqlite = pytest.mark.parametrize("stack", ["embedded"], indirect=True)
on_postgresql = pytest.mark.parametrize("stack", ["rabbitmq"], indirect=True)


@pytest.fixture
def app(stack):
    return stack.app(flows)


def reads_of(client):
    """A list that gets the number of values in each read of large values."""
    store, counts = client._connection_.store, []

    async def counted(owner, digests, read=store.large_values):
        counts.append(len(digests))
        return await read(owner, digests)

    store.large_values = counted
    return counts


async def no_task_is_left(stack):
    async def is_so():
        return not await database_at(stack.store).query("SELECT 1 FROM durabbit.tasks")

    await eventually(is_so)


async def test_large_values_pass_through_calls_errors_children_and_batches(app, stack, tmp_path):
    document = large.Document(body=text(1), written=datetime(2030, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")))
    drafts = [document.body[1:], document.body[2:]]
    async with app.worker(cache=0) as client:
        run = await client.start(large.tour, document)
        mirrored = [each[::-1] for each in drafts]
        assert await run.result() == [document.body + "!", "Asia/Tokyo", drafts, mirrored, mirrored]
        await no_task_is_left(stack)
        assert await longest_row(stack) < SMALL
        (path := tmp_path / "tour.json").write_text(
            json.dumps(json.loads(ev.encode(await run.history())), indent=1)
        )
        await replay(app, path)
        assert await client.run(large.reverse, text(2)) == text(2)[::-1]
        with pytest.raises(large.Rejected) as caught:
            await client.run(large.reject, text(2))
        assert caught.value.draft == text(2)[1:]
        async for each in client.list():
            await client.get(each.id).delete()
    assert await stored(stack) == []


async def test_messages_and_their_answers_are_stored_once_and_cross_no_broker(app, stack, monkeypatch):
    sent = []

    def note(outbox, address, hint, trace=None, send=Outbox.send):
        sent.append(len(ev.encode(hint)))
        send(outbox, address, hint, trace)

    monkeypatch.setattr(Outbox, "send", note)
    async with app.worker(), app.connect() as client:
        run = await client.start(desk.with_signal(add, text(2)), [text(1)])
        for _ in range(2):
            assert await run.update(large.swap, text(2), key="once") == text(2)[::-1]
        with pytest.raises(durabbit.UpdateRejected):
            await run.update(large.swap, "no" + text(3))
        assert await run.query(large.pages_of) == [text(1)]
        assert await stored(stack) == [3]
        await run.signal(go)
        assert await run.result() == [text(1), text(2)]
    assert 0 < max(sent) < 1000 and await longest_row(stack) < SMALL


async def test_a_conversation_keeps_each_turn_once_and_a_replay_reads_only_those(app, stack, monkeypatch):
    monkeypatch.setattr(loading, "MEDIUM_BYTES", SIZE)
    monkeypatch.setattr(loading, "PAGE_BYTES", 2.5 * SIZE)
    async with app.worker() as client:
        await reaches(run := await client.start(large.converse, 6), "activity_completed", 12)
        workflows = worker_of(client).workflows
        await eventually(lambda: workflows.idle)
        assert 6 * SIZE < workflows._cached_bytes < 6.2 * SIZE
        *_, last_call = (each for each in await run.history() if each.kind == "activity_scheduled")
        kept = json.loads(bytes(last_call.args[0]))
        assert (kept["size"], kept["preview"]) == (6 * SIZE + 2, '"' + text(0)[:199])
    assert await stored(stack) == [6]
    async with app.worker() as client:
        run, reads = client.get(run.id), reads_of(client)
        assert [each.id async for each in client.list()] == [(await run.describe()).id]
        assert not await run.diagnose() and not reads
        await run.signal(go)
        assert await run.result() == 6 * SIZE
        assert reads == [2, 2, 2]


@on_sqlite
async def test_the_attempts_in_hand_count_their_large_values(app, monkeypatch):
    monkeypatch.setattr(slots, "MOST_BYTES", 2.5 * SIZE)
    monkeypatch.setattr(slots, "ROUTE_BYTES", 1)
    in_hand = []

    def note(own, holder, take=slots.Slots.take):
        take(own, holder)
        in_hand.append(len(own._sizes))

    monkeypatch.setattr(slots.Slots, "take", note)
    async with app.worker() as client:
        assert await client.run(large.fan, 12) == 12 * SIZE
    assert max(in_hand) <= 3


@on_sqlite
async def test_an_activity_process_takes_and_gives_large_values_and_so_does_its_client(app):
    app.include(large.in_processes)
    async with app.worker(grace=0) as client:
        assert await client.run(large.elsewhere, text(1)) == [text(1), text(1)[::-1], text(1)[1:]]


async def test_the_default_limit_is_16_mib(timeless):
    timeless.include(flows)
    async with environment(timeless) as env:
        assert len(await env.run(large.echo, "x" * (16 * 2**20 - 2))) == 16 * 2**20 - 2
        with pytest.raises(durabbit.PayloadTooLarge):
            await env.run(large.echo, "x" * 16 * 2**20)


async def test_a_history_of_format_1_replays_under_the_default_limit_of_its_time(timeless):
    @timeless.workflow
    async def careful() -> int:
        try:
            return await large.measure("x" * 3 * 2**20)
        except durabbit.PayloadTooLarge:
            return 0

    at = datetime(2030, 1, 1, tzinfo=UTC)
    history = [
        ev.RunStarted(at=at, format=1, id="r", run_id="r", workflow="careful", queue="default"),
        ev.RunEntered(at=at, seen=at, python="3.11"),
        ev.RunCompleted(at=at, result=Raw(b"0")),
    ]
    await replay(timeless, history)
    generous = durabbit.App("generous", max_payload=16 * 2**20)
    generous.include(timeless)
    with pytest.raises(durabbit.NondeterminismError):
        await replay(generous, history)


@on_sqlite
async def test_a_repeated_start_is_compared_with_the_large_arguments_of_the_first(app):
    @app.workflow
    async def parent() -> str:
        return await large.echo.options(id="once")(text(1))

    async with app.worker() as client:
        for _ in range(2):
            assert await client.run(large.echo.options(id="once"), text(1)) == text(1)
        assert await client.run(parent) == text(1)
        with pytest.raises(durabbit.AlreadyStarted):
            await client.run(large.echo.options(id="once"), text(2))


async def test_retention_takes_what_only_earlier_histories_use(app, stack):
    async with app.worker() as client:
        run = await client.start(desk.with_signal(add, text(2)), [text(1)], 2)
        for count in (2, 3):
            await run.signal(go)
            await eventually(lambda count=count: _has_histories(run, count))
        assert await stored(stack) == [4]
        for _ in range(2):
            await client._connection_.store.prune(app.name, 4e9, 10)
        assert await stored(stack) == [3]  # The first start, the latest arguments, and the signal.
    async with app.worker() as client:
        await (run := client.get(run.id)).signal(go)
        assert await run.result() == [text(1)[2:], text(2)]
        await client._connection_.store.prune(app.name, 4e9, 10)
    assert await stored(stack) == []


async def _has_histories(run, count):
    return [each.kind for each in await run.history(earlier=True)].count("run_entered") == count


async def test_a_parent_outlives_its_child(app):
    @app.workflow
    async def parent() -> str:
        page = await large.mirror.options(id="child")(text(1))
        await go.receive()
        return page

    async with app.worker(cache=0) as client:
        await reaches(run := await client.start(parent), "child_closed")
        await client.get("child").delete()
        await run.signal(go)
        assert await run.result() == text(1)[::-1]


async def test_cron_and_schedules_pass_on_large_arguments_and_last_results(timeless):
    seen = []

    @timeless.activity
    async def note(page: str) -> None:
        seen.append(page)

    @timeless.workflow
    async def grow(page: str) -> str:
        await note(page := (durabbit.last_result(str) if durabbit.has_last_result() else page) + page[0])
        return page

    expected = [text(1) + text(1)[0] * count for count in (1, 2, 3)]
    async with environment(timeless) as env:
        run = await env.start(grow.options(cron="@every 60s"), text(1))
        await env.advance(180)
        await run.cancel()
        assert seen == expected
        seen.clear()
        schedule = await env.schedule("grow", grow.bind(text(1)), every=60)
        for _ in range(3):
            await env.advance(60)
            async for each in env.list(status="completed"):
                await env.get(each.id).delete()
        assert seen == expected
        [stored_schedule] = await env._connection_.store.schedules(timeless.name, "", 1)
        assert len(stored_schedule.body) < SMALL
        await schedule.delete()


async def test_a_machine_carries_large_data_through_commands_and_a_revival(timeless):
    @timeless.activity
    async def append(data: str) -> str:
        return data + (durabbit.activity_info().payload or "")

    pad = timeless.machine("pad", data=str)
    pad.state("open", initial=True, actions=[append])
    pad.transition("open", "open", command="add", payload=str)
    async with environment(timeless) as env:
        process = await env.start(pad.options(id="pad"), text(1))
        await process.command("add", text(2))
        await process.terminate()
        await process.proceed()
        await process.command("add", text(3))
        assert (await process.snapshot()).data == text(1) + text(2) + text(3)


@on_postgresql
async def test_a_start_that_is_cancelled_before_its_value_is_written_cannot_be_committed(
    app, stack, monkeypatch
):
    async def cancelled(*args):
        raise asyncio.CancelledError

    monkeypatch.setattr("durabbit_adapters.postgres.large_values.keep", cancelled)
    theirs = await asyncpg.connect(stack.store)
    async with app.connect() as client:
        async with theirs.transaction():
            with pytest.raises(asyncio.CancelledError):
                await client.within(theirs).start(desk, [text(1)])
        await theirs.close()
        assert [each async for each in client.list()] == []


# Replay and resets


@pytest.fixture
def careless(app):
    """A workflow whose large arguments come from outside. Its call fails while `outside` says so."""
    outside = {"entries": {"a": text(1), "b": text(2)}, "fails": False}

    @app.activity(retry=None)
    async def count(entries: dict[str, str]) -> int:
        if outside["fails"]:
            await asyncio.Event().wait()
        return sum(map(len, entries.values()))

    @app.workflow
    async def counting() -> int:
        total = await count(outside["entries"])
        await go.receive()
        return total

    return counting, outside


@on_sqlite
async def test_a_replay_finds_a_change_in_arguments_that_are_gone_and_minds_no_order(app, careless, stack):
    counting, outside = careless
    async with app.worker(cache=0) as client:
        await reaches(run := await client.start(counting), "activity_completed")
        assert await stored(stack) == []
        history = await run.history()
        outside["entries"] = {"b": text(2), "a": text(1)}
        await replay(app, history)
        outside["entries"] = {"a": text(1), "b": text(2)[:-1] + "?"}
        with pytest.raises(durabbit.NondeterminismError, match="no longer stored"):
            await replay(app, history)
        await run.signal(go)
        assert "differ on replay" in (await becomes(run, "stalled")).error


async def _is_fed(run):
    return any(each.kind == "signal_received" and each.seen for each in await run.history())


async def test_a_reset_computes_the_arguments_of_a_call_again_and_is_refused_if_they_differ(
    app, careless, stack
):
    counting, outside = careless
    entries, outside["fails"] = outside["entries"], True
    async with app.worker() as client:
        await pending(run := await client.start(counting.options(id="r")), "running")
        await run.signal(add, text(3))
        await eventually(lambda: _is_fed(run))
        await run.terminate()
        await no_task_is_left(stack)
        assert await stored(stack) == [1]
    source, outside["fails"], outside["entries"] = run._run_id_, False, {"a": text(1), "b": text(4)}
    async with app.worker(build="another") as client:
        with pytest.raises(durabbit.NondeterminismError, match=r"was not reset.*large arguments"):
            await client.get("r").reset()
    async with app.connect() as client:  # With no worker to ask, the run stalls before it does anything.
        await client.get("r").reset()
        await client.get("r", run_id=source).delete()
    async with app.worker(build="another") as client:
        assert "large arguments" in (await becomes(client.get("r"), "stalled")).error
    outside["entries"] = entries
    async with app.worker(build="third") as client:
        await (run := client.get("r")).signal(go)
        assert await run.result() == 2 * SIZE


@on_sqlite
async def test_a_reset_joins_its_open_child_by_the_arguments_that_it_computes(app):
    @app.workflow
    async def parent() -> list[str]:
        return await desk.options(id="child", on_parent_close="abandon")([text(1)])

    async with app.worker() as client:
        await reaches(run := await client.start(parent), "child_started")
        await run.terminate()
        await run.reset()
        await reaches(run, "child_started", 2)
        await client.get("child").signal(go)
        assert await run.result() == [text(1)]


# Damage


def bomb():
    compressor = zlib.compressobj(1)
    return b"".join([*(compressor.compress(bytes(2**20)) for _ in range(64)), compressor.flush()])


@on_sqlite
@pytest.mark.parametrize(
    ("body", "told"),
    [
        (lambda: None, "is missing"),
        (lambda: b"noise", "is damaged"),
        (lambda: zlib.compress(json.dumps([text(9)]).encode()), "is damaged"),
        (bomb, "would expand past its size"),
    ],
    ids=["missing", "noise", "swapped", "bomb"],
)
async def test_a_damaged_value_stalls_its_own_run_and_is_not_expanded(app, stack, body, told):
    async with app.connect() as client:
        broken, sound = [await client.start(desk.with_signal(go), [text(1)]) for _ in range(2)]
        change = f"UPDATE durabbit.large_values SET body = x'{body().hex()}'" if body() else None
        await database_at(stack.store).query(
            f"{change or 'DELETE FROM durabbit.large_values'} WHERE owner = '{broken._run_id_}'"
        )
        tracemalloc.start()
        try:
            with pytest.raises(durabbit.UnreadableData, match=told):
                await broken.history()
            assert tracemalloc.get_traced_memory()[1] < 30 * SIZE
        finally:
            tracemalloc.stop()
        async with app.worker():
            assert await sound.result() == [text(1)]
            assert told in (await becomes(broken, "stalled")).error


@on_sqlite
async def test_a_call_whose_value_is_missing_waits_uncharged_until_it_is_restored(app, stack):
    @app.workflow
    async def remote() -> int:
        return await large.measure.options(queue="back")(text(1))

    database = database_at(stack.store)
    async with app.worker(queues=["default"]) as client:
        await pending(run := await client.start(remote), "queued")
        await database.query("UPDATE durabbit.large_values SET digest = 'x' || digest")
        async with app.worker(queues=["back"], lease=1):
            activity = await pending(run, "retrying")
            assert activity.attempt == 1 and "is missing" in activity.last_error
            await database.query("UPDATE durabbit.large_values SET digest = substr(digest, 2)")
            assert await run.result() == SIZE


@on_sqlite
async def test_a_value_past_the_readers_limit_is_refused_unread(app, stack):
    strict = durabbit.App(app.name, store=stack.store, max_payload=SIZE // 2)
    async with app.worker() as client, strict.connect() as reader:
        await client.run(large.echo.options(id="echo"), text(1))
        reads = reads_of(reader)
        with pytest.raises(durabbit.UnreadableData, match="max_payload is 50,000"):
            await reader.get("echo").result()
        assert not reads


async def test_a_childs_start_may_end_while_its_closed_parent_compares_its_arguments(
    app, monkeypatch, caplog
):
    async def compare_in_turn(*arguments):
        """The child's own task comes first, and ends before the parent's closing goes on."""
        comparisons.append(arguments)
        if len(comparisons) == 1:
            await eventually(lambda: len(comparisons) > 1)
        else:
            await eventually(lambda: has_tasks(1))
        return await compare(*arguments)

    async def has_tasks(count):
        return len(await client._connection_.store.tasks((await run._locate_()).run_id)) == count

    @app.workflow
    async def reader(book: str) -> None:
        await go.receive()

    @app.workflow
    async def lender() -> None:
        await reader.options(id="reader")(text(1))

    comparisons, compare = [], taken_ids._is_same_request
    async with app.worker() as client:
        await client.start(reader.options(id="reader"), text(1))
        monkeypatch.setattr(taken_ids, "_is_same_request", compare_in_turn)
        run = await client.start(lender)
        await eventually(lambda: comparisons)
        await run.terminate()
        await eventually(lambda: has_tasks(0))
    assert len(comparisons) == 2
    assert "background task failed" not in caplog.text
