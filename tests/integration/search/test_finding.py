"""Finding and counting real runs. `tests/adapters/test_searches.py` tries the filters together."""

import asyncio
import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any

import msgspec
import pydantic
import pytest
import tenacity

import durabbit
from durabbit.client.search import filters, listing
from durabbit.client.search.filters import RunFilter
from durabbit.connection.encryption import places
from durabbit.history import events as ev
from durabbit.history.failures import Failure
from durabbit.history.payloads import UNLIMITED, Codec
from tests.support.waiting import becomes, eventually, reaches

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
go = durabbit.Signal("go")


class Ärger(Exception):
    pass


async def ids(client, **wanted):
    found = [info.id async for info in client.list(**wanted)]
    count = await client.count(**wanted)
    assert (count, count.exact) == (len(found), True)
    return found


@pytest.mark.parametrize("keys", [None, [durabbit.new_key()]], ids=["plain", "encrypted"])
async def test_a_failure_is_found_by_its_error_until_it_is_reset_or_started_again(stack, keys):
    app, broken = stack.app(keys=keys), {"reset", "again", "left"}

    @app.activity(retry=None)
    async def check(id: str) -> None:
        if id in broken:
            raise OSError

    @app.workflow
    async def order(id: str) -> None:
        if id == "odd":
            raise Ärger('"failure":{"type":"KeyError"' * 300)
        await check(id)

    async with app.worker() as client:
        for id in ("reset", "again", "left", "odd"):
            await becomes(await client.start(order.options(id=id, labels={"k": "v"}), id), "failed")
        assert await ids(client, error_type=durabbit.ActivityFailed) == ["left", "again", "reset"]
        assert (
            await ids(client, error_type=" Ärger ") == ["odd"]
            and await ids(client, error_type=KeyError) == []
        )
        broken.clear()
        await (await client.get("reset").reset()).result()
        await client.run(order.options(id="again", if_closed="restart"), "again")
        assert (
            await ids(client, status="failed")
            == await ids(client, status="failed", labels={"k": "v"})
            == ["odd", "left"]
        )
        assert await ids(client, error_type="ActivityFailed") == ["left"]
        for id in ("reset", "again"):
            new, old = [info async for info in client.list(id_prefix=id.upper())]
            assert (new.superseded, old.superseded, old.status) == (False, True, "failed")
            assert await ids(client, run_id=old.run_id.upper()) == [id]
        seen = await client.overview()
        assert (seen.all.total.count, seen.all.statuses["failed"].count) == (6, 2)
        assert sum(each.failed.count for each in seen.intervals) == 2
        assert {(each.error_type, each.latest.id, each.runs.count) for each in seen.causes} == {
            ("OSError", "left", 1),
            ("Ärger", "odd", 1),
        }


CAUSES = {
    "ConnectionError in charge": {"plain", "child", "batch", "chunks", "children", "parts", "group", "alone"},
    "ConnectionError in workflow code": {"own"},
    "KeyError in charge": {"bug"},
    "Ärger in charge": {"declared", "declared chunks"},
    "BatchFailed in charge": {"mixed"},
    "ValueError in workflow code": {"wrapped"},
}


@pytest.mark.parametrize("keys", [None, [durabbit.new_key()]], ids=["plain", "encrypted"])
async def test_the_cause_is_the_innermost_error_with_its_activity(embedded, keys):
    app = embedded.app(keys=keys)

    @app.activity(retry=None, raises=(Ärger,))
    async def charge(error: str) -> None:
        raise {"down": ConnectionError, "bug": KeyError, "declared": Ärger}[error]("card 4242")

    @app.workflow
    async def order(how: str) -> None:
        match how:
            case "plain" | "bug" | "declared":
                await charge("down" if how == "plain" else how)
            case "child":
                await order("plain")
            case "batch" | "mixed":
                await durabbit.batch(charge, ["down", "down" if how == "batch" else "bug"])
            case "chunks" | "declared chunks":
                await durabbit.batch(charge, ["down" if how == "chunks" else "declared"] * 2, chunk=2)
            case "children":
                await durabbit.batch(order, ["child", "batch"])
            case "parts":
                await durabbit.batch(order, ["plain", "child"], per_child=1)
            case "group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(order("group of one"))
            case "group of one":
                await asyncio.gather(charge("down"))
            case "wrapped":
                try:
                    await charge("down")
                except durabbit.ActivityFailed as error:
                    raise ValueError(str(error)) from error
        raise ConnectionError

    ours, hows = {"k": "v"}, set().union(*CAUSES.values())
    async with app.worker() as client:
        runs = [await client.start(order.options(id=how, labels=ours), how) for how in hows - {"alone"}]
        for run in [*runs, await client.start(charge.options(id="alone"), "down")]:
            await becomes(run, "failed")

    async with embedded.app().connect() as keyless:

        async def found(**wanted):
            return hows.intersection(await ids(keyless, **wanted))

        assert {cause: await found(cause=cause) for cause in CAUSES} == CAUSES
        outage = CAUSES["ConnectionError in charge"]
        assert await found(cause=" requests.connectionerror  IN Charge") == outage
        assert await found(error_type=ConnectionError) == outage | {"own"}
        assert await found(error_type="builtins.CONNECTIONERROR", labels=ours) == outage - {"alone"} | {"own"}
        assert await found(error_type=durabbit.ActivityFailed) == {"plain", "bug"}
        first, *others = (await keyless.overview(workflow=order)).causes
        assert (first.error_type, first.activity) == ("ConnectionError", "charge")
        assert {each.runs.filter.cause for each in (first, *others)} == {*CAUSES}


