"""The small program between a worker and one of its activity processes, which can always kill that.

It forks the activity process while it has one thread and none of the user's code, and then only waits. When
that process ends, or the worker closes the lifeline or dies, it kills all that is left and reports the exit
code on the lifeline. It is run by its path and imports nothing of durabbit, so that it stays small.
"""

import contextlib
import ctypes
import importlib
import json
import os
import select
import signal
import sys
import time

PATH_VARIABLE = "DURABBIT_PYTHON_PATH"
"""Holds the worker's `sys.path`, as JSON."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_WATCH_SECONDS = 0.5
_KILL_SECONDS = 5.0


def descendants(root: int) -> set[int]:
    """All the processes below this one. Only Linux tells."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else []):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = [root]
    for pid in found:
        found += children.pop(pid, [])
    return set(found[1:])


def _main(program: str, channel: int, lifeline: int) -> None:
    worker, keeper = os.getppid(), os.getpid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans come here, so that not even a daemon gets away.
    if (child := os.fork()) == 0:
        os.close(lifeline)
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as preference:
            preference.write("1000")  # Out of memory, Linux is to kill this process and not its worker.
        if os.getppid() == keeper:
            sys.path[:] = json.loads(os.environ.pop(PATH_VARIABLE))
            importlib.import_module(program).main(channel)
        os._exit(1)
    os.close(channel)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if (status := _wait(child, worker, lifeline)) is None:
        os.kill(child, signal.SIGKILL)
    last = _kill_all(child)
    with contextlib.suppress(OSError):
        os.write(lifeline, b"%d" % os.waitstatus_to_exitcode(last if status is None else status))
    os._exit(0)


def _wait(child: int, worker: int, lifeline: int) -> int | None:
    """The child's status once it has ended, or None if it is to be killed."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    events = select.poll()
    for each in (lifeline, woken):
        events.register(each, select.POLLIN)
    while os.getppid() == worker:  # A fork of the worker may keep the lifeline open.
        if (status := _reap().get(child)) is not None:
            return status
        for ready, _ in events.poll(1000 * _WATCH_SECONDS):
            if ready == lifeline:
                return None
            os.read(woken, 4096)
    return None


def _kill_all(child: int) -> int:
    """Kill whatever is below this process, and give the child's status. One may belong to another user."""
    status, deadline = int(signal.SIGKILL), time.monotonic() + _KILL_SECONDS
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    while time.monotonic() < deadline:
        status = _reap().get(child, status)
        if not (left := descendants(os.getpid())):
            break
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)
    return status


def _reap() -> dict[int, int]:
    """The status of each child that has ended."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    return statuses


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
