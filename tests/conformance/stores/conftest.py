from contextlib import asynccontextmanager

import pytest

from sandlot_server.store.sqlite import open_memory, open_sqlite
from tests.conformance.stores.building import open_replica

POSTGRES = pytest.param("postgres", marks=pytest.mark.system)


@pytest.fixture(params=["sqlite", "memory", POSTGRES])
def kind(request):
    return request.param


@pytest.fixture
def open_store(kind, request, tmp_path):
    """Opens the same store each time, if it is of a kind that lasts."""
    if kind == "sqlite":
        return lambda: open_sqlite(tmp_path / "store.db")
    if kind == "memory":
        return open_memory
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
