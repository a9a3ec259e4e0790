"""Workers in processes of their own, which say on request what they have used so far."""

import argparse
import asyncio
import contextlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator

import uvloop

import durabbit
from benchmarks.durabbit_app import app, entered


def counting(client: durabbit.Client) -> Counter[str]:
    """Counts the statements and the messages that this process sends from now on."""
    counts: Counter[str] = Counter()

    def count(owner: object, method: str, column: str) -> None:
        call = getattr(owner, method)
        setattr(owner, method, lambda *arguments: counts.update([column]) or call(*arguments))

    count(client._connection_.store, "_fetch", "statements")
    count(client._connection_.transport, "publish", "messages")
    count(client._connection_.transport, "send", "messages")
    return counts


@contextlib.asynccontextmanager
async def worker(
    store: str, *, counts_calls: bool = False, build: str = "bench"
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Yields the process once its worker is serving."""
    flags = ["--count-calls"] if counts_calls else []
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        __spec__.name,
        store,
        *flags,
        env=os.environ | {"DURABBIT_BUILD": build},
        **pipes,
    )
    try:
        await used_by([process])
        yield process
    finally:
        process.stdin.close()
        await process.wait()


async def used_by(processes: list[asyncio.subprocess.Process]) -> Counter[str]:
    """The sum of what the processes have used."""
    used: Counter[str] = Counter()
    for process in processes:
        process.stdin.write(b"\n")
        if not (answer := await process.stdout.readline()):
            raise RuntimeError(f"a worker exited with status {await process.wait()}")
        used.update(json.loads(answer))
    return used


async def _serve(store: str, counts_calls: bool) -> None:
    async with app.worker(store=store, broker=os.environ["AMQP_URL"]) as client:
        calls = counting(client) if counts_calls else {}
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps({**calls, **entered, "workers ms": 1e3 * time.process_time()}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--count-calls", action="store_true")
    arguments = parser.parse_args()
    uvloop.run(_serve(arguments.store, arguments.count_calls))
