"""A private Redis on loopback."""

import os
import shutil
import signal
from pathlib import Path
from typing import Self

from scripts.installers import environment_for, install
from scripts.ports import HOST, Port
from scripts.processes import ServerProcess

PACKAGES = {"conda": "redis-server", "debian": "redis-server"}
_PASSWORD = "throwaway"


class Redis:
    """A server that keeps its URL across restarts, and no data. `with` starts and stops it."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).resolve()
        self._port = Port()
        self.url = f"redis://:{_PASSWORD}@{HOST}:{self._port.number}/0"
        self._environment = environment_for(
            None if shutil.which("redis-server") else install("Redis", PACKAGES)
        )
        self._server: ServerProcess | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()

    def start(self) -> None:
        """Returns once the server accepts connections."""
        self.directory.mkdir(parents=True, exist_ok=True)
        settings = [
            "--bind",
            HOST,
            "--port",
            str(self._port.number),
            "--requirepass",
            _PASSWORD,
            "--save",
            "",
        ]
        self._server = ServerProcess(
            ["redis-server", *settings],
            log=self.directory / "redis.log",
            stop_signal=signal.SIGTERM,
            env=self._environment,
            cwd=self.directory,
        )
        self._server.wait_until(self._port.listening)

    def kill(self) -> None:
        if self._server:
            self._server.kill()
        self._server = None
