import pytest

from durabbit.testing.contracts.transport import Network
from scripts.ports import Port
from tests.support import servers


@pytest.fixture
async def postgres_url(shared_names):
    """A database with no rows. No test here crashes the server, so none need wait for its disk."""
    _, url = shared_names
    await servers.empty_tables(url)
    return f"{url}?synchronous_commit=off"


@pytest.fixture
def closed_port():
    port = Port()
    yield port.number


@pytest.fixture
async def amqp_app():
    yield (name := servers.unique("app"))
    await servers.delete_queues(name)


@pytest.fixture
async def amqp(amqp_app):
    """Its `join` opens one more transport of a new app."""
    yield (network := Network(servers.broker_url(), amqp_app))
    await network.close()
