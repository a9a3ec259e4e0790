"""The dashboard's forms for one run. The dashboard has none of the app's code."""

import asyncio
import contextlib
import html
import re
import sqlite3
from datetime import date
from decimal import Decimal

import pytest

import durabbit
from durabbit.dashboard import Dashboard, messages
from durabbit.dashboard.numbers import number
from tests.integration.steering import desk
from tests.support.visiting import Visitor
from tests.support.waiting import becomes, kinds, reaches

DECISION = {"as": "fields", "name": "decide", "value.by": " Zoë ", "value.amount": "1 200,50"}
DECISION |= {"value.verdict": '"yes"'}


@pytest.fixture
async def visitor(env):
    async with Visitor(Dashboard(env, allow_anonymous=True)) as visitor:
        yield visitor


@pytest.mark.parametrize(
    ("typed", "whole", "meant"),
    [
        *(
            (each, True, "1200")
            for each in (" +1200 ", "1,200", "1 200", "1_200", "1'200", "1200.0", "1.2E3")
        ),
        *((each, False, "1200.5") for each in ("1,200.5", "1.200,5", "1\u00a0200,50", "1200,5")),
        ("1.200", False, "1.2"),
        ("0,125", False, "0.125"),
        ("1.200.000", True, "1200000"),
        ("\u22125", True, "-5"),
        ("1,200", False, "two ways"),
        ("1.200", True, "two ways"),
        ("1.5", True, "not a whole number"),
        *((each, False, "not a number") for each in ("nan", "1,2,3", "12 34", "1,200,5", "$5", "9" * 500)),
    ],
)
def test_numbers_are_read_as_people_type_them_or_refused(typed, whole, meant):
    if meant[-1].isdigit():
        assert number(typed, whole=whole) == Decimal(meant)
    else:
        with pytest.raises(ValueError, match=meant):
            number(typed, whole=whole)


async def test_fields_become_the_value_and_each_wrong_one_is_marked(env, start, visitor):
    run, url = await start(desk.review, "r", 10), "run?id=r&act=signal"
    wrong = {
        "value.amount": "1,200",
        "value.until": "01/02/2026",
        "value.ship_to.floor": "3",
        "value.tags": "a",
    }
    page = await visitor.submit(url, **DECISION | wrong)
    assert re.search(
        "4 fields.*“amount” can be read in two ways.*month first.*“city” is needed.*not JSON", page.text
    )
    assert page.source.count("aria-invalid") == 4 and 'value="01/02/2026"' in page.source
    page = await visitor.submit(url, **DECISION | {"value.tags": "[1]"})
    assert page.status == 400 and "$.tags[0]" in page.alert and 'name="unchecked"' in page.source
    assert "past or ahead" in (await visitor.submit(url, **DECISION | {"value.remind": "2h"})).alert
    assert "signal_received" not in await kinds(run)

    await run.signal(desk.later.archive, 1)
    await visitor.submit(url, **DECISION, **{"value.until": "1 March 1965", "value.urgency": "2"})
    decision, _ = await run.result()
    given = {"by": "Zoë", "amount": "1200.50", "until": str(date(1965, 3, 1)), "urgency": 2, "ship_to": None}
    assert given.items() < decision.items()


async def test_a_doubtful_name_is_refused_until_its_sender_insists(start, visitor):
    for workflow, *args in (desk.review, 10), (desk.inventive,):
        run = await start(workflow, workflow.name, *args)
        page = await visitor.submit(url := f"run?id={run.id}&act=signal", name="reply-1", value="2")
        assert page.status == 400 and "'reply-1'" in page.alert and 'value="reply-1"' in page.source
        assert "signal_received" not in await kinds(run)
        assert "was sent" in (await visitor.submit(url, name="reply-1", value="2", unchecked="yes")).text
        assert "signal_received" in await kinds(run)


