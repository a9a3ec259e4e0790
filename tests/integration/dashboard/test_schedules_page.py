import tenacity

from durabbit.dashboard.pages import schedules
from tests.integration.dashboard import shop


async def test_schedules_are_listed_and_steered(env, visitor):
    schedule = await env.schedule("a/b", shop.listener, cron="0 2 * * *", timezone="Europe/Berlin")
    (row,) = (await visitor.open("schedules")).rows
    assert row.startswith("active a/b listener 0 2 * * * Europe/Berlin")
    assert f"{(await schedule.describe()).next[0]:%Y-%m-%d %H:%M}" in row
    assert "1 fired, 0 skipped" in (await visitor.submit("schedules?id=a/b&act=trigger")).rows[0]
    assert "skipped or delayed" in (await visitor.submit("schedules?id=a/b&act=trigger")).text
    for action, paused in ("pause", True), ("resume", False):
        await visitor.submit(f"schedules?id=a/b&act={action}")
        assert (await schedule.describe()).paused == paused
    assert (await visitor.submit("schedules?id=gone&act=pause")).status == 404


async def test_an_unreadable_schedule_hides_no_other(env, visitor):
    await env._connection_.store.save_schedule(env._connection_.app, "damaged", 0, b"?", None, [])
    await env.schedule("sound", shop.listener, every=3600)
    damaged, sound = (await visitor.open("schedules")).rows
    assert damaged.startswith("unreadable damaged") and "cannot be read" in damaged
    assert sound.startswith("active sound")


async def test_schedules_come_in_pages(env, visitor, monkeypatch):
    monkeypatch.setattr(schedules, "PAGE", 2)
    for id in "abc":
        await env.schedule(id, shop.listener, every=3600)
    first = await visitor.open("schedules")
    assert (first.ids, (await visitor.open(first.link("Next</a>"))).ids) == (["a", "b"], ["c"])


async def test_a_failing_schedule_says_so_and_its_firings_lead_to_their_runs(env, visitor):
    schedule = await env.schedule("files", shop.reader.bind("/absent"), every=3600)
    await env.advance(5 * 3600)
    page, recent = await visitor.open("schedules"), (await schedule.describe()).recent
    assert page.rows[0].startswith("failing files reader Its last 5 runs have failed. The latest cause:")
    for firing in recent:
        assert f"{firing.scheduled_at:%Y-%m-%d %H:%M:%S} UTC failed" in page.rows[0]
    assert recent[-1].id in (await visitor.open(page.link("<time"))).text
    assert (await visitor.open(page.link("reader"))).ids == [each.id for each in reversed(recent)]


async def test_a_run_that_waits_for_its_retry_shows_its_failure(start, visitor, tmp_path):
    hourly = tenacity.Retrying(wait=tenacity.wait_fixed(3600))
    run = await start(shop.reader, "retried", str(path := tmp_path / "file"), retry=hourly)
    [finding] = await run.diagnose()
    assert (finding.kind, finding.evidence["failures"]) == ("failing_workflow", 1)
    assert "FileNotFoundError" in finding.message and (await run.describe()).notes == [finding.message]
    assert "Its retry, since attempt 1 has failed" in (await visitor.open("")).rows[0]
    assert "FileNotFoundError" in (await visitor.open("run?id=retried")).text
    path.touch()
    await run.retry_now()
    assert await run.diagnose() == []


async def test_a_failing_cron_workflow_shows_on_each_page(env, start, visitor):
    await start(shop.reader, "failing", "/absent", cron="0 * * * *")
    await start(shop.reader, "sound", __file__, cron="0 * * * *")
    await start(shop.rounds, "no-cron", 1)
    await env.advance(2 * 3600)
    failing, sound = (await visitor.open("schedules")).rows
    assert failing.startswith("failing failing reader") and sound.startswith("active sound reader")
    [listed] = (await visitor.open("?id_prefix=failing")).rows
    for text in failing, listed, (await visitor.open("run?id=failing")).text:
        assert "last 2 firings have failed" in text and "FileNotFoundError" in text
