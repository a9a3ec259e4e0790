"""Loopback ports that stay free while their server is down."""

import socket
import sys
import weakref

HOST = "127.0.0.1"


class Port:
    """A free port, reserved for as long as this object lives."""

    def __init__(self) -> None:
        holder = socket.socket()
        holder.bind((HOST, 0))
        self.number: int = holder.getsockname()[1]
        if sys.platform == "linux":
            # Linux hands a bound port to nobody else, yet lets a server with SO_REUSEADDR listen on it.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            weakref.finalize(self, holder.close)
        else:
            holder.close()

    def listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.number)) == 0
