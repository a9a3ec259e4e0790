"""The commands that change many runs through a job, and `durabbit jobs`."""

import codecs
import json

import pytest

import durabbit
from tests.integration.cli import shop
from tests.support.waiting import becomes, kinds


async def tallies(client, ids):
    return [await client.start(shop.tally.options(id=id)) for id in ids]


async def test_a_reset_tells_what_it_refuses_in_its_dry_run_and_then(cli, client, tmp_path):
    runs = [await client.start(shop.fetch.options(id=id), str(path := tmp_path / "file")) for id in "abc"]
    a, b, _ = [await becomes(run, "failed") for run in runs]
    await runs[2].reset()
    await becomes(runs[2], "failed")
    path.write_text("here")
    command = "reset", "--workflow", "fetch", "--to", " read ", "--until", b.started_at.isoformat()
    assert [run["id"] for run in (await cli(*command, "--dry-run", "--json")).json()] == ["b", "a"]
    assert (await cli(*command, "--json")).json() == [
        {"id": each.id, "run_id": each.run_id} for each in (b, a)
    ]
    assert [await client.get(id).result() for id in "ab"] == ["here", "here"]

    dry = await cli(*command, "--dry-run")
    assert dry.succeeded() == ""
    assert "a would be refused: run 'a' has been reset already" in dry.err
    assert "0 runs would be reset, and 2 refused" in dry.err
    again = await cli(*command, "--job-id", "again")
    assert again.succeeded() == "0 runs reset, 2 refused\n"
    assert "a was refused: run 'a' has been reset already" in again.err
    described = (await cli("jobs", "describe", "again", "--json")).json()
    assert (described["parameters"], [each["id"] for each in described["refusals"]]) == (
        {"to": "read"},
        ["b", "a"],
    )
    assert "0 runs reset, 2 refused, 0 left" in (await cli("jobs", "describe", "again")).succeeded()


async def test_every_command_takes_many_with_no_worker(cli, idle):
    runs = await tallies(idle, "ab")
    for command, printed in [
        (["pause"], "2 runs paused"),
        (["resume"], "2 runs resumed"),
        (["signal", "add", "-5"], "2 runs signalled"),
        (["label", "outage=1", "team=till"], "2 runs labelled"),
        (["retry-now"], "0 runs retried, 2 refused"),
        (["terminate"], "2 runs terminated"),
    ]:
        assert (await cli(*command, "--workflow", "tally")).succeeded() == f"{printed}\n"
    arrived = ["run_paused", "run_resumed", "signal_received", "run_labelled", "run_terminated"]
    assert (await kinds(runs[0]))[1:] == arrived
    assert (await cli("delete", "--label", "outage=1")).succeeded() == "2 runs deleted\n"
    assert (await cli("list", "--json")).json() == []
    assert len((await cli("list", "--workflow", "durabbit.bulk", "--json")).json()) == 7
    assert [job["action"] for job in (await cli("jobs", "--json", "--limit", 2)).json()] == [
        "delete",
        "terminate",
    ]
    assert "workflow: tally" in (await cli("jobs")).succeeded()


async def test_a_refusal_fails_the_command_unless_the_run_needs_nothing(cli, idle, tmp_path):
    closed, _ = await tallies(idle, "ab")
    await closed.terminate()
    (tmp_path / "ids").write_text("a\nb\n")
    assert (await cli("cancel", "--ids", "ids")).succeeded() == "1 run asked to cancel, 1 refused\n"
    ended = await cli("delete", "--ids", "ids", "--job-id", "tidy")
    assert (ended.status, ended.out) == (1, "1 run deleted, 1 refused\n")
    assert ended.err.endswith("error: 1 of 2 runs could not be changed\n")
    assert (await cli("jobs", "wait", "tidy")).status == 1
    assert (await cli("cancel", "--ids", "ids")).status == 1  # No run has the id now, as after a typo.


async def test_a_job_that_is_not_waited_for_can_be_followed_or_cancelled(cli, idle):
    await tallies(idle, "abc")
    started = await cli("pause", "--all", "--no-wait")
    assert f"durabbit jobs cancel {(id := started.succeeded().strip())}" in started.err
    assert (
        await cli("jobs", "cancel", id)
    ).succeeded() == f"job {id!r} is cancelled: 0 runs paused, 0 refused, 3 left\n"
    assert ((ended := await cli("jobs", "wait", id)).status, "was cancelled" in ended.err) == (1, True)

    command = "terminate", "--all", "--job-id", "once"
    assert (await cli(*command, "--no-wait", "--json")).json()["total"] == 3
    assert [run["id"] for run in (await cli("jobs", "wait", "once", "--json")).json()] == ["c", "b", "a"]
    [late] = await tallies(idle, "d")
    repeated = await cli(*command)
    assert (repeated.succeeded(), "started already" in repeated.err) == ("3 runs terminated\n", True)
    assert (await late.describe()).status == "running"
    assert "no bulk job" in (await cli("jobs", "cancel", "d")).error()


