import pytest

from tests.support.box import Box


@pytest.fixture(params=["grpc", "http"])
def via(request):
    return request.param


@pytest.fixture
def box(server, via):
    return Box.create(server, via)
