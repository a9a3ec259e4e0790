"""Finds the work that an attempt has left running in its process."""

import asyncio
import os
import threading
import traceback

from durabbit import cpython
from durabbit.worker.processes import keeper

_POOL_LOOP = ("concurrent.futures.thread", "_worker")


def doings() -> set[object]:
    """This process's tasks, its keeper's descendants, and what its threads other than durabbit's do."""
    threads = (_doing(each) for each in threading.enumerate() if not each.name.startswith("durabbit-"))
    return {*asyncio.all_tasks(), *filter(None, threads), *keeper.descendants(os.getppid())}


def _doing(thread: threading.Thread) -> object:
    """A pool's thread does nothing while it waits, and something new whenever it works."""
    try:
        frames = traceback.walk_stack(cpython.frame_in_thread(thread.ident or 0))
    except KeyError:  # It is starting, or has just ended.
        return thread
    functions = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in frames]
    if _POOL_LOOP not in functions:
        return thread
    return None if functions[0] == _POOL_LOOP else object()