@pytest.mark.parametrize(
    "saved",
    [
        b"a\n\n b \na\n",
        codecs.BOM_UTF8 + b"a\r\nb",
        "a\r\nb\r\n".encode("utf-16"),
        json.dumps(["a", {"id": "b", "status": "running"}]).encode(),
    ],
)
async def test_ids_come_from_a_file_however_it_was_saved(cli, idle, tmp_path, saved):
    await tallies(idle, "abc")
    (tmp_path / "ids").write_bytes(saved)
    assert [run["id"] for run in (await cli("pause", "--ids", "ids", "--json")).json()] == ["a", "b"]


@pytest.mark.parametrize("saved", ['[{"id": "a"},\n', '[{"id": "a"},]', '{"id": "a"}\n{"id": "b"}'])
async def test_a_damaged_list_of_runs_is_not_taken_for_ids(cli, idle, tmp_path, saved):
    await tallies(idle, "ab")
    (tmp_path / "ids").write_text(saved)
    assert "is not what `list --json` prints" in (await cli("pause", "--ids", "ids")).error(2)
    assert [job async for job in idle.bulk_jobs()] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["reset"], "either a run's id"),
        (["delete", "--dry-run"], "either a run's id"),
        (["pause", "--ids", "ids", "--all"], "either a run's id"),
        (["pause", "--ids", "absent"], "cannot be read"),
        (["pause", "--all", "--rate", "0"], "--rate must be"),
        (["pause", "--all", "--job-id", " "], "--job-id must be"),
        (["reset", "--error-type", "KeyError: 'k'"], "only the name of a class, such as 'KeyError'"),
        (["reset", "--error-type", "KeyError in charge"], "filter by its cause"),
        (["signal", "--all"], "the signal's name"),
        (["signal", "a", "add", "1", "--all"], "either a run's id"),
        (["label", "a", "stage=held", "--all"], "KEY=VALUE"),
    ],
)
async def test_an_unclear_command_starts_no_job(cli, idle, arguments, cause):
    await tallies(idle, "a")
    ended = await cli(*arguments)
    assert cause in ended.error(ended.status or 1)
    assert [job async for job in idle.bulk_jobs()] == []


async def test_what_changes_nothing_is_not_told_as_done(cli, idle):
    await tallies(idle, "abc")
    for command, printed in [
        (["resume", "a"], "run 'a' was not paused"),
        (["pause", "a"], "run 'a' was paused"),
        (["pause", "a"], "run 'a' had been paused already"),
        (["resume", "--all"], "1 run resumed, 2 refused"),
        (["pause", "b"], "run 'b' was paused"),
        (["pause", "--all"], "2 runs paused, 1 refused"),
        (["signal", "a", "add", "1", "--key", "k"], "run 'a' was sent signal 'add'"),
        (["signal", "a", "add", "2", "--key", "k"], "run 'a' has had signal 'add' with this key already"),
        (["signal", "--all", "add", "3", "--key", "k"], "2 runs signalled, 1 refused"),
    ]:
        assert (await cli(*command)).succeeded() == f"{printed}\n"


async def test_a_run_id_takes_the_place_of_the_id_or_goes_with_it(cli, idle):
    run, _ = await tallies(idle, "ab")
    flag = "--run-id", (await run.describe()).run_id
    for command in ["label", "x=1"], ["label", "a", "y=2"], ["signal", "add", "1"], ["signal", "a", "finish"]:
        (await cli(*command, *flag, *["--force"] * (command[0] == "signal"))).succeeded()
    assert (await run.describe()).labels == {"x": "1", "y": "2"}
    assert (await kinds(run)).count("signal_received") == 2


async def test_a_job_id_is_for_the_times_as_they_were_typed(cli, idle):
    await tallies(idle, "a")
    command = "label", "day=1", "--job-id", "daily", "--since"
    assert (await cli(*command, "2h ago")).succeeded() == "1 run labelled\n"
    assert "started already" in (await cli(*command, " 2H  ago")).err
    for other in "3h ago", "2020-01-01":
        assert "another action or selection" in (await cli(*command, other)).error()


async def test_with_no_key_it_still_stops_many_runs(cli, monkeypatch):
    monkeypatch.setenv("DURABBIT_APP", shop.__name__)
    keyed = durabbit.App(shop.app.name, keys=[durabbit.new_key()])
    keyed.include(shop.app)
    async with keyed.connect() as client:
        runs = await tallies(client, "ab")
        await client.bulk(durabbit.BulkAction.pause(), everything=True, id="hold")
        assert (listed := await cli("jobs")).succeeded().splitlines()[1].split()[:3] == [
            "hold",
            "?",
            "running",
        ]
        assert "1 job cannot be read" in listed.err
        assert (await cli("jobs", "cancel", "hold")).status == 0
        assert (await client.get_bulk_job("hold").wait()).status == "cancelled"
        assert "has no key" in (await cli("signal", "--all", "finish")).error()
        ended = await cli("terminate", "--all")
        assert (ended.succeeded(), "stores no job" in ended.err) == ("2 runs terminated\n", True)
        assert [(await run.describe()).status for run in runs] == ["terminated", "terminated"]
