"""What is said, and what is not, when aiormq cannot connect or loses its connection."""

import contextlib
import logging
import ssl
from collections.abc import Iterator
from contextvars import ContextVar

from aiormq import exceptions

_REFUSALS = (
    exceptions.AuthenticationError,
    exceptions.ProbableAuthenticationError,
    exceptions.IncompatibleProtocolError,
    exceptions.ChannelAccessRefused,
    exceptions.ConnectionNotAllowed,
    ssl.SSLError,
    ValueError,
)
_HANG_UPS = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)

_is_ours = ContextVar("is_ours", default=False)
logging.getLogger("aiormq.connection").addFilter(lambda record: not _is_ours.get() or "blocked" in record.msg)
logging.getLogger("aiormq.channel").addFilter(
    lambda record: not (_is_ours.get() and "Closing channel" in str(record.msg))
)


def quieten_aiormq() -> None:
    """In this task and those that it starts. aiormq logs each failed or lost connection; we say it once."""
    _is_ours.set(True)


@contextlib.contextmanager
def quiet_aiormq() -> Iterator[None]:
    """For one request, in a task that may be the user's. aiormq logs each call that we give up."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def refusal(cause: object) -> str | None:
    """What is wrong, if trying again will not help."""
    if isinstance(cause, exceptions.InvalidFrameError) and "Connection.OpenOk" in str(cause):
        return "the virtual host does not exist, or this user has no access to it"  # aiormq drops the reply.
    for error in (cause, getattr(cause, "__cause__", None)):
        if isinstance(error, FileNotFoundError):
            return "the URL's cafile, certfile or keyfile does not exist"
        if isinstance(error, _REFUSALS) and not isinstance(error, _HANG_UPS):
            return text(error)
    return None


def text(cause: object) -> str:
    return str(cause) or type(cause).__name__
