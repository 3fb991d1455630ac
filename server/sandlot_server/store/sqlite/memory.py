"""A database that lasts as long as the process. With no disk to wait for, it runs on the event loop."""

import asyncio
import sqlite3
from typing import TypeVar

import anyio

from sandlot_server.store.sqlite import schema
from sandlot_server.store.sqlite.database import Work

T = TypeVar("T")


class MemoryDatabase:
    has_room = True

    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:", isolation_level=None)
        self._db.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA temp_store = MEMORY;")
        schema.migrate(self._db, 0)

    def write(self, work: Work[T], *, alone: bool = False, sync: bool = True) -> asyncio.Future[T]:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        try:
            with self._db:
                if not alone:
                    self._db.execute("BEGIN")
                value = work(self._db)
            result.set_result(value)
        except Exception as error:
            result.set_exception(error)
        return result

    async def read(self, work: Work[T]) -> T:
        await anyio.lowlevel.checkpoint()
        return work(self._db)

    async def check_room(self) -> None:
        """Only the retention policy bounds it."""

    def close(self) -> None:
        self._db.close()
