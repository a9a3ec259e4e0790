"""Worker processes, each with a way of its own to the servers."""

import asyncio
import contextlib
import re
import subprocess
import sys
from dataclasses import dataclass, field

from tests.support.proxy import Proxy
from tests.support.stacks import ROOT
from tests.support.waiting import eventually

_COMPLAINT = re.compile(
    r"^\S+ (?:ERROR|CRITICAL) (?:asyncio|aio\w+|asyncpg).*|^.*a background task failed.*", re.M
)


@dataclass
class Way:
    """The URLs by which one process reaches the servers, and the proxies behind them."""

    store: str
    broker: str
    proxies: dict[str, Proxy] = field(default_factory=dict)

    @classmethod
    @contextlib.asynccontextmanager
    async def through_proxies(cls, store, broker):
        async with Proxy(store) as to_store, Proxy(broker) as to_broker:
            yield cls(to_store.url, to_broker.url, {"store": to_store, "broker": to_broker})


class Worker:
    """A place in the fleet. When its process has been ended, another takes it."""

    def __init__(self, app_name, way, ledger_path, log_path):
        self.way = way
        self.process = None
        self._arguments = [str(ledger_path), app_name, way.store, way.broker]
        self._log_path = log_path
        self._complaints = []

    @property
    def name(self):
        """As the ledger has it."""
        return str(self.process.pid)

    async def start(self):
        ready = self._times_ready() if self.process else 0
        with self._log_path.open("a") as log:
            command = [sys.executable, "-m", "tests.chaos.worker", *self._arguments]
            self.process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log)
        await eventually(lambda: self._times_ready() > ready or self.process.poll() is not None)

    def _times_ready(self):
        return self._log_path.read_text().count("is ready on")

    async def stop(self):
        self.process.stdin.close()
        await eventually(lambda: self.process.poll() is not None)
        if self.process.returncode:
            self._complaints.append(f"it stopped with status {self.process.returncode}")

    async def kill(self):
        if self.process and not self.process.stdin.closed and self.process.poll() is not None:
            self._complaints.append(f"it ended by itself, with status {self.process.returncode}")
        if self.process:
            self.process.kill()
            self.process.stdin.close()
            await asyncio.to_thread(self.process.wait)

    def complaints(self):
        """What no outage excuses. The sweeper would hide it from the checker."""
        found = [*self._complaints, *_COMPLAINT.findall(self._log_path.read_text())]
        return [f"{self._log_path.name}: {each}" for each in found]
