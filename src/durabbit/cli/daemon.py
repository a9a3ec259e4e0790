"""`durabbit worker`."""

import asyncio
import importlib
import importlib.util
import logging
import os
import signal
import sys
import threading
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Annotated

import typer

from durabbit.cli.arguments import duration_option
from durabbit.cli.logs import log_to_stderr
from durabbit.cli.target import Target, targeted
from durabbit.telemetry.logs import log
from durabbit.worker.settings import CONCURRENCY, GRACE, LEASE

commands = typer.Typer()

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_STRAGGLER_SECONDS = 2


@commands.command()
@targeted
def worker(
    target: Target,
    queue: Annotated[
        list[str] | None,
        typer.Option("--queue", "-Q", metavar="NAME", help="Serve only this queue. May be repeated."),
    ] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", help="Attempts at once.")] = CONCURRENCY,
    lease: Annotated[float, duration_option("How long a silent worker keeps its attempts.")] = LEASE,
    grace: Annotated[float, duration_option("How long attempts may go on after a stop signal.")] = GRACE,
) -> None:
    """Run workflows and activities until SIGTERM or SIGINT."""
    for number in _STOP_SIGNALS:  # While the app's module loads there is nothing to wind down.
        signal.signal(number, lambda *_: sys.exit(0))
    running = target.load().worker(
        store=target.store,
        broker=target.broker,
        queues=queue,
        concurrency=concurrency,
        lease=lease,
        grace=grace,
    )
    log_to_stderr(logging.INFO)
    loops = importlib.import_module("uvloop") if importlib.util.find_spec("uvloop") else asyncio
    with asyncio.Runner(loop_factory=loops.new_event_loop) as runner:
        runner.run(_serve(running))
        # Closing the loop waits for every task and thread, also one whose attempt was given up.
        deadline = threading.Timer(_STRAGGLER_SECONDS, _leave_stragglers)
        deadline.start()
    deadline.cancel()
    log.info("the worker has stopped")


async def _serve(worker: AbstractAsyncContextManager[object]) -> None:
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        # A signal cancels only what is in this block, be that the wait for the servers or the wait
        # for ever. The worker's exit comes after it, so a second signal cannot cut that short.
        try:
            async with asyncio.timeout(None) as until_signal:
                for number in _STOP_SIGNALS:
                    loop.add_signal_handler(number, _stop, until_signal, number)
                await stack.enter_async_context(worker)
                await loop.create_future()
        except TimeoutError:
            if not until_signal.expired():
                raise


def _stop(until_signal: asyncio.Timeout, number: signal.Signals) -> None:
    if until_signal.when() is None:
        log.info("stopping on %s", number.name)
        until_signal.reschedule(0)


def _leave_stragglers() -> None:
    log.warning("the worker has stopped, without waiting for code that ignores its cancellation")
    sys.stdout.flush()
    os._exit(0)
