"""RabbitMQ through aio-pika."""

from durabbit_adapters.amqp.transport import AmqpTransport

__all__ = ["AmqpTransport"]
