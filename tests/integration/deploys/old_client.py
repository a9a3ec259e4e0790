"""Starts an order for each line of its input, which has the id and the arguments as JSON."""

import json
import sys

from tests.integration.deploys import shop

if __name__ == "__main__":
    with shop.app.connect_sync() as client:
        for id, *args in map(json.loads, sys.stdin):
            client.start(shop.order.options(id=id), *args)
            print(id, flush=True)
