from contextlib import closing

import pytest

from tests.observability.receiver import Receiver


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver
