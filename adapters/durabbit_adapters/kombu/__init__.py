"""RabbitMQ, Redis and kombu's other brokers, for a URL that begins `kombu+`."""

from importlib.util import find_spec

from durabbit.errors import ConfigurationError

if find_spec("kombu") is None:
    raise ConfigurationError(
        "a broker URL that begins kombu+ needs kombu. Install durabbit with its extra `kombu`, "
        "or `redis` for Redis"
    )

from durabbit_adapters.kombu.transport import KombuTransport

__all__ = ["KombuTransport"]
