"""The SQLite store's file, its write-ahead log, and the library under them."""

import asyncio
import contextlib
import os
import sqlite3
import stat
from functools import partial

import pytest

from durabbit import ConfigurationError
from durabbit.testing.contracts import rows

MEGABYTE = 2**20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "durabbit.db"


def opened(path):
    return rows.opened(f"sqlite:///{path}")


def use_connections(monkeypatch, kind):
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=kind))


async def test_the_log_is_copied_to_the_file_only_while_nobody_can_commit(path, monkeypatch):
    """SQLite's race needs a commit beside a checkpoint. This watches the file for checkpoints of any kind."""
    connect, copies = sqlite3.connect, []

    def others_can_commit():
        with contextlib.closing(connect(path, timeout=0, isolation_level=None)) as other:
            try:
                other.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return False
        return True

    @contextlib.contextmanager
    def watching():
        size, could = path.stat().st_size, others_can_commit()
        yield
        if path.stat().st_size != size:
            copies.append("racy" if could or others_can_commit() else "safe")

    class Watched(sqlite3.Connection):
        def execute(self, *arguments):
            with watching():
                return super().execute(*arguments)

        def __exit__(self, *error):
            with watching():
                return super().__exit__(*error)

    async with opened(path):
        use_connections(monkeypatch, Watched)
        async with opened(path) as store:
            for n in range(8):
                await rows.start(store, f"r{n}", events=[bytes(3 * MEGABYTE)])
    assert copies == ["safe"] * 3


@pytest.mark.parametrize("by", ["its name", "a link"])
async def test_the_log_stays_short_under_several_writers_and_a_reader(path, by):
    if by == "a link":
        (link := path.with_name("link.db")).symlink_to(path)
    sizes, body = [], os.urandom(MEGABYTE // 4)

    async def write(name):
        async with opened(link if by == "a link" else path) as store:
            for n in range(60):
                await rows.start(store, f"{name}{n}", events=[body])
                sizes.append(os.path.getsize(f"{path}-wal"))

    async with opened(path) as reader:
        writing = asyncio.gather(*map(write, "abc"))
        while not writing.done():
            await rows.find(reader, rows.APP, "a1")
        await writing
    assert max(sizes) < 20 * MEGABYTE < 45 * MEGABYTE < path.stat().st_size
    with contextlib.closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert connection.execute(
            "SELECT count(*) FROM durabbit_events WHERE body = ?", [body]
        ).fetchone() == (180,)


async def test_a_log_that_one_large_commit_grew_is_cut_back(path):
    async with opened(path) as store:
        await rows.start(store, "large", events=[bytes(12 * MEGABYTE)])
        await rows.start(store, "small")
        assert os.path.getsize(f"{path}-wal") <= 4 * MEGABYTE


async def test_other_users_cannot_read_a_new_file_and_an_existing_one_keeps_its_mode(path):
    def open_to_others():
        return {file.name: bool(file.stat().st_mode & stat.S_IRWXO) for file in path.parent.iterdir()}

    async with opened(path):
        assert open_to_others() == {f"durabbit.db{end}": False for end in ("", "-wal", "-shm")}
    path.chmod(0o666)
    async with opened(path):
        assert all(open_to_others().values())


@pytest.mark.parametrize("lacking", ["RETURNING", "JSON"])
async def test_a_library_that_lacks_our_sql_is_refused_before_any_file_is_made(path, monkeypatch, lacking):
    class WithoutJson(sqlite3.Connection):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.set_authorizer(lambda action, *_: int(action == sqlite3.SQLITE_FUNCTION))

    if lacking == "JSON":
        use_connections(monkeypatch, WithoutJson)
    else:
        monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ConfigurationError, match=r"need SQLite 3\.35 or later with the JSON functions"):
        async with opened(path):
            pass
    assert not path.exists()
