"""The app of the worker daemons in these tests."""

import os

from durabbit_adapters import celery

from tests.support.stacks import daemon_app

app = daemon_app()
hold = celery.task(app, "hold", queue=os.environ.get("SHOP_QUEUE", "celery"), timeout=3600)


@app.workflow
async def holding(path: str) -> str:
    return await hold(path)
