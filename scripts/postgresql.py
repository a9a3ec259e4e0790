"""A private PostgreSQL cluster on loopback."""

import contextlib
import os
import pwd
import re
import shutil
import signal
import stat
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from scripts.installers import CACHE, environment_for, install
from scripts.ports import HOST, Port
from scripts.processes import ServerError, ServerProcess, run_checked

PACKAGES = {"conda": "postgresql", "debian": "postgresql"}
SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": "300",
    "shared_buffers": "256MB",
    "dynamic_shared_memory_type": "mmap",  # a killed server then leaves nothing in /dev/shm
}

# Takes the place of CACHE when root's checkout is closed to the account that runs the server.
_PUBLIC_CACHE = Path("/var/cache/durabbit")


class PostgreSQL:
    """A server that keeps its data in `directory` and its URL across restarts. `with` starts and stops it.

    PostgreSQL refuses to run as root, so root runs it as `nobody`. If that account cannot reach
    `directory`, the data lives in a temporary directory for as long as this object does.

    `files` go into the data directory, where `settings` can name them: certificates, or a `pg_hba.conf`.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        settings: Mapping[str, str] | None = None,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        self._settings = SETTINGS | dict(settings or {})
        self._files = files or {}
        self.directory = Path(directory).resolve()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._port = Port()
        self.port = self._port.number
        self.url = f"postgresql://postgres@{HOST}:{self.port}/postgres"
        self._programs, prefix = _locate()
        self._data = self._make_data_directory()
        environment = {k: v for k, v in environment_for(prefix).items() if not k.startswith("PG")}
        self._popen: dict[str, Any] = {"env": environment | {"LC_ALL": "C"}, "cwd": self._data}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self._data, nobody.pw_uid, nobody.pw_gid)
            self._popen |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._server: ServerProcess | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once the server has recovered and accepts queries. Does nothing if it is running."""
        if self._server and self._server.running:
            return
        self.kill()
        if not (self._data / "PG_VERSION").exists():
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale"]
            run_checked([self._programs / "initdb", "-D", self._data, *options], **self._popen)
        self._write_files()
        settings = [
            f"--{name}={value}" for name, value in (self._settings | {"port": str(self.port)}).items()
        ]
        self._server = ServerProcess(
            [self._programs / "postgres", "-D", self._data, *settings],
            log=self.directory / "postgres.log",
            stop_signal=signal.SIGINT,  # SIGTERM would wait for every client to leave
            **self._popen,
        )
        self._server.wait_until(self._ready)

    def stop(self) -> None:
        """Shuts the server down cleanly, dropping its connections."""
        if self._server:
            self._server.stop()
        self._server = None

    def kill(self) -> None:
        """Ends the server and all its backends with SIGKILL."""
        if self._server:
            self._server.kill()
        self._server = None

    def _write_files(self) -> None:
        owner = self._data.stat()
        for name, content in self._files.items():
            (path := self._data / name).write_bytes(content)
            path.chmod(0o600)  # PostgreSQL refuses a key that others can read
            os.chown(path, owner.st_uid, owner.st_gid)

    def _ready(self) -> bool:
        """Reads the status as pg_ctl does. The pid tells it from the file that a killed server left."""
        assert self._server
        with contextlib.suppress(FileNotFoundError):
            fields = (self._data / "postmaster.pid").read_text().split()
            return fields[:1] == [str(self._server.pid)] and fields[-1] == "ready"
        return False

    def _make_data_directory(self) -> Path:
        if _reachable(self.directory):
            data = self.directory / "pgdata"
            data.mkdir(mode=0o700, exist_ok=True)
        else:
            parent = tempfile.gettempdir()
            data = Path(
                tempfile.mkdtemp(prefix="pgdata-", dir=parent if _reachable(Path(parent)) else "/tmp")
            )
            weakref.finalize(self, shutil.rmtree, data, ignore_errors=True)
        return data


def _reachable(directory: Path) -> bool:
    """Whether the account that runs the server can enter the directory."""
    existing = filter(Path.exists, [directory, *directory.parents])
    return os.geteuid() != 0 or all(step.stat().st_mode & stat.S_IXOTH for step in existing)


def _versioned_programs(root: Path) -> list[Path]:
    """Debian's directories of server programs, which are not on PATH, the newest first."""
    directories = root.glob("usr/lib/postgresql/*/bin")
    return sorted(directories, key=lambda path: [*map(int, re.findall(r"\d+", path.parent.name))])[::-1]


def _locate() -> tuple[Path, Path | None]:
    """The directory of PostgreSQL's programs, and the prefix if it is a private install."""
    on_path = shutil.which("postgres")
    candidates = [Path(on_path).resolve().parent] if on_path else []
    for directory in [*candidates, *_versioned_programs(Path("/"))]:
        if (directory / "postgres").exists() and (directory / "initdb").exists() and _reachable(directory):
            return directory, None
    prefix = install("PostgreSQL", PACKAGES, CACHE if _reachable(CACHE) else _PUBLIC_CACHE)
    for directory in [prefix / "bin", *_versioned_programs(prefix)]:
        if (directory / "postgres").exists():
            return directory, prefix
    raise ServerError(f"{prefix} holds no server: install PostgreSQL and put postgres and initdb on PATH")
