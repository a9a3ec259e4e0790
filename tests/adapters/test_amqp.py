"""What the AMQP transport makes in RabbitMQ, and how it mends that."""

import asyncio
import contextlib
import re
from functools import partial
from urllib.parse import urlsplit

import aio_pika
import pytest
from durabbit_adapters.amqp import sockets
from durabbit_adapters.reconnecting import reconnector

from durabbit import ConfigurationError, Unavailable
from durabbit.testing.contracts.transport import QUEUE, Participant
from tests.support import servers
from tests.support.proxy import Proxy, changed
from tests.support.waiting import eventually


class Broker:
    """An operator's view of an app, by the names that the docs give."""

    def __init__(self, channel, app):
        self.channel, self.exchange = channel, f"durabbit.{app}"

    def name(self, key=QUEUE):
        return f"{self.exchange}/{key}"

    async def take(self, key=QUEUE):
        queue = await self.channel.get_queue(self.name(key))
        return await eventually(lambda: queue.get(no_ack=True, fail=False))

    async def has_consumers(self, count):
        async def counted():
            return (await self.channel.get_queue(self.name())).declaration_result.consumer_count == count

        await eventually(counted)


@pytest.fixture
async def broker(amqp_app):
    async with await aio_pika.connect(servers.broker_url()) as connection:
        yield Broker(await connection.channel(), amqp_app)


@pytest.fixture
async def proxy():
    async with Proxy(servers.broker_url()) as proxy:
        yield proxy


def outage_lines(caplog):
    return [message.partition(":")[0] for message in caplog.messages]


async def gets_through(call, arrived):
    """Repeat a call until its message arrives."""

    async def has_arrived():
        with contextlib.suppress(Unavailable):
            await call()
        return arrived()

    await eventually(has_arrived)


async def test_work_waits_in_a_quorum_queue_with_its_trace_headers(amqp, broker):
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=é"}
    await (await amqp.join()).transport.publish(QUEUE, b"{}", headers)
    message = await broker.take()
    assert (message.body, message.content_type, message.delivery_mode) == (b"{}", "application/json", 2)
    assert message.headers.items() >= headers.items()
    # RabbitMQ refuses these unless they are the arguments that the queues have.
    quorum = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000}
    dead_letters = {"x-dead-letter-exchange": broker.exchange, "x-dead-letter-routing-key": "dead"}
    for key, more in [(QUEUE, dead_letters), ("dead", {"x-max-length": 10_000})]:
        await broker.channel.declare_queue(broker.name(key), durable=True, arguments=quorum | more)


async def test_a_message_to_a_process_has_its_trace_headers(amqp, broker):
    ada = await amqp.join()
    copy = await broker.channel.declare_queue(exclusive=True)
    await copy.bind(broker.exchange, "somebody")
    await ada.transport.send("somebody", b"{}", {"traceparent": "00-1-2-01"})
    assert (await copy.get(no_ack=True)).headers == {"traceparent": "00-1-2-01"}


async def test_publish_returns_only_with_the_brokers_confirm(amqp, broker, proxy):
    ada = await amqp.join(proxy.url)
    await ada.publish(b"first")
    await broker.take()
    proxy.hold_replies()
    publishing = asyncio.create_task(ada.publish(b"second"))
    assert (await broker.take()).body == b"second"
    assert not publishing.done()
    await proxy.cut()
    with pytest.raises(Unavailable):
        await publishing


async def test_a_rejected_message_goes_to_the_dead_letter_queue_even_after_its_deletion(amqp, broker):
    ada = await amqp.join()
    await ada.consume(ack=False)
    await broker.channel.queue_delete(broker.name("dead"))
    await ada.publish(b"nonsense")
    [delivery] = await eventually(lambda: ada.deliveries[QUEUE])
    await delivery.reject()
    message = await broker.take("dead")
    assert (message.body, message.headers["x-first-death-queue"]) == (b"nonsense", broker.name())


