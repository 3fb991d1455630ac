import pytest

from tests.gateway import upstream


@pytest.fixture(scope="session")
def _shared_front():
    with upstream.front() as front:
        yield front


@pytest.fixture
def front(_shared_front):
    vars(_shared_front.upstream).update(vars(upstream.Upstream()))
    return _shared_front
