"""The table of targets that each benchmark beside the three workloads ends with."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable
from typing import NamedTuple

import durabbit
from benchmarks import report
from benchmarks.database import scratch_database


class Row(NamedTuple):
    title: str
    bound: str
    measured: str
    met: bool
    ratio: float = 0.0


def at_most(title: str, figure: float, baseline: float, bound: float, unit: str) -> Row:
    return _row(title, f"at most {bound:g}x", figure, baseline, unit, met=figure <= bound * baseline)


def at_least(title: str, figure: float, baseline: float, bound: float, unit: str) -> Row:
    return _row(title, f"at least {bound:g}x", figure, baseline, unit, met=figure >= bound * baseline)


def _row(title: str, bound: str, figure: float, baseline: float, unit: str, *, met: bool) -> Row:
    ratio = figure / baseline
    return Row(title, bound, f"{figure:,.4g} / {baseline:,.4g} {unit} = {ratio:.3g}x", met, ratio)


def median(*rounds: Row) -> Row:
    """The round with the median ratio, and the spread of all."""
    ordered = sorted(rounds, key=lambda row: row.ratio)
    middle = ordered[len(ordered) // 2]
    return middle._replace(measured=f"{middle.measured} ({ordered[0].ratio:.3g} to {ordered[-1].ratio:.3g})")


def conclude(rows: list[Row]) -> int:
    cells = [[row.title, row.bound, row.measured, "met" if row.met else "MISSED"] for row in rows]
    print(f"\n{report.table(['target', 'bound', 'measured', 'verdict'], cells)}")
    return int(not all(row.met for row in rows))


async def timed(call: Awaitable[object]) -> float:
    began = time.monotonic()
    await call
    return time.monotonic() - began


@contextlib.asynccontextmanager
async def fresh_worker(app: durabbit.App) -> AsyncIterator[durabbit.Client]:
    async with scratch_database() as store, app.worker(store=store, broker=os.environ["AMQP_URL"]) as client:
        yield client