async def test_json_with_a_mistyped_key_is_refused_in_every_form(env, start, visitor):
    await start(desk.review, "r", 10)
    page = await visitor.submit(
        "run?id=r&act=update", name="refund", value='{"amountInCents": 3, "isFinal": true}'
    )
    assert "Did you mean 'is_final'" in page.alert and "update_ended" not in await kinds(env.get("r"))

    typed = '{"city": "Oslo", "flor": 2}'
    page = await visitor.submit("start?workflow=inspect_ticket&as=json", **{"argument.ticket": typed})
    assert "Did you mean 'floor'" in page.alert and "flor" in page.source

    await start(desk.ticket, "t", desk.Address("Oslo"))
    await (process := env.get("t", desk.ticket)).set_state("open")
    links = html.unescape((await visitor.open("run?id=t")).source)
    url = re.search(r'href="([^"]*name=move[^"]*)"', links)[1]
    page = await visitor.submit(url, name="move", value=typed)
    assert "Did you mean 'floor'" in page.alert and "unchecked" in page.source
    assert (await process.snapshot()).state == "open"
    await visitor.submit(url, name="move", value=typed, unchecked="yes")
    assert (await process.snapshot()).state == "new"


async def test_with_no_worker_the_page_says_so_and_an_update_is_answered_later(embedded, monkeypatch):
    monkeypatch.setattr(messages, "ANSWER_SECONDS", 0.05)
    app = embedded.app(desk.app)
    async with embedded.app().connect() as bare, Visitor(Dashboard(bare, allow_anonymous=True)) as visitor:
        page = await visitor.open("start?workflow=review")
        assert "No worker has published its parameters" in page.text
        await visitor.submit("start?workflow=review", id="r", **{"argument.*args": "[10]"})
        assert "nothing can be checked" in (await visitor.open("run?id=r&act=signal")).text
        async with app.worker():
            await reaches(bare.get("r"), "timer_started")
        assert "Signal decide" in (await visitor.open("run?id=r")).part("waits")
        page = await visitor.open("run?id=r&act=update&name=refund")
        assert "No worker has answered for this run" in page.text and "amountInCents" in page.text
        refused = await visitor.submit("start?workflow=review&as=json", **{"argument.budget": '"ten"'})
        assert "Expected `int`" in refused.alert

        fields = {"csrf": await visitor.token(), "as": "fields", "name": "refund", "value.amountInCents": "3"}
        waiting = await visitor.post("run?id=r&act=update", data=fields)
        assert "The update has no answer yet" in waiting.text
        async with app.worker():
            await reaches(bare.get("r"), "update_ended")
        assert "was carried out Dismiss result 7" in (await visitor.open(waiting.url)).part("reply")


async def test_a_start_makes_one_run_and_replaces_none(env, visitor):
    url, fields = "start?workflow=call_partner", {"id": " a ", "once": "1"}
    pages = await asyncio.gather(visitor.submit(url, **fields), visitor.submit(url, **fields))
    await becomes(env.get("a"), "completed")
    pages.append(await visitor.submit(url, **fields))
    assert all("The run was started" in page.text for page in pages)

    first = (await env.get("a").describe()).run_id
    page = await visitor.submit(url, id="a", once="2", labels="plan=pro")
    assert "is completed" in page.alert and 'value="plan=pro"' in page.source and first in page.source
    for _ in range(2):
        await visitor.submit(url, id="a", once="3", after=first)
        await becomes(env.get("a"), "completed")
    assert len([each async for each in env.list()]) == 2

    await visitor.submit("start?workflow=holder", id="h", **{"argument.*names": '["x", "y"]'})
    await env.advance(0)
    info = await env.get("h").describe()
    assert [each.name for each in info.locks] == ["x", "y"]
    assert "is running" in (await visitor.submit(url, id="h", after=info.run_id)).alert
    assert not (await env.get("h").describe()).cancel_requested
    assert "Did you mean 'review'" in (await visitor.open("start?workflow=Review")).alert


