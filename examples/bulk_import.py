"""Imports 5,000 rows in chunks and children, and reports the ones that are wrong.

Run it with `python examples/bulk_import.py`. DURABBIT_STORE and DURABBIT_BROKER point it at real servers.
"""

import asyncio
from dataclasses import dataclass

import durabbit

app = durabbit.App("imports")


class BadRow(Exception):
    pass


@dataclass
class Summary:
    imported: int
    rejected: list[str]


@app.activity
async def count_rows(file: str) -> int:
    return 5000


@app.activity(raises=BadRow, limit=8)  # The database takes 8 at a time, from all imports together.
async def import_row(row: int, file: str) -> None:
    if row % 2000 == 1999:
        raise BadRow(f"row {row} of {file} has no email address")


@app.workflow
async def bulk_import(file: str) -> Summary:
    rows = await count_rows(file)
    try:
        await durabbit.batch(import_row, range(rows), args=(file,), chunk=100, per_child=1000, collect=False)
    except durabbit.BatchFailed as failed:
        return Summary(rows - len(failed.failures), [str(error) for error in failed.exceptions])
    return Summary(rows, [])


async def main() -> None:
    async with app.worker() as client:
        run = await client.start(bulk_import, "customers.csv")
        summary = await run.result()
        print(f"imported {summary.imported} rows", *summary.rejected, sep="\n")
        print(f"events: {len(await run.history())}, findings: {len(await run.diagnose())}")


if __name__ == "__main__":
    asyncio.run(main())
