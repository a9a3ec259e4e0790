"""Tells an exit that a signal asks for from one that some code has merely raised."""

import signal
import threading
import traceback
from functools import partial

from durabbit import cpython


def is_from_signal(error: BaseException) -> bool:
    """Whether this is the `KeyboardInterrupt` of a Ctrl-C, or an exit that a signal's handler has raised.

    Those land in whatever code is running, and are meant for the whole program.
    """
    if not isinstance(error, KeyboardInterrupt | SystemExit) or not (last := error.__traceback__):
        return False
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(last)):
        return True
    while last.tb_next:
        last = last.tb_next
    # Python's own handler leaves no frame, so its exception seems to come from nowhere.
    return (
        isinstance(error, KeyboardInterrupt)
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        and not cpython.is_at_raise(last)
    )


def _code_of(handler: object) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler, "__code__", None)
