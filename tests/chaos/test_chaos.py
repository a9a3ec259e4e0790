"""A short `make chaos`."""

import pytest

from scripts.servers import PostgreSQL, RabbitMQ
from tests.chaos import faults
from tests.chaos.trial import Trial

FAULTS = [
    faults.worker_killed,
    faults.worker_frozen,
    faults.broker_wiped,
    faults.store_killed,
    faults.store_connections_stalled,
    faults.broker_connections_stalled,
]


@pytest.fixture
def private(tmp_path):
    with PostgreSQL(tmp_path / "store") as store, RabbitMQ(tmp_path / "broker") as broker:
        yield store, broker
        broker.kill()


@pytest.mark.timeout(400)
async def test_nothing_is_lost_in_a_short_storm(private, tmp_path):
    report = await Trial(tmp_path, *private, FAULTS, runs=60, at_once=40, workers=2, calm=0.3).run()
    assert not report.violations, "\n".join(map(str, [report, *report.violations[:20]]))
    assert report.lost == 0
    assert report.cancelled > report.started / 5, report
    assert set(report.faults) == {fault.__name__ for fault in FAULTS}
