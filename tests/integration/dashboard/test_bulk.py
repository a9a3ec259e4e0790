import html
import re

import durabbit
from durabbit.client.bulk import actions
from durabbit.dashboard import Dashboard, bulk_form
from durabbit.dashboard.pages import bulk, jobs
from tests.integration.dashboard import shop
from tests.support.visiting import Page, Visitor
from tests.support.waiting import becomes, kinds


async def press(visitor, page, step, **typed):
    """Send the form of a dry run as a browser would."""
    fields = {}
    for name, value in re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.source):
        fields.setdefault(name, []).append(html.unescape(value))
    address = html.unescape(re.search(r'method="post" action="([^"]*)"', page.source)[1])
    return Page(await visitor.post(address, data=fields | typed | {"step": step}))


async def finished(env):
    """The latest job, once it has closed."""
    return await env.get_bulk_job((await anext(env.bulk_jobs())).id).wait()


async def test_a_misspelt_filter_does_not_widen_the_choice(visitor):
    for address, meant in [
        ("bulk?act=terminate&status=running&label=a%3Db", "labels"),
        ("?stauts=failed", "status"),
        ("?Id-Prefix=a", "id_prefix"),
        ("overview?workflows=a", "workflow"),
    ]:
        page = await visitor.open(address)
        assert page.status == 400 and f"Did you mean '{meant}'?" in page.text


async def test_an_empty_filter_needs_its_word_and_spares_what_starts_after_the_dry_run(env, start, visitor):
    seen = await start(shop.sleeper, "seen")
    page = await visitor.open("bulk?act=terminate&status=+&utm_source=mail")
    of_today = await visitor.open("bulk?act=pause&until=tomorrow")
    assert "1 running" in page.part("accepted")
    await env.advance(1)
    unseen = await start(shop.sleeper, "unseen")
    assert "1 would be paused" in (await press(visitor, of_today, "try")).part("dry-run")
    refused = await press(visitor, page, "start", word="yes", reason="a bad night")
    assert "type “all”" in refused.alert and 'value="a bad night"' in refused.source
    assert [each async for each in env.bulk_jobs()] == []
    await press(visitor, refused, "start", word=" ALL ", reason="a bad night")
    assert (await finished(env)).total == 1
    assert ((await seen.describe()).reason, (await unseen.describe()).status) == ("a bad night", "running")


async def test_no_job_starts_with_what_the_dry_run_has_not_tried(env, start, visitor):
    run = await start(shop.listener, "r")
    page = await visitor.open("bulk?act=signal&workflow=listener")
    assert "Start the job" not in page.text
    page = await press(visitor, page, "try", name="note", value="ada")
    assert "not JSON" in page.alert and "Start the job" not in page.text
    assert "Did you mean 'note'" in (await press(visitor, page, "try", name="nte")).part("refusals")
    assert "1 would be signalled" in (await press(visitor, page, "try", name="nte", unchecked="on")).text
    page = await press(visitor, page, "try", name="note", value='"ada"')
    assert "1 would be signalled" in page.part("dry-run")
    page = await press(visitor, page, "start", name="note", value='"bob"')
    assert "Nothing was started yet" in page.alert
    for pace in "fast", "0", "-1", "nan", "1,000":
        page = await press(visitor, page, "start", name="note", value='"bob"', rate=pace)
        assert page.status == 400 and f'name="rate" value="{pace}"' in page.source
    assert "signal_received" not in await kinds(run)
    await press(visitor, page, "start", name="note", value='"bob"', rate=" 50 ")
    assert (await finished(env)).rate == 50 and await run.result() == "bob"


async def test_labels_are_set_and_removed(env, start, visitor):
    run = await start(shop.sleeper, "r", labels={"old": "1", "kept": "2"})
    page = await visitor.open("bulk?act=label&workflow=sleeper")
    assert "both set and removed" in (await press(visitor, page, "try", set="a=1", remove="a")).alert
    typed = {"set": " stage = held, ", "remove": " old ,"}
    job = await press(visitor, await press(visitor, page, "try", **typed), "start", **typed)
    assert re.search(r"until: [\d-]+ [\d:]+ UTC", job.part("facts"))
    assert "no old" in job.part("facts") and (await finished(env)).done == 1
    assert (await run.describe()).labels == {"kept": "2", "stage": "held"}