async def test_a_publisher_makes_a_deleted_queue_again(amqp, broker):
    ada = await amqp.join()
    await ada.publish(b"lost")
    await broker.channel.queue_delete(broker.name())
    await asyncio.gather(ada.publish(b"1"), ada.publish(b"2"))
    assert {(await broker.take()).body for _ in range(2)} == {b"1", b"2"}


async def test_a_consumer_makes_its_deleted_queue_again(amqp, broker, caplog):
    ada, bob = await amqp.join(), await amqp.join()
    await bob.consume()
    await broker.channel.queue_delete(broker.name())
    await eventually(lambda: "the broker is back" in caplog.text)
    await broker.has_consumers(1)
    await ada.publish(b"work")
    await eventually(lambda: bob.bodies() == [b"work"])
    assert "a queue was deleted" in caplog.text


async def test_a_process_that_only_listens_outlives_a_deleted_exchange(amqp, broker, monkeypatch):
    ada = await amqp.join()
    monkeypatch.setattr(reconnector, "_PROBE_SECONDS", 0.2)
    bob = await amqp.join()
    await bob.consume()
    await broker.channel.exchange_delete(broker.exchange)
    await gets_through(lambda: ada.publish(b"work"), bob.bodies)
    await gets_through(lambda: ada.send(bob, b"cancel"), lambda: bob.received)


async def test_an_address_that_is_bound_while_the_exchange_is_deleted_is_not_trusted(
    amqp, broker, monkeypatch
):
    connection = await (await amqp.join()).transport._reconnector.wait()
    bind = aio_pika.Queue.bind

    async def bind_as_the_exchange_goes(*arguments):
        monkeypatch.undo()
        await bind(*arguments)
        await broker.channel.exchange_delete(broker.exchange)

    monkeypatch.setattr(aio_pika.Queue, "bind", bind_as_the_exchange_goes)
    with pytest.raises(aio_pika.exceptions.ChannelNotFoundEntity):
        await connection.probe()
    await connection.broken


async def test_pausing_in_a_stream_of_messages_strands_none(amqp):
    ada, bob = await amqp.join(), await amqp.join()
    await asyncio.gather(*map(ada.publish, bodies := [b"%d" % n for n in range(200)]))
    for _ in range(15):
        await bob.consume()
        await bob.transport.pause(QUEUE)
    await bob.consume()
    await eventually(lambda: set(bob.bodies()) == set(bodies))


async def test_each_reconnection_restores_the_address_and_one_consumer(
    amqp, broker, proxy, caplog, monkeypatch
):
    monkeypatch.setattr(reconnector, "_LONGEST_PAUSE", 0.05)
    ada, bob = await amqp.join(), await amqp.join(proxy.url)
    await bob.consume()
    for n in (1, 2):
        await proxy.cut()
        await broker.has_consumers(0)
        await ada.publish(b"%d" % n)
        enough = proxy.attempts + 2
        await eventually(lambda enough=enough: proxy.attempts >= enough)
        proxy.restore()
        await eventually(lambda n=n: caplog.text.count("is back") == n and b"%d" % n in bob.bodies())
        await broker.has_consumers(1)
    await ada.send(bob, b"news")
    await eventually(lambda: bob.received == [b"news"])
    assert outage_lines(caplog) == ["waiting for the broker", "the broker is back"] * 2


async def test_a_queue_with_other_arguments_is_named_and_floods_no_log(amqp, broker, caplog, monkeypatch):
    monkeypatch.setattr(reconnector, "_LONGEST_PAUSE", 0.01)
    await broker.channel.declare_queue(broker.name(), durable=True)
    ada, failures = await amqp.join(), []

    async def fails_often():
        with pytest.raises(Unavailable) as caught:
            await ada.publish(b"work")
        failures.append(str(caught.value))
        return sum("PRECONDITION_FAILED" in each for each in failures) == 7

    await eventually(fails_often)
    assert broker.name() in caplog.messages[0]
    assert outage_lines(caplog) == ["waiting for the broker", "the broker is back"] * 4


