"""`/livez` and `/readyz`, served from threads so that they can report an event loop that is blocked."""

import contextlib
import http.client
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from enum import StrEnum
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeAlias

from durabbit.cli import text
from durabbit.errors import ConfigurationError

LOOPBACK = "127.0.0.1"
ANSWER_SECONDS = 3


class Question(StrEnum):
    LIVE = "/livez"
    READY = "/readyz"


Probe: TypeAlias = Callable[[Question], str | None]
"""Says what is wrong, if anything is."""


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, probe: Probe) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.probe = probe
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = ANSWER_SECONDS

    def do_GET(self) -> None:
        try:
            question = Question(self.path.partition("?")[0].rstrip("/"))
        except ValueError:
            return self._answer(HTTPStatus.NOT_FOUND, f"ask for {' or '.join(Question)}")
        problem = self.server.probe(question)
        return self._answer(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK, problem or "ok")

    do_HEAD = do_GET

    def _answer(self, status: HTTPStatus, message: str) -> None:
        body = f"{text.escaped(message)}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The prober has lost patience.
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each probe would drown the log."""


@contextlib.contextmanager
def endpoints(host: str, port: int, probe: Probe) -> Iterator[int]:
    """Gives the port, which the system picks if it is 0."""
    try:
        server = _Server(host, port, probe)
    except OSError as error:
        raise ConfigurationError(
            f"the health endpoints cannot listen on {host} port {port}: {error.strerror}. "
            "Give another --health-port or --health-host."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, name="durabbit-health", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def ask(port: int, question: Question) -> str | None:
    """What another process on this host says is wrong with it."""
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=ANSWER_SECONDS + 1)
    with contextlib.closing(connection):
        try:
            connection.request("GET", question)
            answer = connection.getresponse()
            return None if answer.status == HTTPStatus.OK else answer.read().decode().strip()
        except ConnectionError:  # It has just ended, and its supervisor is about to hear of that.
            return None if question is Question.LIVE else "it has ended"
        except (OSError, http.client.HTTPException):
            return "it does not answer"
