"""A private RabbitMQ node on loopback."""

import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from scripts.installers import environment_for, install
from scripts.ports import HOST, Port
from scripts.processes import ServerError, ServerProcess, run_checked

SOURCE_VARIABLE = "DURABBIT_TEST_RABBITMQ"
PACKAGES = {"conda": "rabbitmq-server>=4,<5", "debian": "rabbitmq-server"}

# Distributions put wrappers on PATH that switch to the system's user and data. The real scripts are here.
_SYSTEM_SCRIPTS = "/usr/lib/rabbitmq/bin"
_ERLANG_ARGUMENTS = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"


class RabbitMQ:
    """A broker that keeps its data in `directory` and its URL across restarts. `with` starts and stops it."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        settings: Mapping[str, object] | None = None,
        plugins: Sequence[str] = (),
    ) -> None:
        self._settings = settings or {}
        self._plugins = plugins
        self.directory = Path(directory).resolve()
        self._amqp_port, self._distribution_port, self._epmd_port = Port(), Port(), Port()
        self.port = self._amqp_port.number
        self.url = f"amqp://guest:guest@{HOST}:{self.port}/"
        self._scripts, prefix = _locate()
        self._environment = self._isolated(environment_for(prefix))
        self._node: ServerProcess | None = None
        self._epmd: ServerProcess | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once the broker accepts connections. Does nothing if it is running."""
        if self._node and self._node.running:
            return
        self.kill()
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "enabled_plugins").write_text(f"[{','.join(self._plugins)}].\n")
        settings = {"listeners.tcp.1": f"{HOST}:{self.port}", **self._settings}
        lines = [f"{name} = {value}\n" for name, value in settings.items()]
        (self.directory / "rabbitmq.conf").write_text("".join(lines))
        try:
            self._start_epmd()
            self._node = self._spawn(self._scripts / "rabbitmq-server")
            self._node.wait_until(self._amqp_port.listening)
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Shuts the broker down cleanly."""
        try:
            if self._node:
                self._node.stop()
        finally:
            self.kill()

    def kill(self) -> None:
        """Ends the broker with SIGKILL.

        A quorum queue declared within the last second or so may come back empty, confirms or not, and
        answer late: RabbitMQ has not yet saved its registration.
        """
        for process in filter(None, [self._node, self._epmd]):
            process.kill()
        self._node = self._epmd = None

    def ctl(self, *arguments: str) -> str:
        """Runs rabbitmqctl against this broker and returns its output. Raises ServerError if it fails."""
        command = [str(self._scripts / "rabbitmqctl"), "--quiet", *arguments]
        return run_checked(command, env=self._environment, cwd=self.directory)

    def _start_epmd(self) -> None:
        """Left to Erlang, epmd would become a daemon with an unknown pid."""
        self._epmd = self._spawn(self._find_epmd())
        self._epmd.wait_until(self._epmd_port.listening)

    def _spawn(self, program: Path) -> ServerProcess:
        log = self.directory / f"{program.name}.log"
        return ServerProcess(
            [program], log=log, stop_signal=signal.SIGTERM, env=self._environment, cwd=self.directory
        )

    def _find_epmd(self) -> Path:
        epmd = shutil.which("epmd", path=self._environment.get("PATH"))
        if epmd is None:
            raise ServerError("RabbitMQ needs Erlang: install it and put erl and epmd on PATH")
        return Path(epmd)

    def _isolated(self, inherited: dict[str, str]) -> dict[str, str]:
        """An environment in which no setting, file or port of another broker is used."""
        kept = {
            name: value for name, value in inherited.items() if not name.startswith(("RABBITMQ_", "ERL_"))
        }
        return kept | {
            "HOME": str(self.directory),  # holds the Erlang cookie
            "LC_ALL": "C.UTF-8",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port.number),
            "RABBITMQ_NODENAME": "durabbit@localhost",
            "RABBITMQ_DIST_PORT": str(self._distribution_port.number),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_CONFIG_FILES": str(self.directory / "conf.d"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory / "log"),
            # Makes the start script exec the Erlang VM, so that our child's pid is the broker's.
            "RABBITMQ_ALLOW_INPUT": "1",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"-noinput {_ERLANG_ARGUMENTS}",
            "RABBITMQ_CTL_ERL_ARGS": _ERLANG_ARGUMENTS,
            "RABBITMQ_CTL_DIST_PORT_MIN": "0",  # any free port
            "RABBITMQ_CTL_DIST_PORT_MAX": "0",
        }


def _locate() -> tuple[Path, Path | None]:
    """The directory of RabbitMQ's scripts, and the prefix if it is a private install."""
    source = os.environ.get(SOURCE_VARIABLE)
    if source and source not in PACKAGES:
        raise ServerError(f"{SOURCE_VARIABLE} must be {' or '.join(PACKAGES)}, not {source!r}")
    if not source:
        search_path = os.pathsep.join([_SYSTEM_SCRIPTS, *os.get_exec_path()])
        if installed := shutil.which("rabbitmq-server", path=search_path):
            return Path(installed).parent, None
    prefix = install("RabbitMQ", {source: PACKAGES[source]} if source else PACKAGES)
    conda_scripts = prefix / "lib/rabbitmq/sbin"
    return conda_scripts if conda_scripts.is_dir() else prefix / "usr/lib/rabbitmq/bin", prefix
