"""Temporal's development server on a SQLite file, not a cluster. Client and worker share a process.

It is tuned with eager starts and activities, no sandbox, raised rate limits and 10 ms heartbeats.
local: local activities, which skip the task queue and are recorded together at the end.
"""

import argparse
import asyncio
import contextlib
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client, WorkflowFailureError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks import workloads
from benchmarks.probe import Probe
from scripts.installers import install
from scripts.ports import HOST, Port

TIMEOUT, BEAT = timedelta(seconds=60), timedelta(milliseconds=10)
SETTINGS = {
    "system.enableActivityEagerExecution": "true",
    "system.enableEagerWorkflowStart": "true",
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    **dict.fromkeys(["frontend.rps", "frontend.namespaceRPS", "history.rps", "matching.rps"], 100_000),
}
probe = Probe()


@activity.defn
async def add_one(x: int) -> int:
    return x + 1


@activity.defn
async def block() -> None:
    async def keep_beating() -> None:  # A cancellation comes only in the answer to a heartbeat.
        while True:
            activity.heartbeat()
            await asyncio.sleep(BEAT.total_seconds())

    beating = asyncio.create_task(keep_beating())
    try:
        await probe.block()
    finally:
        beating.cancel()


@workflow.defn
class AddThree:
    @workflow.run
    async def run(self, x: int, local: bool) -> int:
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        for _ in range(3):
            x = await execute(add_one, x, start_to_close_timeout=TIMEOUT)
        return x


@workflow.defn
class Blocked:
    @workflow.run
    async def run(self) -> None:
        wait = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        await workflow.execute_activity(block, start_to_close_timeout=TIMEOUT, cancellation_type=wait)


@contextlib.contextmanager
def server() -> Iterator[str]:
    program, port = install("Temporal", {"conda": "temporalio-cli"}) / "bin/temporal", Port()
    with tempfile.TemporaryDirectory() as directory:
        command = [program, "server", "start-dev", "--headless", "--log-level=never", f"--ip={HOST}"]
        command += [f"--port={port.number}", f"--db-filename={directory}/temporal.db"]
        command += ["--sqlite-pragma=journal_mode=WAL"]
        command += [f"--dynamic-config-value={key}={value}" for key, value in SETTINGS.items()]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                yield f"{HOST}:{port.number}"
            finally:
                process.terminate()


async def connect(address: str) -> Client:
    async with asyncio.timeout(30):
        while True:
            with contextlib.suppress(RuntimeError):
                return await Client.connect(address)
            await asyncio.sleep(0.2)


async def main(arguments: argparse.Namespace, address: str) -> None:
    client = await connect(address)

    def start(method, *args):
        id = uuid.uuid4().hex
        return client.start_workflow(method, args=args, id=id, task_queue="bench", request_eager_start=True)

    async def run_once(x: int) -> int:
        return await (await start(AddThree.run, x, arguments.mode == "local")).result()

    async def cancel_once() -> float:
        probe.arm()
        handle = await start(Blocked.run)
        seconds = await probe.time(handle.cancel, period=BEAT.total_seconds())
        with contextlib.suppress(WorkflowFailureError):
            await handle.result()
        return seconds

    async with Worker(
        client,
        task_queue="bench",
        workflows=[AddThree, Blocked],
        activities=[add_one, block],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_workflow_tasks=200,
        max_concurrent_activities=200,
        max_heartbeat_throttle_interval=BEAT,
        default_heartbeat_throttle_interval=BEAT,
    ):
        await workloads.measure(arguments, run_once, cancel_once)


if __name__ == "__main__":
    arguments = workloads.parse_arguments(__doc__, ["regular", "local"], w1=150, w2=30, w3=20)
    with server() as address:
        uvloop.run(main(arguments, address))
