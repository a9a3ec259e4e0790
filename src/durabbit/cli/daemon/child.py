"""The program that a supervisor runs. Its argument is a socket, whose other end only the supervisor holds."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time

import msgspec

from durabbit.cli.daemon import serving
from durabbit.cli.daemon.orders import Orders
from durabbit.cli.program import exit_status


def _serve(lifeline: socket.socket) -> None:
    def report(port: int) -> None:
        with contextlib.suppress(ConnectionError):
            lifeline.sendall(f"{port}\n".encode())

    lifeline.set_inheritable(False)
    with lifeline.makefile("rb") as lines:
        orders = msgspec.json.decode(lines.readline(), type=Orders)
    threading.Thread(target=_end_with_supervisor, args=(lifeline, orders.longest_stop), daemon=True).start()
    serving.serve(orders, report)


def _end_with_supervisor(lifeline: socket.socket, longest_stop: float) -> None:
    """The socket closes however the supervisor ends, even by SIGKILL."""
    with contextlib.suppress(ConnectionError):
        lifeline.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(longest_stop)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: _serve(socket.socket(fileno=int(sys.argv[1])))))
