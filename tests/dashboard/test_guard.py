"""Every request here goes straight to the ASGI app, so no name or address in it is ever contacted."""

import pytest

import durabbit
from durabbit.dashboard import Dashboard
from tests.dashboard import shop
from tests.dashboard.visiting import Visitor

PAUSE = "run?id=r&act=pause"
PATHS = ["/", "run?id=r", "event?id=r", "schedules", "workers", "static/live.js"]
STRANGER = "192.0.2.7"


@pytest.fixture(autouse=True)
async def run(start):
    return await start(shop.sleeper, "r")


async def statuses(site, peer="127.0.0.1", **request):
    async with Visitor(site, peer) as visitor:
        return {(await visitor.get(path, **request)).status_code for path in PATHS}


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost", "LocalHost.:80", "127.0.0.1:9", "[::1]:9", "ops.test:443")),
        *(
            (host, 400)
            for host in ("other.test", "localhost.other.test", "127.0.0.1.test", "x@localhost", "")
        ),
    ],
)
async def test_only_known_hosts_are_answered(env, host, status):
    site = Dashboard(env, allowed_hosts=[" https://Ops.Test/flows/ "])
    assert await statuses(site, headers={"host": host}) == {status}


async def test_another_machine_needs_a_password_or_leave(env):
    assert await statuses(Dashboard(env), STRANGER) == {403}
    assert await statuses(Dashboard(env), "::ffff:127.0.0.1") == {200}
    assert await statuses(Dashboard(env, allow_anonymous=True), STRANGER) == {200}
    assert await statuses(Dashboard(env, password="s3cret"), STRANGER, auth=("", "s3cret")) == {200}


async def test_a_password_guards_every_path(env):
    site = Dashboard(env, password="pä:ss\n", allow_anonymous=True)
    assert await statuses(site, auth=("anyone", "pä:ss")) == {200}
    assert await statuses(site) == await statuses(site, auth=("pä:ss", "pä")) == {401}
    for header in (b"Basic", b"Basic ???a", b"Basic \xe9", b"Bearer p\xc3\xa4:ss"):
        assert await statuses(site, headers={"authorization": header}) == {401}


async def test_only_a_post_with_the_browsers_token_from_our_page_changes_anything(run, visitor):
    assert (await visitor.post(PAUSE)).status_code == 403
    token = await visitor.token()
    assert (await visitor.get(f"{PAUSE}&csrf={token}")).status_code == 200
    assert (await visitor.put(PAUSE, data={"csrf": token})).status_code == 405
    for fields in ({}, {"csrf": "0" * 32}, {"csrf": "é"}):
        for url in (PAUSE, "schedules?id=s&act=pause"):
            assert (await visitor.post(url, data=fields)).status_code == 403
    for headers in ({"origin": "http://127.0.0.1:1"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        assert (await visitor.submit(PAUSE, headers)).status == 403
    assert (await run.describe()).status == "running"
    await visitor.submit(PAUSE, {"origin": "http://127.0.0.1:8321"})
    assert (await run.describe()).status == "paused"


async def test_read_only_offers_and_takes_no_change(env, run):
    schedule = await env.schedule("s", shop.listener, every=3600)
    async with Visitor(Dashboard(env, read_only=True)) as visitor:
        for url in ("run?id=r&act=cancel", "schedules?id=s&act=pause"):
            page = await visitor.open(url)
            assert page.status == 200 and "act=" not in page.source
            assert (await visitor.submit(url)).status == 403
    assert not (await run.describe()).cancel_requested and not (await schedule.describe()).paused


async def test_every_answer_has_the_policy_and_no_page_is_cached(visitor):
    for path in (*PATHS, "run?id=nobody", "nowhere"):
        headers = (await visitor.get(path)).headers
        policy = headers["content-security-policy"]
        assert (
            "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        )
        assert headers["x-content-type-options"] == "nosniff"
        assert headers["cache-control"] == ("no-cache" if path.startswith("static") else "no-store")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"password": " "}, "password is empty"),
        ({"allowed_hosts": ["*"]}, "one whole name"),
        ({"trace_url": "javascript:{trace_id}"}, "must begin with http"),
        ({"trace_url": "http://localhost/trace/"}, "hold {trace_id}"),
        ({"store": "memory://"}, "takes no others"),
    ],
)
def test_wrong_settings_are_refused(env, settings, message):
    with pytest.raises(durabbit.ConfigurationError, match=message):
        Dashboard(env, **settings)
