"""Looks at an app's queues, and makes none."""

import contextlib
from collections.abc import Sequence

import aio_pika
from aio_pika.abc import AbstractConnection
from aiormq.exceptions import ChannelNotFoundEntity, ChannelPreconditionFailed

from durabbit.errors import Unavailable
from durabbit.ports import registry
from durabbit.ports.inspection import BrokerReport, QueueReport
from durabbit_adapters.amqp.link import is_fault
from durabbit_adapters.amqp.topology import DEAD, PARKED, Topology

_CONNECT_SECONDS = 10


async def inspect(urls: Sequence[str], app: str, keys: Sequence[str]) -> BrokerReport:
    """Asks the first node that answers."""
    failures = []
    for url in urls:
        shown = registry.shown(url, "broker")
        try:
            async with await aio_pika.connect(url, timeout=_CONNECT_SECONDS) as connection:
                found = {key: await _queue(connection, Topology(app), key) for key in (*keys, DEAD, PARKED)}
        except BaseException as error:
            if not is_fault(error):
                raise
            failures.append(f"RabbitMQ at {shown} cannot be used: {str(error) or type(error).__name__}")
        else:
            dead, parked = found.pop(DEAD), found.pop(PARKED)
            return BrokerReport(
                f"RabbitMQ at {shown}", {key: each for key, each in found.items() if each}, dead, parked
            )
    raise Unavailable("; ".join(failures))


async def _queue(connection: AbstractConnection, topology: Topology, key: str) -> QueueReport | None:
    name, conflict = topology.queue(key), None
    with contextlib.suppress(ChannelNotFoundEntity):
        async with connection.channel() as channel:  # A refusal closes it.
            counts = (await channel.declare_queue(name, passive=True)).declaration_result
            try:
                # AMQP shows no arguments, but refuses a declaration that differs, and ignores an equal one.
                await channel.declare_queue(name, durable=True, arguments=topology.arguments(key))
            except ChannelPreconditionFailed as error:
                conflict = str(error)
            return QueueReport(name, counts.message_count or 0, counts.consumer_count or 0, conflict)
    return None
