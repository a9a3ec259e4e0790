"""`durabbit replay`."""

import importlib
import json

import pytest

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
