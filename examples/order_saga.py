"""An order saga: if a step fails or the order is cancelled, the steps so far are undone in reverse.

python examples/order_saga.py
"""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import durabbit

app = durabbit.App("orders")

stage = durabbit.Query("stage", str)


@dataclass
class Order:
    item: str
    price: Decimal
    country: str
    hold_seconds: float = 3600
    """How long the customer has to change their mind."""


class Undeliverable(Exception):
    pass


@app.activity
async def reserve(order: Order) -> None:
    print(f"  reserved the {order.item}")


@app.activity
async def release(order: Order) -> None:
    print(f"  released the {order.item}")


@app.activity
async def charge(order: Order) -> None:
    # An attempt can be repeated. A payment provider that gets this key charges once all the same.
    print(f"  charged {order.price} (key {durabbit.activity_info().idempotency_key})")


@app.activity
async def refund(order: Order) -> None:
    print(f"  refunded {order.price}")


@app.activity(raises=Undeliverable)
async def ship(order: Order) -> str:
    if order.country == "Atlantis":
        raise Undeliverable(f"no carrier serves {order.country}")
    print(f"  shipped the {order.item}")
    return f"parcel to {order.country}"


@app.workflow
async def fulfil(order: Order) -> str:
    compensations = []
    current = "paying"
    stage.handle(lambda: current)
    try:
        for step, compensation in (reserve, release), (charge, refund):
            # Noted first, since a step that fails may still have taken effect.
            # So a compensation must cope with a step that did nothing.
            compensations.append(compensation)
            await step(order)
        current = "on hold"
        await asyncio.sleep(order.hold_seconds)
        current = "shipping"
        return await ship(order)
    except (Exception, asyncio.CancelledError):
        current = "undoing"
        with durabbit.CancelScope(detached=True):
            for compensation in reversed(compensations):
                try:
                    await compensation(order)
                except durabbit.ActivityFailed as error:
                    durabbit.logger.error("this must be undone by hand: %s", error)
        raise


async def main() -> None:
    async with app.worker() as client:
        print("An order that goes through:")
        print(" ", await client.run(fulfil, Order("lamp", Decimal("40.00"), "Norway", hold_seconds=0)))

        print("An order that fails:")
        try:
            await client.run(fulfil, Order("desk", Decimal("250.00"), "Atlantis", hold_seconds=0))
        except durabbit.WorkflowFailed as error:
            print(f"  failed: {error.message}")

        print("An order that is cancelled:")
        run = await client.start(fulfil, Order("chair", Decimal("90.00"), "Norway"))
        while await run.query(stage) != "on hold":
            await asyncio.sleep(0.05)
        await run.cancel(reason="found it cheaper")
        try:
            await run.result()
        except durabbit.WorkflowCancelled as error:
            print(f"  cancelled: {error.reason}")


if __name__ == "__main__":
    asyncio.run(main())
