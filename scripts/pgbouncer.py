"""A private PgBouncer on loopback, in transaction mode and otherwise as it ships."""

import os
import pwd
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from scripts.installers import environment_for, install
from scripts.ports import HOST, Port
from scripts.processes import ServerProcess

PACKAGES = {"debian": "pgbouncer"}


class PgBouncer:
    """Serves each database of the PostgreSQL on `server_port`, to these users with these passwords."""

    def __init__(
        self, directory: Path, server_port: int, passwords: Mapping[str, str], pool_size: int = 3
    ) -> None:
        self.directory = directory
        self._port = Port()
        self.port = self._port.number
        self._server_port = server_port
        self._passwords = passwords
        self._pool_size = pool_size

    def __enter__(self) -> Self:
        program, prefix = _locate()
        self._server = ServerProcess(
            [program, self._configure()],
            log=self.directory / "pgbouncer.log",
            stop_signal=signal.SIGKILL,  # it keeps no data, and its other signals wait for clients
            env=environment_for(prefix),
        )
        self._server.wait_until(self._port.listening)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.kill()

    def _configure(self) -> Path:
        self.directory.mkdir(parents=True, exist_ok=True)
        users, configuration = self.directory / "users.txt", self.directory / "pgbouncer.ini"
        users.write_text("".join(f'"{user}" "{password}"\n' for user, password in self._passwords.items()))
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": users,
            "pool_mode": "transaction",
            "default_pool_size": self._pool_size,
            "server_round_robin": 1,  # so that a client's next transaction is in another session
            # It refuses to run as root, and changes its account once it has read its files.
            "user": "nobody" if os.geteuid() == 0 else pwd.getpwuid(os.geteuid()).pw_name,
        }
        lines = [f"{name} = {value}" for name, value in settings.items()]
        databases = f"* = host={HOST} port={self._server_port}"
        configuration.write_text("\n".join(["[databases]", databases, "[pgbouncer]", *lines, ""]))
        return configuration


def _locate() -> tuple[Path, Path | None]:
    """The program, and the prefix if it is a private install."""
    if installed := shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
        return Path(installed), None
    prefix = install("PgBouncer", PACKAGES)
    return prefix / "usr/sbin/pgbouncer", prefix
