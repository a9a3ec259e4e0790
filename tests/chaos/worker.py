"""A worker of the app under attack: `python -m tests.chaos.worker LEDGER APP STORE BROKER`."""

import asyncio
import logging
import os
import sys

from tests.chaos import neighbours
from tests.simulation import workflows
from tests.simulation.ledger import Disturbed, FileLedger

LEASE = 4.0
_TICK = 0.1


async def note_stalls(ledger, victim):
    """A busy machine freezes processes too, and the checker must know of each freeze."""
    while True:
        since = ledger.now()
        await asyncio.sleep(_TICK)
        if ledger.now() - since > LEASE / 4:
            ledger.write(Disturbed(victim, ledger.now(), at=since))


async def work(path, name, store, broker):
    ledger = FileLedger(path)
    app = workflows.app_writing_to(ledger, name, store=store, broker=broker)
    app.include(neighbours.definitions)
    async with app.worker(lease=LEASE, concurrency=500, grace=0.5, step_timeout=LEASE):
        noting = asyncio.create_task(note_stalls(ledger, str(os.getpid())))
        await asyncio.to_thread(sys.stdin.read)  # It ends with the trial's process, however that ends.
        noting.cancel()


if __name__ == "__main__":
    logging.basicConfig(format="%(created).3f %(levelname)s %(name)s: %(message)s")
    logging.getLogger("durabbit").setLevel(logging.INFO)
    asyncio.run(work(*sys.argv[1:]))