def test_a_failure_of_the_first_release_keeps_its_cause_when_it_is_encrypted():
    message = "activity 'charge' failed after 1 attempt: OSError: card 4242"
    body = ev.encode(ev.RunFailed(at=NOON, failure=Failure("ActivityFailed", message)))
    cover = ev.encode(places.ARRIVAL.cover(body))
    assert cover.endswith(b'"cause":"OSError in charge","failure":{"type":"ActivityFailed"}}')


async def test_runs_are_found_by_what_holds_them_up(app):
    @app.activity(retry=tenacity.AsyncRetrying(wait=tenacity.wait_fixed(3600)))
    async def flaky() -> None:
        raise OSError

    @app.activity(queue="unserved")
    async def far() -> None: ...

    @app.activity(per=lambda tenant: tenant)
    async def mail(tenant: str) -> None:
        await asyncio.Event().wait()

    @app.activity
    async def call() -> None: ...

    @app.workflow
    async def wait(how: str) -> None:
        if how in ("holder", "waiter"):
            async with durabbit.lock("door"):
                await go.receive()
        elif how in ("acme", "other"):
            await mail(how)
        else:
            await asyncio.gather(*({"flaky": flaky, "far": far, "call": call}[how]() for _ in range(3)))

    async with app.worker(queues=["default"], grace=0) as client:
        await client.throttle(mail, "acme", limit=0)
        await client.throttle(call, limit=0)
        await reaches(await client.start(wait.options(id="holder"), "holder"), "lock_acquired")
        for how in ("waiter", "flaky", "far", "acme", "other", "call"):
            await client.start(wait.options(id=how, labels={"how": how}), how)
        await client.start(wait.options(id="orphan", queue="unserved"), "call")
        expected = {
            "failing_activity": {"flaky"},
            "No worker": {"far", "orphan"},
            "throttle": {"acme", "call"},
            durabbit.HeldBy.LOCK: {"waiter"},
        }

        async def all_are_held():
            return {why: {e.id async for e in client.list(held_by=why)} for why in expected} == expected

        await eventually(all_are_held)
        assert await ids(client, held_by="throttle", labels={"how": "acme"}) == ["acme"]
        far_away = (await client.get("far").describe()).run_id
        assert await ids(client, held_by="no_worker", run_id=far_away) == ["far"]
        assert await ids(client, held_by="throttle", run_id=far_away) == []
        wanted = RunFilter(held_by=durabbit.HeldBy.NO_WORKER)
        first = await listing.page(client._connection_, wanted, 1)
        second = await listing.page(client._connection_, wanted, 1, first.cursor)
        assert [run.id for run in first.runs + second.runs] == ["orphan", "far"] and not second.cursor
        await client.get("flaky").terminate()
        assert await ids(client, held_by="failing_activity") == []


async def test_times_go_by_the_environments_clock_and_by_when_a_run_started(timeless):
    @timeless.workflow
    async def nap(hours: int) -> None:
        await asyncio.sleep(3600 * hours)

    async with durabbit.testing.environment(timeless, now=NOON) as env:
        await env.start(nap.options(id="long"), 50)
        await env.advance(timedelta(days=1))
        await env.start(nap.options(id="short", timeout=3600), 2)
        await env.advance(timedelta(days=2))
        assert await ids(env, since=NOON, until=NOON) == ["long"]
        assert await ids(env, since="2 Days ago") == await ids(env, since=timedelta(days=2)) == ["short"]
        assert await ids(env, closed_since=date(2026, 2, 1)) == ["long", "short"]
        assert await ids(env, closed_until="2026-03-02 13:00Z") == ["short"]
        assert await ids(env, since=datetime.min.replace(tzinfo=UTC)) == ["short", "long"]
        await env.get("short").reset()
        assert await ids(env, since="1m") == ["short"] and await ids(env, status="timed out") == []
        week = await env.overview(since="7d ago")
        assert [
            sum(e.started.count for e in week.intervals),
            sum(e.completed.count for e in week.intervals),
        ] == [3, 1]


