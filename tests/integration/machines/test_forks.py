"""Subprocesses, in one history and with a new one after each turn."""

import asyncio
import contextlib

import pytest

import durabbit
from durabbit.machines import passes
from tests.integration.machines.kit import (
    HOUR,
    THROW,
    broken,
    failure,
    histories,
    place,
    queued,
    replayed_environment,
    rests,
    started,
    union,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("continuing")


def reviews(kit, merge=union, **options):
    """Two reviews side by side, each ended by its command, and a join that waits for both."""
    machine = kit.machine("review", "legal", "money", "done", **options)
    for name in ("legal", "money"):
        machine.state(f"{name} ok", final=True, actions=[kit.action(f"{name} ok")])
        machine.transition("review", name, fork=True, merge=merge)
        machine.transition(name, f"{name} ok", command=f"pass {name}")
    both = kit.condition("both", lambda data: {"legal ok", "money ok"} <= set(data))
    machine.transition("review", "done", when=both)
    machine.transition("review", "done", command="skip")
    return machine


async def offers_a_command(process):
    return (await process.snapshot()).commands


def branches(snapshot):
    return [(each.state, each.status, each.data) for each in snapshot.subprocesses]


async def test_each_subprocess_gets_a_copy_of_the_data_and_a_merge_brings_it_back(kit, continuing):
    machine = reviews(kit)
    async with replayed_environment(kit.app) as env:
        process = await started(env, machine)
        snapshot = await process.snapshot()
        assert (snapshot.data, snapshot.commands) == (["review"], ["skip", "pass legal", "pass money"])
        assert branches(snapshot) == [(name, "idle", ["review", name]) for name in ("legal", "money")]
        await process.command("pass money")
        assert (await rests(process)).data == ["review", "money", "money ok"]
        await process.command("pass legal")
        assert await process.result() == ["review", "money", "money ok", "legal", "legal ok", "done"]
        assert (kit.ran.count("legal"), kit.ran.count("money")) == (1, 1)
        assert (await histories(process) > 1) == continuing


async def test_subprocesses_run_beside_each_other_and_their_parent(kit):
    machine = reviews(kit)
    kit.hold("legal")
    async with replayed_environment(kit.app) as env:
        process = await env.start(machine, [])
        await kit.begins("legal")
        await kit.begins("money")
        await process.command("pass money")
        assert branches(await process.snapshot()) == [("legal", "running", ["review"])]
        kit.release("legal")
        await process.command("pass legal")
        assert (await process.result())[-1] == "done"


@pytest.mark.parametrize("allow", [list, lambda names: names.__contains__], ids=["names", "function"])
async def test_a_command_waits_for_the_subprocess_of_its_actor(kit, allow):
    machine = kit.machine("review", "ada", "bob", "done")
    for name in ("ada", "bob"):
        machine.transition("review", name, fork=True, merge=union)
        machine.transition(name, "done", command="sign", allow=allow([name]))
    kit.hold("bob")
    async with replayed_environment(kit.app) as env:
        process = await env.start(machine, [])
        await eventually(lambda: offers_a_command(process))
        call = await queued(process, "sign", actor="bob")
        await process.snapshot()
        kit.release("bob")
        await call
        assert (await rests(process)).data == ["review", "bob", "done"]


async def test_a_subprocess_returns_by_a_merging_transition_which_its_parent_takes(kit):
    machine = kit.machine("a", "side", "done")
    machine.transition("a", "side", command="split", fork=True)
    machine.transition("side", "done", after=HOUR, merge=union)
    async with replayed_environment(kit.app) as env:
        process = await started(env, machine)
        await process.command("split")
        assert (await rests(process)).state == "a"
        assert await process.result() == ["a", "side", "done"]


async def test_a_final_state_waits_for_running_subprocesses_and_drops_resting_ones(kit):
    machine = reviews(kit)
    kit.hold("legal ok")
    async with replayed_environment(kit.app) as env:
        process = await env.start(machine, [])
        await process.command("pass legal", wait=False)
        await process.command("skip", wait=False)
        await kit.begins("legal ok")
        kit.release("legal ok")
        assert await process.result() == ["review", "legal", "legal ok", "done"]
        assert (await process.snapshot()).subprocesses == []


async def test_a_merge_that_arrives_after_the_final_state_is_in_the_result(kit):
    machine = kit.machine("a", "done")
    machine.state("side", final=True, actions=[kit.action("side")])
    machine.transition("a", "side", fork=True, merge=union)
    machine.transition("a", "done")
    kit.hold("side")
    async with replayed_environment(kit.app) as env:
        process = await env.start(machine, [])
        await kit.begins("done")
        assert (await process.snapshot()).status == "running"
        kit.release("side")
        assert await process.result() == ["a", "done", "side"]


async def test_a_subprocess_can_fork_too(kit):
    machine = kit.machine("a", "child", "grandchild", "done")
    machine.state("over", final=True)
    machine.transition("a", "child", fork=True, merge=union)
    machine.transition("a", "never", fork=True, when=kit.condition("no", False))
    machine.state("never")
    machine.transition("child", "grandchild", fork=True, merge=union)
    machine.transition("grandchild", "over", command="finish")
    heard = kit.condition("heard", lambda data: "grandchild" in data)
    machine.transition("child", "over", when=heard)
    machine.transition("a", "done", when=heard)
    async with replayed_environment(kit.app) as env:
        process = await started(env, machine)
        assert [each.state for each in (await process.snapshot()).subprocesses] == ["child", "grandchild"]
        await process.command("finish")
        assert await process.result() == ["a", "child", "grandchild", "done"]


async def test_a_failure_in_a_subprocess_leaves_the_parent_alone(kit):
    machine = reviews(kit)
    async with replayed_environment(kit.app) as env:
        env.mock("money", lambda data, token: broken(data))
        env.mock("legal ok", lambda data, token: broken(data))
        process = await started(env, machine)
        assert (await failure(process.command("pass legal"))).status == "error"
        snapshot = await process.snapshot()
        assert (snapshot.status, len(snapshot.errors)) == ("idle", 2)
        assert branches(snapshot) == [("legal", "error", ["review", "legal"])]
        [finding] = await process.diagnose()
        assert (finding.kind, finding.evidence["state"]) == ("failed_pass", "legal")


async def test_a_subprocess_has_its_own_checkpoint(kit):
    machine = reviews(kit, token_handling=THROW)
    (token := durabbit.CancellationToken()).cancel()
    async with replayed_environment(kit.app) as env:
        process = await started(env, machine)
        assert (await failure(process.command("pass legal", token=token))).status == "terminated"
        assert await place(process) == ("review", "idle", ["review"])
        assert (await process.snapshot()).commands == ["skip", "pass money"]


async def test_a_failing_merge_is_an_error_of_the_parent(kit):
    machine = reviews(kit, merge=lambda parent, subprocess: broken(parent))
    async with replayed_environment(kit.app) as env:
        process = await started(env, machine)
        await process.command("pass legal")
        snapshot = await rests(process)
        assert (snapshot.status, snapshot.data) == ("error", ["review"])
        assert "the merge of 'review' to 'legal' (fork, merge) failed" in snapshot.errors[0]


async def test_proceed_does_not_fork_again(kit):
    machine = reviews(kit)
    async with replayed_environment(kit.app) as env:
        process = await started(env, machine)
        await process.proceed()
        assert len((await rests(process)).subprocesses) == 2


async def test_a_fork_that_forks_for_ever_is_stopped(kit):
    machine = kit.machine()
    machine.state("a", initial=True)
    machine.transition("a", "a", fork=True)
    async with replayed_environment(kit.app) as env:
        snapshot = await rests(await env.start(machine, []))
    assert f"can have {passes.MAX_SUBPROCESSES} subprocesses at once" in snapshot.errors[0]


async def test_a_cancelled_process_whose_action_completes_forks_nothing(kit):
    @kit.app.activity
    async def stubborn(data: list[str]) -> list[str]:
        kit.ran.append("stubborn")
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(HOUR)
        return ["stubborn"]

    machine = kit.machine()
    machine.state("a", initial=True, actions=[stubborn])
    machine.state("b", final=True, actions=[kit.action("b")])
    machine.transition("a", "b", fork=True)
    async with replayed_environment(kit.app) as env:
        process = await env.start(machine, [])
        await kit.begins("stubborn")
        await process.cancel()
        with pytest.raises(durabbit.WorkflowCancelled):
            await process.result()
        assert await place(process) == ("a", "cancelled", ["stubborn"])
    assert kit.ran == ["stubborn"]
