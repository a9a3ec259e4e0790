import asyncio

import asyncpg

import durabbit
from durabbit.worker import sweeper
from durabbit.worker.workflows import admission, steps
from tests.support.waiting import eventually, reaches
from tests.support.workers import worker_of

go = durabbit.Signal("go")


def define(app):
    @app.workflow
    async def bulk(sleep: float = 0) -> None:
        await asyncio.sleep(sleep)

    @app.workflow
    async def waiter() -> None:
        await go.receive()

    return bulk, waiter


async def test_a_backlog_of_new_runs_holds_up_neither_another_workflow_nor_its_own_begun_runs(
    app, monkeypatch
):
    monkeypatch.setattr(admission, "_NEW_SHARE", 2)
    monkeypatch.setattr(admission, "_LEAST_SHARE", 2)
    monkeypatch.setattr(admission, "_LONG_LINE", 8)
    monkeypatch.setattr(sweeper, "_PAGE", 4)
    bulk, waiter = define(app)
    opened, stuck = asyncio.Event(), set()

    async def slow_for_the_backlog(stepper, run, from_store=steps.Stepper.from_store):
        if run.route.endswith("/bulk") and run.execution is None:
            stuck.add(run.run_id)
            await opened.wait()
        await from_store(stepper, run)

    async with app.worker() as serving, app.connect() as client:
        begun = await serving.start(bulk, 2)
        await reaches(begun, "timer_started")
        monkeypatch.setattr(steps.Stepper, "from_store", slow_for_the_backlog)
        backlog = await asyncio.gather(*(client.start(bulk) for _ in range(40)))
        workflows = worker_of(serving).workflows
        await eventually(lambda: not any("/bulk" in route for route in workflows.routes_with_room()))
        await client.run(waiter.with_signal(go))
        await begun.result()
        assert len(stuck) == 2
        opened.set()
        await asyncio.gather(*(run.result() for run in backlog))


async def test_locked_runs_fill_neither_their_line_nor_the_sweepers_page(rabbitmq, monkeypatch):
    monkeypatch.setattr(admission, "MAX_BUSY", 4)
    monkeypatch.setattr(sweeper, "_PAGE", 4)
    bulk, _ = define(app := rabbitmq.app())
    async with app.worker() as client:
        runs = await asyncio.gather(*(client.start(bulk, 1) for _ in range(12)))
        for run in runs:
            await reaches(run, "timer_started")
    database = await asyncpg.connect(rabbitmq.store.partition("?")[0])
    async with app.connect() as client:
        await (transaction := database.transaction()).start()
        for run in runs:
            await client.within(database).signal(run.id, go)
        async with app.worker():
            await client.run(bulk, 1.5)  # Its timer is due after all of theirs.
            await transaction.commit()
            await database.close()
            await asyncio.gather(*(client.get(run.id).result() for run in runs))
