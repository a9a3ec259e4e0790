"""The workflows behind both web apps. Run them with `durabbit worker -A flows`."""

import asyncio
import os

import durabbit

app = durabbit.App(os.environ.get("SHOP_NAME", "webshop"))
paid = durabbit.Signal("paid", int)


@app.activity
async def ship(item: str) -> str:
    return f"shipped {item}"


@app.workflow
async def fulfil(item: str) -> str:
    cents = await paid.receive()
    return f"{await ship(item)} for {cents} cents"


@app.workflow
async def report(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "all is well"
