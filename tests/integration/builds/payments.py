"""An app in two versions. The second gives an activity a parameter, and its argument a field."""

import asyncio
import os
import sys
from dataclasses import make_dataclass

import durabbit
from tests.support.stacks import daemon_app

IS_NEW = os.environ.get("PAYMENTS", "new") == "new"

Order = make_dataclass("Order", [("number", int), *[("coupon", str, "")] * IS_NEW])

app = daemon_app()

if IS_NEW:

    @app.activity
    async def ship(order: Order, carrier: str = "post") -> str:
        return f"{order.coupon} {carrier}"

else:

    @app.activity
    async def ship(order: Order) -> str:
        return "old"


@app.activity
async def charge(order: Order) -> str:
    return getattr(order, "coupon", "dropped")


@app.activity(**{"process": True} if IS_NEW else {})
def render(order: Order) -> str:
    return getattr(order, "coupon", "dropped")


if IS_NEW:

    @app.workflow
    async def checkout(order: Order, carrier: str) -> str:
        coupon = await charge(order)
        try:
            return f"{coupon} {await ship(order, carrier=carrier)}"
        except durabbit.ActivityFailed:
            return "refunded"

else:

    @app.workflow
    async def checkout(order: Order) -> str:
        await charge(order)
        return (await asyncio.gather(ship(order), ship(order)))[0]


async def start_order(id):
    async with app.connect() as client:
        await client.start(checkout.options(id=id), Order(1))


if __name__ == "__main__":
    asyncio.run(start_order(sys.argv[1]))
