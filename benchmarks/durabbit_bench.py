"""durabbit with default settings, on AMQP_URL and PG_URL.

queue: client and worker share a process, and every activity crosses the broker.
local: the same, with activities declared `local=True`.
daemon: as queue, but the worker is `durabbit worker` in a second process.
kombu: as queue, through the kombu transport.
"""

import argparse
import contextlib
import os
from functools import partial

import uvloop

import durabbit
from benchmarks import workloads
from benchmarks.daemon import worker_daemon
from benchmarks.database import scratch_database
from benchmarks.durabbit_app import add_three, add_to_each, app, blocked, probe


async def main(arguments: argparse.Namespace) -> None:
    local, broker = arguments.mode == "local", os.environ["AMQP_URL"]
    if arguments.mode == "kombu":
        broker = f"kombu+{broker}"
    async with scratch_database() as store, contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if arguments.mode == "daemon":
            probe_port = await enter(probe.listen())
            await enter(worker_daemon("benchmarks.durabbit_app:app", store))
            client = await enter(app.connect(store=store, broker=broker))
        else:
            probe_port = None
            client = await enter(app.worker(store=store, broker=broker))
        # The cancel comes from a client that shares no connection and no memory with the worker.
        stranger = await enter(app.connect(store=store, broker=broker))

        async def cancel_once() -> float:
            probe.arm()
            run = await client.start(blocked, local, probe_port)
            seconds = await probe.time(stranger.get(run.id).cancel)
            with contextlib.suppress(durabbit.WorkflowCancelled):
                await run.result()
            return seconds

        await workloads.measure(
            arguments,
            lambda x: client.run(add_three, x, local),
            cancel_once,
            partial(client.run, add_to_each),
        )


if __name__ == "__main__":
    uvloop.run(main(workloads.parse_arguments(__doc__, ["queue", "local", "daemon", "kombu"], w1=5000)))
