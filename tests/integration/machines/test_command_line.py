"""The command line's commands for machines, with the app's code and with its name alone."""

import pytest

from tests.integration.machines import office
from tests.integration.machines.kit import place, rests, started


@pytest.fixture(params=[office.__name__, office.app.name], ids=["code", "name"])
async def process(request, cli, monkeypatch):
    monkeypatch.setenv("DURABBIT_APP", request.param)
    async with office.app.worker(grace=0) as client:
        await client.start(office.plain.options(id="plain"))
        yield await started(client, office.paper.options(id="p"))


async def test_a_command_moves_a_process_and_a_snapshot_shows_it(cli, process):
    for _ in range(2):
        ended = await cli("command", "p", "SUBMIT", "-5", "--actor", "ada", "--key", "k")
        assert ended.succeeded() == "run 'p' is idle in state 'review'\n"
    snapshot = (await cli("snapshot", "p", "--json")).json()
    assert len(snapshot.pop("deadlines")) == 1
    assert snapshot == {
        "state": "review",
        "status": "idle",
        "data": ["ada gave -5"],
        "commands": ["approve"],
        "errors": [],
        "subprocesses": [{"state": "aside", "status": "idle", "data": ["ada gave -5"]}],
    }
    lines = [line.split(maxsplit=1) for line in (await cli("snapshot", "p")).succeeded().splitlines()]
    assert [line for line in lines if line[0] != "timer"] == [
        ["state", "review"],
        ["status", "idle"],
        ["data", '["ada gave -5"]'],
        ["commands", "approve"],
        ["subprocess", "idle in state 'aside'"],
    ]


async def test_a_failed_pass_is_a_finding_until_one_succeeds(cli, process):
    (await cli("command", "p", "submit", "13", "--actor", "ada")).error()
    [finding] = (await cli("diagnose", "p", "--json")).json()
    assert finding["kind"] == "failed_pass" and "that is unlucky" in finding["message"]
    await process.command("submit", 1, actor="ada")
    for id in "p", "plain":
        assert (await cli("diagnose", id, "--json")).json() == []


async def test_a_process_is_steered_by_hand(cli, process):
    assert (await cli("set-state", "p", "Review", "--no-actions", "--json")).json()["data"] == []
    assert (await cli("break", "p")).succeeded() == "run 'p' was asked for a break\n"
    assert "was sent command 'approve'" in (await cli("command", "p", "approve", "--no-wait")).succeeded()
    await rests(process, "approved")
    migrated = await cli("migrate-process", "p", "--rename", "approved=draft")
    assert "idle in state 'draft'" in migrated.succeeded()
    (await cli("migrate-process", "p", "--rename", "draft=approved")).succeeded()
    assert (await cli("proceed", "p")).succeeded() == "run 'p' is finalized in state 'done'\n"


async def test_wrong_commands_are_one_line_each_and_change_nothing(cli, process):
    for arguments, message in [
        (["command", "p", "sbmit"], "Did you mean 'submit'? On offer: submit."),
        (["command", "p", "sbmit", "--no-wait"], "Did you mean 'submit'? On offer: submit."),
        (["command", "p", "approve", "--no-wait"], "not on offer in state 'draft'"),
        (["command", "p", "submit", "1", "--actor", "eve"], "not on offer to actor 'eve'"),
        (["command", "p", "submit", '"one"', "--actor", "ada"], "wrong payload"),
        (["set-state", "p", "gone"], "no state 'gone'"),
        (["snapshot", "nobody"], "no run with the id 'nobody'"),
        *(([name, "plain"], "not a state machine") for name in ("snapshot", "break", "proceed")),
    ]:
        assert message in (await cli(*arguments)).error()
    assert "the payload is not JSON" in (await cli("command", "p", "submit", "one")).error(2)
    assert await place(process) == ("draft", "idle", [])


async def test_a_diagram_needs_only_the_code(cli):
    assert (await cli("diagram", "Paper", "-A", office.__name__)).succeeded() == office.paper.diagram()
    assert "Known names: paper" in (await cli("diagram", "plain", "-A", office.__name__)).error()
