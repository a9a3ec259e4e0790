"""The table of targets that each benchmark beside the three workloads ends with."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable

import durabbit
from benchmarks import report
from benchmarks.database import scratch_database

Row = list[str]


def at_most(title: str, figure: float, baseline: float, bound: float, unit: str) -> Row:
    return _row(title, f"at most {bound:g}x", figure, baseline, unit, met=figure <= bound * baseline)


def at_least(title: str, figure: float, baseline: float, bound: float, unit: str) -> Row:
    return _row(title, f"at least {bound:g}x", figure, baseline, unit, met=figure >= bound * baseline)


def _row(title: str, bound: str, figure: float, baseline: float, unit: str, *, met: bool) -> Row:
    return [title, bound, f"{figure:,.4g} / {baseline:,.4g} {unit} = {figure / baseline:.3g}x", verdict(met)]


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def conclude(rows: list[Row]) -> int:
    print(f"\n{report.table(['target', 'bound', 'measured', 'verdict'], rows)}")
    return int(any(row[-1] == "MISSED" for row in rows))


async def timed(call: Awaitable[object]) -> float:
    began = time.monotonic()
    await call
    return time.monotonic() - began


@contextlib.asynccontextmanager
async def fresh_worker(app: durabbit.App) -> AsyncIterator[durabbit.Client]:
    async with scratch_database() as store, app.worker(store=store, broker=os.environ["AMQP_URL"]) as client:
        yield client
