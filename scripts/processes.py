"""Server processes that are ended by their pid and never outlive the program that started them."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

START_TIMEOUT = 90.0
STOP_TIMEOUT = 30.0

# Its input closes unanswered only if this program dies first, even by SIGKILL.
_WATCHDOG = 'read -r _ || kill -s "$1" "$2"'


class ServerError(RuntimeError):
    """A server could not be installed, started or controlled."""


class ServerProcess:
    """One run of a server, in a session of its own so that Ctrl-C reaches its clients first."""

    def __init__(
        self, command: Sequence[str | Path], *, log: Path, stop_signal: signal.Signals, **popen: Any
    ) -> None:
        self._name = Path(command[0]).name
        self._log = log
        self._stop_signal = stop_signal
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **popen,
            )
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "watchdog", stop_signal.name.removeprefix("SIG"), str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Returns once the server is ready. Otherwise kills it and raises with the end of its log."""
        try:
            if not _poll(lambda: not self.running or ready(), START_TIMEOUT) or not self.running:
                tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-30:])
                raise ServerError(f"{self._name} did not start. The end of {self._log}:\n{tail}")
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Asks for a clean shutdown, and kills the server if that takes too long."""
        try:
            self._process.send_signal(self._stop_signal)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT)
        finally:
            self.kill()

    def kill(self) -> None:
        """Sends SIGKILL to the server and its descendants, and waits until they are gone."""
        descendants = []
        if self.running:
            # Frozen, it can neither start a child that the list would miss nor react to a child's death.
            self._process.send_signal(signal.SIGSTOP)
            descendants = _descendants(self.pid)
            for pid in descendants:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._process.kill()
        if self._watchdog.returncode is None:
            self._watchdog.communicate(b"\n")
        self._process.wait()
        _poll(lambda: _parents().keys().isdisjoint(descendants), STOP_TIMEOUT)


def run_checked(command: Sequence[str | Path], **popen: Any) -> str:
    """Runs a command to its end and returns its output. A failure raises with all that it printed."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **popen)
    if done.returncode:
        printed = (done.stdout + done.stderr).strip()
        raise ServerError(f"{Path(command[0]).name} exited with status {done.returncode}:\n{printed}")
    return str(done.stdout)


def _poll(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _parents() -> dict[int, int]:
    """Each live process's parent. Empty without /proc, where orphans are left to end by themselves."""
    parents = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                parents[int(process.name)] = int(parent)
    return parents


def _descendants(root: int) -> list[int]:
    parents = _parents()
    family = [root]
    for member in family:
        family.extend(pid for pid, parent in parents.items() if parent == member)
    return family[1:]