def test_every_action_is_offered():
    assert bulk_form.OFFERS.keys() == actions.DONE.keys()


async def test_ticks_name_runs_and_not_ids(env, start, visitor):
    ids = "a b", '"\u202e&amp;', "gone"
    old = [await (await start(shop.reader, id, "/absent")).describe() for id in ids]
    await env.get("gone").delete()
    page = await visitor.open("bulk?act=delete&scope=ticked" + "".join(f"&run={each.run_id}" for each in old))
    assert "2 would be deleted 1 would be refused" in page.part("dry-run")
    await start(shop.sleeper, "a b", if_closed="restart")
    await press(visitor, page, "start")
    assert (await finished(env)).done == 2
    assert [info.workflow async for info in env.list()] == ["sleeper"]
    assert "No run is ticked" in (await visitor.open("bulk?act=delete&scope=ticked&workflow=sleeper")).alert
    assert "Did you mean 'delete'" in (await visitor.open("bulk?act=delet")).alert
    assert "nothing to do" in (await visitor.open("bulk?act=accept&workflow=sleeper")).text


async def test_a_dry_run_says_how_many_it_has_tried_and_refusals_come_in_pages(
    env, start, visitor, monkeypatch
):
    monkeypatch.setattr(bulk, "TRIED", 2)
    monkeypatch.setattr(jobs, "PAGE", 2)
    for id in "abc":
        await start(shop.sleeper, id)
    page = await visitor.open("bulk?act=reset&workflow=sleeper")
    assert "2 would be refused 1 not tried here" in page.part("dry-run")
    assert "nothing to do" in (await press(visitor, page, "try_all")).text
    await press(visitor, page, "start")
    first = await visitor.open(f"job?id={(await finished(env)).id}")
    second = await visitor.open(first.link("Next"))
    assert sorted(row[0] for row in first.rows + second.rows) == ["a", "b", "c"]
    assert "terminate it first" in second.part("refusals") and second.link("Next") is None


async def test_read_only_offers_no_job_and_takes_none(env, start, visitor):
    await start(shop.reader, "r", "/absent")
    page = await visitor.open("bulk?act=delete&status=failed")
    job = await env.bulk(durabbit.BulkAction.pause(), ["x", "y"], rate=0.001)
    async with Visitor(Dashboard(env, allow_anonymous=True, read_only=True)) as onlooker:
        onlooker.cookies = visitor.cookies
        for address in "", "overview", "jobs", f"job?id={job.id}":
            shown = await onlooker.open(address)
            assert shown.status == 200 and not re.search('act=|name="act"|checkbox', shown.source), address
        assert (await onlooker.open("bulk?act=delete&status=failed")).status == 403
        assert (await press(onlooker, page, "start")).status == 403
        assert (await onlooker.submit(f"job?id={job.id}&act=cancel")).status == 403
    for address in "bulk?act=delete", f"job?id={job.id}&act=cancel":
        assert (await visitor.post(address, data={"step": "start", "status": "failed"})).status_code == 403
    assert await env.count() == 1 and not (await job.describe()).cancel_requested


async def test_with_no_key_failures_are_counted_and_a_job_is_refused_aloud(embedded):
    async with embedded.app(shop.app, keys=[durabbit.new_key()]).worker() as client:
        await becomes(await client.start(shop.rejecting), "failed")
    async with (
        embedded.app().connect() as keyless,
        Visitor(Dashboard(keyless, allow_anonymous=True)) as visitor,
    ):
        causes = (await visitor.open("overview")).part("causes")
        assert "1 LookupError rejecting" in causes and "no such customer" not in causes
        page = await press(visitor, await visitor.open("bulk?act=delete&status=failed"), "start")
        assert "DURABBIT_KEYS" in page.alert and await keyless.count() == 1
