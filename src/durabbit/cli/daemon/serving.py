"""One worker process, from loading the app to its exit."""

import asyncio
import importlib
import importlib.util
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, closing, suppress
from functools import partial

from durabbit.app import App
from durabbit.cli import restart, seeding
from durabbit.cli.daemon import health, prelude
from durabbit.cli.daemon.health import Question
from durabbit.cli.daemon.orders import Orders
from durabbit.cli.logs import LogLevel, log_to_stderr
from durabbit.cli.restart import STOP_SIGNALS
from durabbit.client.client import Client
from durabbit.errors import Unavailable
from durabbit.telemetry import exporting
from durabbit.telemetry.logs import log

_STRAGGLER_SECONDS = 2
_STORE_SECONDS = health.ANSWER_SECONDS - 1


class _Daemon:
    """Runs one worker until a stop signal, and answers for its health."""

    def __init__(self, worker: AbstractAsyncContextManager[Client], loop: asyncio.AbstractEventLoop) -> None:
        self._worker = worker
        self._loop = loop
        self._client: Client | None = None
        self._stopping = False

    async def run(self, on_start: Callable[[], None]) -> None:
        async with AsyncExitStack() as stack:
            # A signal cancels only what is in this block, be that the wait for the servers or the wait
            # for ever. The worker's exit comes after it, so a second signal cannot cut that short.
            try:
                async with asyncio.timeout(None) as until_signal:
                    for number in STOP_SIGNALS:
                        self._loop.add_signal_handler(number, self._stop, until_signal, number)
                    self._client = await stack.enter_async_context(self._worker)
                    on_start()
                    await self._loop.create_future()
            except TimeoutError:
                if not until_signal.expired():
                    raise

    def _stop(self, until_signal: asyncio.Timeout, number: signal.Signals) -> None:
        if not self._stopping:
            self._stopping = True
            log.info("stopping on %s", number.name)
            until_signal.reschedule(0)

    def probe(self, question: Question) -> str | None:
        """Say what is wrong with the worker, if anything. It is called from another thread."""
        if self._stopping:
            return None if question is Question.LIVE else "it is stopping"
        answer = asyncio.run_coroutine_threadsafe(self._problem(question), self._loop)
        try:
            return answer.result(health.ANSWER_SECONDS)
        except TimeoutError:
            return f"the event loop has been blocked for {health.ANSWER_SECONDS} s"

    async def _problem(self, question: Question) -> str | None:
        if self._client is None:
            return health.not_started(question)
        if question is Question.LIVE:
            return None
        try:
            await asyncio.wait_for(self._client._connection_.store.now(), _STORE_SECONDS)
        except (Unavailable, TimeoutError):
            return "the store does not answer"  # The cause names hosts and users, so only the log has it.
        return None


def serve(orders: Orders, lifeline: socket.socket | None = None) -> None:
    """Load the app, and run its worker until it is told to stop.

    A supervisor's `lifeline` is told when the worker has started: its health port, or 0 if it has none.
    """
    prelude.exit_on_signals()
    restart.let_signals_in()
    with closing(health.Endpoints(orders.health, announce=lifeline is None)) as endpoints:
        if (handover := restart.handover()) and handover.descriptor is not None:
            endpoints.take_over(handover.descriptor)
        kept = lifeline.fileno() if lifeline else None
        app = seeding.load(orders.target, partial(prelude.restart_for, orders, endpoints, kept))
        _serve_app(app, orders, endpoints, lifeline)


def _serve_app(app: App, orders: Orders, endpoints: health.Endpoints, lifeline: socket.socket | None) -> None:
    def report_start() -> None:
        if lifeline:
            with suppress(ConnectionError):
                lifeline.sendall(f"{port}\n".encode())

    worker = app.worker(
        store=orders.target.store,
        broker=orders.target.broker,
        queues=orders.queues,
        concurrency=orders.concurrency,
        lease=orders.lease,
        grace=orders.grace,
        cache=orders.cache,
        step_timeout=orders.step_timeout,
        build=orders.build,
        activity_processes=orders.activity_processes,
        process_attempts=orders.process_attempts,
        process_memory=orders.process_memory,
    )
    log_to_stderr(orders.log_level, orders.log_format, default=LogLevel.INFO, show_pid=lifeline is not None)
    loops = importlib.import_module("uvloop") if importlib.util.find_spec("uvloop") else asyncio
    with exporting.exporting(app.name):
        with asyncio.Runner(loop_factory=loops.new_event_loop) as runner, closing(endpoints):
            daemon = _Daemon(worker, runner.get_loop())
            endpoints.probe = daemon.probe
            port = endpoints.open()
            runner.run(daemon.run(report_start))
            # Closing the loop waits for every task and thread, also one whose attempt was given up.
            deadline = threading.Timer(_STRAGGLER_SECONDS, _leave_stragglers)
            deadline.start()
        deadline.cancel()
        for number in STOP_SIGNALS:  # The loop took its handlers with it, and spans are still to be sent.
            signal.signal(number, signal.SIG_IGN)
    log.info("the worker has stopped")


def _leave_stragglers() -> None:
    log.warning("the worker has stopped, without waiting for code that ignores its cancellation")
    exporting.flush()
    sys.stdout.flush()
    os._exit(0)
