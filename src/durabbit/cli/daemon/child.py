"""The program that a supervisor runs. Its argument is a socket, whose other end only the supervisor holds."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time

import msgspec

from durabbit.cli import restart
from durabbit.cli.daemon import serving
from durabbit.cli.daemon.orders import Orders
from durabbit.cli.program import exit_status
from durabbit.worker import isolation


def _serve(lifeline: socket.socket) -> None:
    lifeline.set_inheritable(False)
    isolation.keep_from_forks(lifeline)
    if orders := _ask_for_orders(lifeline):
        threading.Thread(
            target=_end_with_supervisor, args=(lifeline, orders.longest_stop), daemon=True
        ).start()
        serving.serve(orders, lifeline)


def _ask_for_orders(lifeline: socket.socket) -> Orders | None:
    """None if the supervisor has ended already."""
    with contextlib.suppress(ConnectionError), lifeline.makefile("rb") as lines:
        lifeline.sendall(b"\n")
        if line := lines.readline():
            return msgspec.json.decode(line, type=Orders)
    return None


def _end_with_supervisor(lifeline: socket.socket, longest_stop: float) -> None:
    """The socket closes however the supervisor ends, even by SIGKILL."""
    with contextlib.suppress(ConnectionError):
        lifeline.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(longest_stop)
    os._exit(1)


if __name__ == "__main__":
    restart.begin()
    sys.exit(exit_status(lambda: _serve(socket.socket(fileno=int(sys.argv[1])))))
