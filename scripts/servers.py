"""Runs a command with a private RabbitMQ and PostgreSQL, and exits with its status.

    python scripts/servers.py -- COMMAND [ARGUMENT ...]

The command finds the broker in AMQP_URL and DURABBIT_TEST_BROKER, and the database in PG_URL and
DURABBIT_TEST_STORE. Installed servers are used; missing ones are installed into .cache/.
DURABBIT_TEST_RABBITMQ picks the broker instead: `conda` for conda-forge's 4.x, `debian` for apt's.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

if not __package__:  # run as a file, which puts scripts/ on the path in place of the checkout
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts.postgresql import PostgreSQL
from scripts.processes import ServerError
from scripts.rabbitmq import RabbitMQ

__all__ = ["PostgreSQL", "RabbitMQ", "ServerError", "private_servers"]


@contextlib.contextmanager
def private_servers() -> Iterator[dict[str, str]]:
    """Runs both servers on throwaway data, and yields the environment variables that name them."""
    with (
        tempfile.TemporaryDirectory(prefix="durabbit-servers-") as directory,
        PostgreSQL(Path(directory, "postgresql")) as store,
        RabbitMQ(Path(directory, "rabbitmq")) as broker,
    ):
        try:
            yield {
                "AMQP_URL": broker.url,
                "PG_URL": store.url,
                "DURABBIT_TEST_BROKER": broker.url,
                "DURABBIT_TEST_STORE": store.url,
            }
        finally:
            broker.kill()  # a clean shutdown spends seconds on data that is about to be deleted


def run(command: list[str], variables: dict[str, str]) -> int:
    """Runs the command to its end, so that it never loses its servers while it cleans up."""
    with subprocess.Popen(command, env=os.environ | variables) as child:
        signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends Ctrl-C to the command too
        status = child.wait()
    return status if status >= 0 else 128 - status


def main(arguments: list[str]) -> int:
    if len(arguments) < 2 or arguments[0] != "--":
        print(__doc__, file=sys.stderr)
        return 2
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with private_servers() as variables:
            return run(arguments[1:], variables)
    except (ServerError, OSError) as error:
        print(f"servers: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
