"""A nightly report that goes on from where the last one that succeeded left off.

Run it with `python examples/nightly_report.py`. DURABBIT_STORE and DURABBIT_BROKER point it at real servers.
It backfills four nights in place of waiting for them.
"""

import asyncio
from datetime import UTC, date, datetime

import durabbit

app = durabbit.App("reports")

ORDERS = {number: date(2026, 3, 1 + number // 10) for number in range(1, 40)}


@app.activity(retry=None)
async def send_report(region: str, after: int, night: date) -> int:
    """Returns the number of the last order that it has covered."""
    if night.day == 4:
        print(f"{night}: the mail server is down")
        raise ConnectionError("the mail server is down")
    new = [number for number, day in ORDERS.items() if number > after and day < night]
    print(f"{night}: reported {len(new)} orders of {region}, after order {after}")
    return max(new, default=after)


@app.workflow
async def nightly_report(region: str) -> int:
    cursor = durabbit.last_result(int) if durabbit.has_last_result() else 0
    return await send_report(region, cursor, durabbit.workflow_info().scheduled_at.date())


async def main() -> None:
    async with app.worker() as client:
        target = nightly_report.bind("eu")
        schedule = await client.schedule("nightly", target, cron="0 2 * * *", timezone="Europe/Berlin")
        await schedule.backfill(datetime(2026, 3, 2, tzinfo=UTC), datetime(2026, 3, 6, tzinfo=UTC))
        while (info := await schedule.describe()).running or info.waiting:
            await asyncio.sleep(0.05)
        print(*(firing.status for firing in info.recent))
        print(f"the next would be at {info.next[0]}")
        await schedule.delete()


if __name__ == "__main__":
    asyncio.run(main())