async def test_only_the_labels_that_were_edited_change(start, visitor):
    run = await start(desk.racing, "r")
    await run.label(kept="a, b", gone="1", meanwhile="new")
    was = '"kept=a, b"\r\ngone=1\r\nmeanwhile=old'
    page = await visitor.submit("run?id=r&act=label", was=was, labels="kept")
    assert "key=value" in page.alert and "meanwhile=old" in page.source
    await visitor.submit("run?id=r&act=label", was=was, labels=was.replace("gone=1", "\r\n added = 2 "))
    assert (await run.describe()).labels == {"kept": "a, b", "added": "2", "meanwhile": "new"}


async def test_an_old_page_does_not_move_another_process_with_the_id(env, start, visitor):
    old = await (await start(desk.ticket, "t", desk.Address("Oslo"))).describe()
    await env.get("t").terminate()
    await env.start(desk.ticket.options(id="t", if_closed="restart"), desk.Address("Rome"))
    page = await visitor.submit(f"run?id=t&run_id={old.run_id}&act=set_state", state="closed")
    assert page.status == 409 and (await env.get("t", desk.ticket).snapshot()).state == "new"


async def test_a_stuck_child_shows_though_its_start_is_far_back(env, start, visitor):
    await start(desk.family, "p", ["wait"] * 22 + ["bug", "done"], 510)
    await env.advance(2)
    page = await visitor.open("run?id=p")
    assert "Only the latest 1,000 events" in page.text
    assert "Child child p-22 It is stalled. 22 other children" in page.part("waits")
    assert page.part("children").startswith(
        "Children 24 22 running 1 stalled 1 completed Held up: 1 stalled."
    )
    assert "In its child 'p-22'" in page.part("findings")


async def test_the_worst_of_many_like_activities_speaks_for_them(env, start, visitor):
    await start(desk.crowd, "r")
    await env.advance(3 * 3600 + 60)
    waits = (await visitor.open("run?id=r")).part("waits")
    assert "and 5 like it Attempt 4 failed. ConnectionError: the oldest" in waits


@pytest.mark.parametrize("has_key", [False, True])
async def test_a_run_whose_rows_were_tampered_with_gets_a_page_that_says_so(embedded, has_key):
    keys = [durabbit.new_key()]
    async with embedded.app(desk.app, keys=keys).worker() as client:
        for id in "cancel", "swapped", "start", "outcome":
            await reaches(await client.start(desk.review.options(id=id), 10), "timer_started")
    async with embedded.app(keys=keys).connect() as client:
        await asyncio.gather(client.get("cancel").cancel(), client.get("outcome").terminate())
    with contextlib.closing(sqlite3.connect(embedded.store.removeprefix("sqlite:///"))) as store, store:
        start = "(SELECT body FROM durabbit_events e WHERE e.run_id = durabbit_runs.run_id AND seq = 0)"
        store.execute("UPDATE durabbit_runs SET cancel = substr(cancel, 1, 60) WHERE id = 'cancel'")
        store.execute(f"UPDATE durabbit_runs SET cancel = {start} WHERE id = 'swapped'")
        store.execute("UPDATE durabbit_runs SET outcome = x'00' WHERE id = 'outcome'")
        store.execute(
            "DELETE FROM durabbit_events WHERE run_id = (SELECT run_id FROM durabbit_runs WHERE id = ?)",
            ["start"],
        )
    async with (
        embedded.app(keys=keys if has_key else []).connect() as client,
        Visitor(Dashboard(client, allow_anonymous=True)) as visitor,
    ):
        assert len((await visitor.open("")).rows) == 4
        for id in "cancel", "swapped", "start", "outcome":
            assert "cannot be read" in (await visitor.open(f"run?id={id}")).part("unreadable"), id
        assert "Terminate the run" in (await visitor.open("run?id=swapped&act=terminate")).text
        assert "was terminated" in (await visitor.submit("run?id=swapped&act=terminate")).text
