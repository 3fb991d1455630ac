from contextlib import asynccontextmanager
from functools import partial

import pytest

from sandlot_server.store.redis.store import open_redis
from sandlot_server.store.sqlite import open_memory, open_sqlite
from tests.conformance.stores.building import open_replica

POSTGRES = pytest.param("postgres", marks=pytest.mark.system)
REDIS = pytest.param("redis", marks=pytest.mark.system)


@pytest.fixture(params=["sqlite", "memory", POSTGRES, REDIS])
def kind(request):
    return request.param


@pytest.fixture
def open_store(kind, request, tmp_path):
    """Opens the same store each time, if it is of a kind that lasts."""
    if kind == "sqlite":
        return lambda: open_sqlite(tmp_path / "store.db")
    if kind == "memory":
        return open_memory
    if kind == "redis":
        return partial(open_redis, request.getfixturevalue("redis").url)
    url = request.getfixturevalue("postgres").new_database()

    @asynccontextmanager
    async def open_it():
        async with open_replica(url) as (store, _):
            yield store

    return open_it


@pytest.fixture
async def store(open_store):
    async with open_store() as store:
        yield store
