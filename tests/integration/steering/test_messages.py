"""What a run waits for, and the check of a message before it is sent."""

import asyncio

import pytest

import durabbit
from tests.integration.steering import desk
from tests.support.waiting import eventually, kinds, reaches

DECISION = {"by": "ada", "amount": "1.50", "verdict": "yes", "until": None}


async def awaited(run):
    info = await run.describe()
    return info.signals, info.updates


async def test_a_description_names_what_the_code_waits_for_however_it_waits(env, start):
    run = await start(desk.review, "r", 10)
    assert await awaited(run) == (["decide"], ["refund"])
    await run.signal("decide", DECISION)
    await env.advance(0)
    assert await awaited(run) == (["archive"], ["refund"])
    await run.terminate()
    assert await awaited(run) == ([], [])

    for workflow, left in (desk.racing, []), (desk.grouped, ["withdraw"]), (desk.polling, []):
        run = await start(workflow, workflow.name)
        assert await awaited(run) == (["comment", "withdraw"], [])
        await run.signal(desk.comment, "hm")
        await env.advance(0)
        assert await awaited(run) == (left, [])

    run = await start(desk.patient, "p")
    assert await awaited(run) == (["comment"], [])
    await env.advance(61)
    assert await awaited(run) == ([], [])


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        ("decid", DECISION, durabbit.NotFound, "Did you mean 'decide'"),
        ("withdraw", None, durabbit.NotFound, "has no signal 'withdraw'"),
        ("refund", None, durabbit.NotFound, "has no signal 'refund'"),
        ("decide", {"by": "ada"}, durabbit.InvalidPayload, "missing required field `amount`"),
        ("decide", DECISION | {"verdict": "maybe"}, durabbit.InvalidPayload, r"\$\.verdict"),
        ("decide", DECISION | {"urgncy": 2}, durabbit.InvalidPayload, "'urgncy'. Did you mean 'urgency'"),
        ("decide", DECISION | {"ship_to": {"city": "Ulm", "Floor": 2}}, durabbit.InvalidPayload, "'floor'"),
        ("archive", "7", durabbit.InvalidPayload, "Expected `int`"),
    ],
)
async def test_a_wrong_signal_is_refused_with_a_worker_and_without(name, value, error, words):
    app = durabbit.App("desk", store=f"memory://{name}-{len(str(value))}")
    app.include(desk.app)
    async with durabbit.App("desk", store=f"memory://{name}-{len(str(value))}").connect() as bare:
        async with app.worker() as client:
            await reaches(await client.start(desk.review.options(id="r"), 10), "timer_started")
            with pytest.raises(error, match=words):
                await bare.get("r").signal(name, value, check=True)
        with pytest.raises(error, match=words):
            await bare.get("r").signal(name, value, check=True)
        assert "signal_received" not in await kinds(bare.get("r"))
        assert await awaited(bare.get("r")) == (["decide"], ["refund"])


async def test_a_signal_that_the_run_comes_to_later_gets_through(env, start):
    run = await start(desk.review, "r", 10)
    await run.signal("archive", 7, check=True)
    await run.signal("decide", desk.Decision("ada", desk.Decimal(1), "no", None), check=True)
    assert (await run.result())[1] == 7

    run = await start(desk.inventive, "i")
    with pytest.raises(durabbit.InvalidPayload, match="Expected `int`"):
        await run.signal("reply-0", "one", check=True)
    await run.signal("reply-1", 2, check=True)
    await run.signal("reply-0", 1, check=True)
    assert await run.result() == [1, 2]

    run = await start(desk.patient, "p")
    await run.signal("elsewhere", check=True)
    await run.result()


async def test_a_signal_that_is_carried_into_the_next_history_brings_no_old_waits(env, start):
    run = await start(desk.restless, "r")
    await run.signal(desk.comment, "kept for later")
    await env.advance(0)
    assert await awaited(run) == (["withdraw"], [])
    await run.signal(desk.withdraw)
    await env.advance(0)
    assert "run_continued" not in await kinds(run) and "signal_received" in await kinds(run)
    assert await awaited(run) == ([], [])


