import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster(postgres):
    with Cluster(postgres) as running:
        yield running


@pytest.fixture(scope="module")
def _trio(postgres):
    with Cluster(postgres) as running:
        running.start(3, http=True, lease_seconds=60)
        running.address = running.balancer()
        yield running


@pytest.fixture
def trio(_trio):
    """Three replicas behind Envoy, for tests that harm none of them."""
    yield _trio
    _trio.replicas[0].check_and_clear()
    assert _trio.sql("SELECT count(*) FROM leases") == "0"