async def test_bulk_jobs_show_only_when_they_are_named(timeless):
    @timeless.workflow
    async def idle() -> None:
        await go.receive()

    async with durabbit.testing.environment(timeless) as env:
        await env.start(idle.options(id="a"))
        await (await env.bulk(durabbit.BulkAction.terminate(), everything=True, id="a-job")).wait()
        assert await ids(env) == await ids(env, id_prefix="a") == await ids(env, closed_since="1h") == ["a"]
        assert [*(await env.overview()).workflows] == ["idle"]
        assert await env.count(workflow="durabbit.bulk") == 1


async def test_the_blocking_client_counts_and_a_count_is_an_int(embedded):
    app = embedded.app()

    @app.activity
    async def echo(number: int) -> int:
        return number

    def use():
        with app.connect_sync() as client:
            client.start(echo.options(id="Order-1"), 1)
            count = client.count(id_contains="DER")
            assert (count, count.exact, f"{count}", json.dumps(count), count + 1) == (1, True, "1", "1", 2)
            assert client.overview(workflow=echo).all.statuses[durabbit.Status.RUNNING].count == 1

    await asyncio.to_thread(use)


@dataclass
class Tally:
    open: int
    more: Any


class Report(pydantic.BaseModel):
    open: int | None


@pytest.mark.parametrize("exact", [True, False])
def test_a_count_goes_into_a_payload_as_the_number_that_it_is(exact):
    def sent(annotation, value):
        codec = Codec(annotation, "it")
        return codec.decode(codec.encode(value, UNLIMITED), UNLIMITED)

    count = durabbit.Count(7, exact)
    for annotation in (int, Any, int | None, int | str, float):
        assert repr(sent(annotation, count)) == ("7.0" if annotation is float else "7")
    assert sent(dict[str, int], {"a": count}) == sent(Any, {"a": count}) == {"a": 7}
    assert sent(Tally, Tally(count, count)) == Tally(7, 7) and sent(Report, Report(open=count)).open == 7
    assert sent(durabbit.Count, count).text == sent(list[durabbit.Count], [count])[0].text == count.text


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"id_prefix": ""}, "id_prefix must be text"),
        ({"id_contains": "a\0"}, "no control characters"),
        ({"id_prefix": "x" * 1001}, "longer than 1000"),
        ({"run_id": 7}, "must be a string"),
        ({"error_type": int}, "must be a string"),
        ({"cause": "KeyError"}, "like 'TimeoutError in charge'"),
        ({"held_by": "weather"}, "one of 'failing_activity'"),
        ({"since": datetime(2026, 3, 1)}, "must have a time zone"),
        ({"until": 1772366400}, "must be a datetime"),
        ({"since": timedelta(hours=-1)}, "how long ago"),
        ({"since": "1" * 10**6}, "must be a datetime"),
        ({"closed_since": "today", "closed_until": "3d ago"}, "is before closed_since"),
        ({"label": {"a": "b"}}, "no filter 'label'.*'labels'"),
    ],
)
def test_a_bad_filter_is_refused(wanted, cause):
    with pytest.raises(durabbit.ConfigurationError, match=cause):
        filters.checked(wanted)


def test_a_form_is_read_as_people_type_it_and_a_filter_survives_text_and_json():
    typed = {
        "status": " Timed-Out\r\n",
        "labels": ' city = Oslo, "note=a, b",',
        "since": "1 March 2026",
        "until": " ",
    }
    wanted = filters.read(typed | {"held_by": "NO WORKER", "page": "2"}, zone=UTC)
    assert wanted.keywords() == {
        "status": "timed_out",
        "labels": {"city": "Oslo", "note": "a, b"},
        "since": NOON.replace(hour=0),
        "held_by": "no_worker",
    }
    assert msgspec.json.decode(msgspec.json.encode(wanted), type=RunFilter) == wanted
    for each in wanted, RunFilter(until=NOON):
        assert filters.read(each.typed()).keywords() == each.keywords()
    assert wanted and not filters.read({"workflow": " ", "labels": ","})


@pytest.mark.parametrize("cursor", ["", "start~x~a", "id~1e99~a", "start~nan~a", "start~1~\0", "run_id~0~a"])
async def test_a_page_that_no_list_gave_is_refused(timeless, cursor):
    async with durabbit.testing.environment(timeless) as env:
        with pytest.raises(durabbit.ConfigurationError, match="Begin at the first page"):
            await listing.page(env._connection_, RunFilter(), 9, cursor)