async def test_an_activity_alone_takes_no_signal(start):
    with pytest.raises(durabbit.NotFound, match="receives no signals"):
        await (await start(desk.call_partner, "a", "down")).signal("comment", "hm", check=True)


async def test_a_run_on_an_older_build_takes_its_own_signals_and_the_newest_builds(stack):
    old, new = stack.app(), stack.app()
    kept, dropped = durabbit.Signal("size", int), durabbit.Signal("dropped")
    widened, added = durabbit.Signal("size", int | str), durabbit.Signal("added")

    @old.workflow(name="order")
    async def before() -> None:
        await asyncio.sleep(0.001)
        await asyncio.gather(kept.receive(), dropped.receive())

    @new.workflow(name="order")
    async def after() -> None:
        await asyncio.gather(widened.receive(), added.receive())

    async with old.worker(build="old") as client:
        await reaches(run := await client.start(before), "timer_fired")
        with pytest.raises(durabbit.NotFound):
            await run.signal("added", check=True)
        async with new.worker(build="new"):
            await run.signal("added", check=True)
            await run.signal("size", "large", check=True)
            await run.signal("dropped", check=True)
            with pytest.raises(durabbit.NotFound):
                await run.signal("neither", check=True)


async def test_with_no_worker_the_newest_build_does_not_speak_for_an_older_one(embedded):
    old, new, dropped = embedded.app(), embedded.app(), durabbit.Signal("dropped")

    @old.workflow(name="order")
    async def before() -> None:
        await asyncio.wait_for(dropped.receive(), desk.DAY)

    @new.workflow(name="order")
    async def after() -> None: ...

    async with old.worker(build="old") as client:
        await reaches(await client.start(before.options(id="r")), "timer_started")
    async with new.worker(build="new", queues=["other"]), new.connect() as client:
        await client.get("r").signal("dropped", check=True)
        with pytest.raises(durabbit.NotFound):
            await client.get("r").signal("droped", check=True)


async def test_the_command_line_names_checks_and_can_be_forced(cli, monkeypatch):
    monkeypatch.setenv("DURABBIT_APP", desk.app.name)
    async with desk.app.worker(grace=0) as client:
        await reaches(run := await client.start(desk.review.options(id="r"), 10), "timer_started")
        described = " ".join((await cli("describe", "r")).succeeded().split())
        assert "signal decide: awaited update refund: handled" in described
        for typed, words in [
            (("signal", "r", "Decide"), "Did you mean 'decide'?"),
            (("signal", "r", "archive", '"7"'), "Expected `int`"),
            (("update", "r", "refnud"), "Did you mean 'refund'?"),
            (("update", "r", "refund", '{"amountInCents": -1}'), "greater than 0"),
            (("start", "inspect_ticket", '{"city": "Ulm", "flor": 2}'), "Did you mean 'floor'?"),
            (("start", "review", "1", "--signal", "decid"), "Did you mean 'decide'?"),
            (("start", "review", "1", "--signal", "archive=[]"), "Expected `int`"),
            (("start", "review", "10", "--id", "r", "--signal", "archve=1"), "code of run 'r'"),
            (("start", "review", "1", "--update", "refnud"), "Did you mean 'refund'?"),
        ]:
            ended = await cli(*typed)
            assert words in ended.error() and "--force" in ended.err
        assert "signal_received" not in await kinds(run) and await client.count() == 1
        (await cli("start", "review", "1", "--signal", "of-tomorrow", "--force")).succeeded()
        assert (await cli("update", "r", "refund", '{"amountInCents": 4}')).json() == 6
        (await cli("signal", "r", "of-tomorrow", "--force")).succeeded()
        await reaches(run, "signal_received")

        run = await client.start(desk.inventive.options(id="i"))
        await eventually(lambda: _waits(run))
        assert "has not come to a signal 'reply-1'" in (await cli("signal", "i", "reply-1", "2")).err
        await reaches(run, "signal_received")


async def _waits(run):
    return (await run.describe()).signals
