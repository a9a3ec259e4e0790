"""The faults. Each takes the trial, does its harm, and returns once the harm is over."""

import asyncio
import shutil
import signal

import asyncpg

from tests.chaos.worker import LEASE
from tests.simulation.ledger import Disturbed
from tests.support.waiting import eventually

_RECONNECT_SECONDS = 1.5
"""A process that finds the store away asks again after a pause of up to a second."""
_STALL_SECONDS = 10.0
"""Within which a process must have given up a silent connection to the store."""
_SAVE_SECONDS = 4.0
"""RabbitMQ saves a new quorum queue after a second or so, and gives no sign of it."""


def _a_while(trial):
    return asyncio.sleep(trial.random.uniform(0.1, 1.5) * LEASE)


def _cut_off(trial, victim, since, aftermath=_RECONNECT_SECONDS):
    trial.ledger.write(Disturbed(victim, trial.ledger.now() + aftermath, only_cut_off=True, at=since))


async def worker_killed(trial):
    worker = trial.random.choice(trial.workers)
    trial.ledger.write(Disturbed(worker.name))
    await worker.kill()
    await worker.start()


async def worker_stopped(trial):
    worker = trial.random.choice(trial.workers)
    await worker.stop()
    trial.ledger.write(Disturbed(worker.name))
    await worker.start()


async def worker_frozen(trial):
    worker, since = trial.random.choice(trial.workers), trial.ledger.now()
    worker.process.send_signal(signal.SIGSTOP)
    await _a_while(trial)
    worker.process.send_signal(signal.SIGCONT)
    trial.ledger.write(Disturbed(worker.name, trial.ledger.now(), at=since))


async def broker_killed(trial):
    """Not just after a wipe: a queue that has not been saved may never answer again."""
    await trial.queues.wait_until_declared()
    await asyncio.sleep(_SAVE_SECONDS)
    await asyncio.to_thread(trial.broker.kill)
    await asyncio.to_thread(trial.broker.start)


async def broker_wiped(trial):
    await asyncio.to_thread(trial.broker.kill)
    shutil.rmtree(trial.broker.directory / "data")
    await asyncio.to_thread(trial.broker.start)


async def store_killed(trial):
    since = trial.ledger.now()
    await asyncio.to_thread(trial.store.kill)
    await asyncio.to_thread(trial.store.start)
    _cut_off(trial, None, since)


async def store_read_only(trial):
    """As when a managed service guards a full disk. The sessions that begin meanwhile stay read-only."""
    since, admin = trial.ledger.now(), await asyncpg.connect(trial.store.url)
    await admin.execute("ALTER ROLE CURRENT_USER SET default_transaction_read_only = on")
    await admin.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'durabbit'"
    )
    await _a_while(trial)
    await admin.execute("ALTER ROLE CURRENT_USER RESET default_transaction_read_only")
    await admin.close()
    _cut_off(trial, None, since)


def _any_way(trial):
    """A worker's or the client's, and whose it is."""
    return trial.random.choice([(trial.way, "client"), *((each.way, each.name) for each in trial.workers)])


async def store_connections_cut(trial):
    (way, victim), since = _any_way(trial), trial.ledger.now()
    await way.proxies["store"].cut()
    await _a_while(trial)
    way.proxies["store"].restore()
    _cut_off(trial, victim, since)


async def broker_connections_cut(trial):
    way, _ = _any_way(trial)
    await way.proxies["broker"].cut()
    await _a_while(trial)
    way.proxies["broker"].restore()


async def store_connections_stalled(trial):
    way, victim = _any_way(trial)
    way.proxies["store"].stall()
    _cut_off(trial, victim, trial.ledger.now(), _STALL_SECONDS)


async def broker_connections_stalled(trial):
    way, _ = _any_way(trial)
    way.proxies["broker"].stall()


async def queue_leader_killed(trial):
    """The node comes back only after the others have chosen a leader."""
    queue = f"durabbit.{trial.app.name}/default.{trial.random.choice(['runs', 'activities'])}"
    leader = trial.broker.leader_of(queue)
    await asyncio.to_thread(leader.kill)
    await eventually(lambda: trial.broker.leader_of(queue) is not leader)
    await asyncio.to_thread(leader.start)


async def store_failed_over(trial):
    since = trial.ledger.now()
    await asyncio.to_thread(trial.store.fail_over)
    _cut_off(trial, None, since)


OF_WORKERS = [worker_killed, worker_stopped, worker_frozen]
OF_SERVERS = [broker_killed, broker_wiped, store_killed, store_read_only]
OF_CONNECTIONS = [
    store_connections_cut,
    broker_connections_cut,
    store_connections_stalled,
    broker_connections_stalled,
]
ALL = [*OF_SERVERS, *OF_CONNECTIONS, *OF_WORKERS]
