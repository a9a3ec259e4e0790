"""A worker's handle on one activity process."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import msgspec

from durabbit import cpython
from durabbit.runtime import hashing
from durabbit.worker import isolation
from durabbit.worker.processes import keeper
from durabbit.worker.processes.protocol import LENGTH, ToProcess, ToWorker, framed

_PROGRAM = "durabbit.worker.processes.program"
_LEAVE_SECONDS = 5.0
_BUFFER_BYTES = 4096
_BURST = 100
_BURST_SECONDS = 0.005


class ActivityProcess:
    """Starts a process by way of its keeper, exchanges messages with it, and ends it."""

    pid: int | None = None
    """It is known once the process is ready."""
    is_ending = False
    attempts = 0
    uses_client = False
    _keeper: subprocess.Popen[bytes] | None = None
    _writer: asyncio.StreamWriter | None = None
    _timer: asyncio.TimerHandle | None = None

    async def start(self, folder: str) -> None:
        """Start the process in this folder. `close` must follow, even if this raises `OSError`."""
        self._received, self._burst_began = 0, 0.0
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            ends = []
            for _ in ("channel", "lifeline"):
                near, far = socket.socketpair()
                ends.append((ours.enter_context(near), theirs.enter_context(far).fileno()))
            (channel, self._lifeline), descriptors = zip(*ends, strict=True)
            python = sys.executable, *cpython.interpreter_flags(), "-P"
            self._keeper = subprocess.Popen(
                [*python, keeper.__file__, _PROGRAM, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                cwd=folder,
                env=_environment(),
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the worker, which stops its attempts gracefully.
            )
            ours.pop_all()
        self._lifeline.setblocking(False)
        isolation.keep_from_forks(self._lifeline)
        self._reader, self._writer = await asyncio.open_connection(sock=channel, limit=_BUFFER_BYTES)

    def send(self, message: ToProcess) -> None:
        """Write a message, without waiting."""
        if self._writer and not self.is_ending and not self._writer.is_closing():
            self._writer.write(framed(message))

    async def receive(self) -> ToWorker | None:
        """The next message, or None once the process has ended. One that floods its worker is slowed."""
        self._received += 1
        if self._received % _BURST == 0:
            await asyncio.sleep(self._burst_began + _BURST_SECONDS - time.monotonic())
            self._burst_began = time.monotonic()
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            message: ToWorker = msgspec.json.decode(await self._reader.readexactly(length), type=ToWorker)
            return message
        return None

    def leave_after(self, seconds: float | None) -> None:
        """Have the process leave when this time has passed, in place of any earlier such order."""
        if self.is_ending:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, self.leave)

    def leave(self) -> None:
        """Have the process close its resources and exit, and kill it if that takes long."""
        if self.is_ending:
            return
        self.leave_after(None)
        self.is_ending, self._timer = True, asyncio.get_running_loop().call_later(_LEAVE_SECONDS, self.kill)
        if self._writer and not self._writer.is_closing():
            with contextlib.suppress(OSError):  # It has just died.
                self._writer.write_eof()

    def kill(self) -> None:
        """Have the keeper kill the process and its descendants."""
        self.is_ending = True
        if self._keeper:
            with contextlib.suppress(OSError):  # It has done so.
                self._lifeline.shutdown(socket.SHUT_WR)

    async def close(self) -> str:
        """Kill whatever is left, wait for that, and say how the process ended."""
        self.kill()
        if self._timer:
            self._timer.cancel()
        if self._writer:
            self._writer.transport.abort()
        if self._keeper is None:
            return "could not be started"
        report = b""
        with self._lifeline, contextlib.suppress(ConnectionError):
            while more := await asyncio.get_running_loop().sock_recv(self._lifeline, _BUFFER_BYTES):
                report += more
        if not report and self.pid:  # The keeper itself was killed.
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        keepers_code = self._keeper.wait()  # Its end of the lifeline closes only as it exits.
        return _ending(int(report) if report else keepers_code)


def _environment() -> dict[str, str]:
    seed = hashing.current().seed
    seeded = {} if seed is None else {"PYTHONHASHSEED": str(seed)}
    return {**os.environ, **seeded, keeper.PATH_VARIABLE: json.dumps(list(map(str, sys.path)))}


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL, as happens when the system runs out of memory"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)})"
