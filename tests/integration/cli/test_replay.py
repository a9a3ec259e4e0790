"""`durabbit replay`."""

import importlib
import json

import pytest

from durabbit.testing.contracts import rows
from tests.support.staging import Stage
from tests.support.waiting import reaches

SOURCE = """
import asyncio, durabbit
app = durabbit.App("bakery")
@app.activity
async def knead() -> None:
    print("kneading")
@app.workflow
async def bake(rest: float) -> None:
    print("a stray line")
    {first_step}
    await asyncio.sleep(rest)
@app.workflow
async def sweep() -> None:
    await asyncio.sleep(3600)
"""


@pytest.fixture
async def bakery(cli, tmp_path, capsys, monkeypatch):
    """The modules `old` and `new`, and runs of the first: "rye" and "floor" are open, and "bun" has ended."""
    (tmp_path / "old.py").write_text(SOURCE.format(first_step="await knead()"))
    (tmp_path / "new.py").write_text(SOURCE.format(first_step="pass"))
    monkeypatch.syspath_prepend(tmp_path)
    old = importlib.import_module("old")
    async with old.app.worker() as client:
        await client.run(old.bake.options(id="bun"), 0)
        await reaches(await client.start(old.bake.options(id="rye"), 3600), "timer_started")
        await reaches(await client.start(old.sweep.options(id="floor")), "timer_started")
    capsys.readouterr()


def failing(ended):
    return {each["source"]: bool(each["error"]) for each in json.loads(ended.out)}


async def test_the_open_runs_are_checked_against_the_code(cli, bakery):
    before = (await cli("history", "rye", "-A", "old", "--json")).json()
    same = await cli("replay", "-A", "old")
    assert same.succeeded() == "2 runs replayed with no problem\n"
    assert "kneading" not in same.err

    changed = await cli("replay", "-A", "new")
    [_, row] = changed.out.splitlines()
    assert row.startswith("rye") and "knead" in row
    assert (changed.status, changed.err.splitlines()[-1]) == (1, "error: 1 of 2 runs did not replay")
    assert (await cli("history", "rye", "-A", "old", "--json")).json() == before


async def test_runs_are_picked_by_id_or_by_filter(cli, bakery):
    async def replay(*arguments):
        return failing(await cli("replay", "-A", "new", "--json", *arguments))

    assert await replay("bun", "floor") == {"bun": True, "floor": False}
    assert await replay("--workflow", "sweep") == {"floor": False}
    assert await replay("--status", "completed") == {"bun": True}
    assert await replay("--closed") == {"bun": True, "rye": True, "floor": False}
    assert "only one of the three" in (await cli("replay", "-A", "new", "bun", "--closed")).error(2)
    assert "no module 'bakery'" in (await cli("replay", "-A", "bakery")).error()


async def test_exported_histories_need_no_store(cli, bakery, tmp_path):
    (saved := tmp_path / "saved").mkdir()
    assert "has no .json file" in (await cli("replay", "-A", "old", "--file", "saved")).error()
    for id in ("bun", "floor"):
        history = (await cli("history", id, "-A", "old", "--json")).out
        (saved / f"{id}.JSON").write_text(history, encoding="utf-8-sig", newline="\r\n")
    flags = "--file", "saved", "--json", "--store", "nowhere://"
    assert (await cli("replay", "-A", "old", *flags)).status == 0
    assert failing(await cli("replay", "-A", "new", *flags, "--file", "lost.json")) == {
        "saved/bun.JSON": True,
        "saved/floor.JSON": False,
        "lost.json": True,
    }


async def test_a_followed_history_replays_and_a_bad_event_is_named(cli, bakery, tmp_path):
    lines = (await cli("history", "bun", "-A", "old", "--follow", "--json")).out
    (tmp_path / "bun.json").write_text(lines, newline="\r\n")
    assert (await cli("replay", "-A", "old", "--file", "bun.json")).status == 0
    (tmp_path / "bun.json").write_text(lines.replace('"python"', '"cobra"'))
    [result] = json.loads((await cli("replay", "-A", "old", "--file", "bun.json", "--json")).out)
    assert result["error"].startswith("event 1 of bun.json cannot be read")


async def test_runs_that_would_stay_behind_are_told_from_pinned_and_stalling_ones(cli, bakery):
    async def replay(*flags):
        ended = await cli("replay", "-A", "new", "--json", *flags)
        outlooks = {each["source"]: (each["outlook"], each["stays_on"]) for each in json.loads(ended.out)}
        return ended.status, outlooks, ended.err

    async with importlib.import_module("old").app.connect() as client:
        status, outlooks, said = await replay("--allow-behind")
        assert (status, outlooks) == (1, {"rye": ("stalls", None), "floor": ("moves", None)})
        assert "1 run would stall" in said

        floor = await client.get("floor").describe()
        await (stage := Stage(client)).worker(floor.build, "default/runs/bake", "default/runs/sweep")
        await rows.advance(stage.store, floor.run_id, build=floor.build, pinned=True)
        for flags, wanted in ((), 1), (["--allow-behind"], 0):
            status, outlooks, said = await replay(*flags)
            assert status == wanted
            assert outlooks == {"rye": ("stays_behind", floor.build), "floor": ("pinned", floor.build)}
            assert f"1 run would stay behind on build {floor.build!r}" in said
            assert f"1 run would stay pinned to build {floor.build!r}" in said

        # New code under the old name would replace the very workers that could keep the run.
        assert (await replay("--build", floor.build))[1] == {
            "rye": ("stalls", None),
            "floor": ("moves", None),
        }