async def test_a_broker_that_does_not_answer_holds_up_neither_open_nor_close(
    amqp, proxy, caplog, monkeypatch
):
    monkeypatch.setattr(reconnector, "_OPEN_SECONDS", 0.05)
    monkeypatch.setattr(reconnector, "_CONNECT_SECONDS", 3600)
    monkeypatch.setattr(sockets, "_CLOSE_SECONDS", 0.05)
    proxy.hold_replies()
    await (await amqp.join(proxy.url)).close()
    assert ["does not answer" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("phase", ["connecting", "dropping a broken connection"])
async def test_a_close_at_any_moment_leaves_nothing_running(amqp, phase, monkeypatch):
    monkeypatch.setattr(sockets, "_CLOSE_SECONDS", 60)
    before = asyncio.all_tasks()
    for moment in range(12):
        ada = Participant(servers.broker_url(), amqp)
        opening = asyncio.create_task(ada.transport.open())
        if phase == "connecting":
            await asyncio.wait([opening], timeout=0.001 * 1.5**moment)
        else:
            await opening
            ada.transport._reconnector.connection.fail("a test broke it")
            for _ in range(3 * moment):
                await asyncio.sleep(0)
        opening.cancel()
        await ada.close()
        await eventually(lambda: asyncio.all_tasks() <= before)


@pytest.mark.parametrize("separator", [";", ","])
async def test_a_process_takes_the_first_node_that_answers_and_then_the_next(
    amqp, closed_port, separator, caplog
):
    async with Proxy(url := servers.broker_url()) as first, Proxy(url) as second:
        nodes = [changed(url, port=closed_port), first.url, second.url]
        hosts = ",".join(urlsplit(node).netloc.rpartition("@")[2] for node in nodes)
        ada = await amqp.join()
        bob = await amqp.join(" ; ".join(nodes) if separator == ";" else re.sub(r"(?<=@)[^/]*", hosts, url))
        await bob.consume()
        assert (second.attempts, caplog.messages) == (0, [])
        for lost, kept in [(first, second), (second, first)]:
            kept.restore()
            await lost.cut()
            body = lost.url.encode()
            await gets_through(partial(ada.send, bob, body), lambda body=body: body in bob.received)
            await ada.publish(body)
            await eventually(lambda body=body: body in bob.bodies())
        assert outage_lines(caplog) == ["waiting for the broker", "the broker is back"] * 2
        await bob.close()


async def test_a_refusal_stops_a_process_only_if_no_node_lets_it_in(amqp, closed_port):
    good = servers.broker_url()
    refusing, away = changed(good, login="nobody:wrong"), changed(good, port=closed_port)
    await (await amqp.join(f"{refusing};{good}")).publish(b"work")
    with pytest.raises(ConfigurationError, match="Login was refused"):
        await amqp.join(f"{refusing};{away}")


async def test_a_socket_whose_closing_fails_leaves_nothing_to_its_finalizer(monkeypatch):
    """The collector may call that in a thread that has no event loop."""
    close = aio_pika.abc.UnderlayConnection.close

    async def reset(connection, error):
        await close(connection, error)
        raise ConnectionResetError

    monkeypatch.setattr(aio_pika.abc.UnderlayConnection, "close", reset)
    opened = sockets.Sockets(servers.broker_url(), "test")
    await opened.set_up(asyncio.sleep(0))
    socket = await opened.open("consumer")
    await opened.close()
    assert socket.is_closed


async def test_callers_that_give_up_share_one_inspection_and_it_leaves_no_socket(amqp, proxy):
    transport = (await amqp.join(url=proxy.url)).transport
    await transport.publish(QUEUE, b"{}", {})
    attempts, links = proxy.attempts, set(proxy._links)
    proxy.hold_replies()
    impatient = [asyncio.create_task(transport.inspect([QUEUE])) for _ in range(20)]
    await eventually(lambda: proxy.attempts > attempts)
    for task in impatient:
        task.cancel()
    await asyncio.wait(impatient)
    patient = asyncio.create_task(transport.inspect([QUEUE]))
    await asyncio.sleep(0)
    proxy.restore()
    assert (await patient).queues[QUEUE].messages == 1
    assert proxy.attempts == attempts + 1
    await eventually(lambda: proxy._links == links)
