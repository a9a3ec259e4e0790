"""The long trials: `python -m tests.chaos [TRIAL ...]`. docs/internals/chaos.md describes them."""

import argparse
import asyncio
import contextlib
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from scripts.cluster import Cluster
from scripts.servers import PostgreSQL, RabbitMQ
from scripts.standby import Pair
from tests.chaos import faults, neighbours
from tests.chaos.trial import Trial

# The store, the broker, the faults, and the runs.
TRIALS = {
    "storm": (PostgreSQL, RabbitMQ, faults.ALL, 10_000),
    "neighbours": (PostgreSQL, RabbitMQ, [*neighbours.ALL, faults.store_read_only], 3000),
    "cluster": (PostgreSQL, Cluster, [faults.queue_leader_killed], 1000),
    "failover": (Pair, RabbitMQ, [faults.store_failed_over], 1000),
}


def passes(name, options):
    store, broker, harms, runs = TRIALS[name]
    directory = Path(tempfile.mkdtemp(prefix=f"durabbit-{name}-"))
    print(f"{name}: seed {options.seed}, logs in {directory}", flush=True)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(each(directory / each.__name__)) for each in (store, broker)]
        sizes = {"runs": options.runs or runs, "at_once": options.at_once}
        trial = Trial(directory, *servers, harms, seed=options.seed, **sizes)
        signal.signal(signal.SIGUSR1, lambda *_: trial.cut_short())
        report = asyncio.run(trial.run())
    print(report, flush=True)
    if report.violations or report.lost:
        (directory / "violations").write_text("".join(f"{each}\n" for each in report.violations))
        print(f"They are listed in {directory / 'violations'}")
        return False
    shutil.rmtree(directory)
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"{', '.join(TRIALS)} (default: all)")
    parser.add_argument("--runs", type=int, help="how many runs to start, at least")
    parser.add_argument("--at-once", type=int, default=300, help="how many runs clients attend to at a time")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if unknown := set(options.trials) - TRIALS.keys():
        parser.error(f"there is no trial {min(unknown)!r}. Choose from {', '.join(TRIALS)}")
    verdicts = [passes(name, options) for name in options.trials or TRIALS]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
