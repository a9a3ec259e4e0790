"""Every adapter passes its port's contract."""

import subprocess
import sys

import pytest

from durabbit.testing import contracts
from tests.support import servers
from tests.support.proxy import changed


class TestMemory(contracts.StoreContract):
    @pytest.fixture
    def store_url(self):
        return f"memory://{servers.unique('store')}"


class TestSQLite(contracts.StoreContract):
    @pytest.fixture
    def store_url(self, tmp_path):
        return f"sqlite:///{tmp_path}/durabbit.db"


class TestPostgres(contracts.ServerStoreContract):
    @pytest.fixture
    def store_url(self, postgres_url):
        return postgres_url

    @pytest.fixture
    def unreachable_url(self, store_url, closed_port):
        return changed(store_url, port=closed_port)

    @pytest.fixture
    def refused_url(self, store_url):
        return changed(store_url, login="nobody:wrong")


class TestEmbedded(contracts.TransportContract):
    @pytest.fixture
    def broker_url(self):
        return "embedded://"


class TestAmqp(contracts.BrokerContract):
    @pytest.fixture
    def broker_url(self):
        return servers.broker_url()

    @pytest.fixture
    def app_name(self, amqp_app):
        return amqp_app

    @pytest.fixture
    def unreachable_url(self, broker_url, closed_port):
        return changed(broker_url, port=closed_port)

    @pytest.fixture
    def refused_url(self, broker_url):
        return changed(broker_url, login="nobody:wrong")


def test_only_the_contracts_import_pytest():
    script = "import sys, durabbit, durabbit.testing; sys.exit('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
