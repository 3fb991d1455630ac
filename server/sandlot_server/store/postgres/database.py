"""Connections. A statement is tried again if its connection breaks, so each must be repeatable."""

import asyncio
import itertools
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self, TypeVar

import anyio
import asyncpg

from sandlot_server.errors import ResourceExhausted, SandlotError, Unavailable
from sandlot_server.store.postgres.connecting import Connection, Connector

T = TypeVar("T")

ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
# The database is restarting, failing over or out of reach, or the statement met another.
_TRANSIENT = (
    OSError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TransactionRollbackError,
    asyncpg.TooManyConnectionsError,
    asyncpg.ReadOnlySQLTransactionError,
)
RETRY_SECONDS = 0.2

_STATEMENT_SECONDS = 120


def unavailable(cause: object) -> Unavailable:
    return Unavailable("STORE_UNAVAILABLE", f"The database is out of reach ({cause}). Try again.")


def storable(text: str) -> str:
    """PostgreSQL's text cannot hold NUL. No id of ours has one, nor this stand-in."""
    return text.replace("\0", "\uffff")


class Database:
    """A pool, which connects on first use."""

    def __init__(self, url: str, size: int, patience_seconds: float) -> None:
        self.connect = Connector(url).connect
        self._patience_seconds = patience_seconds
        self._pool = asyncpg.create_pool(
            min_size=0, max_size=size, connect=lambda *_, **__: self.connect(), reset=_keep_as_it_is
        )
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        await self._pool
        return self

    async def fetch(self, sql: str, *values: object) -> list[asyncpg.Record]:
        values = tuple(storable(value) if isinstance(value, str) else value for value in values)
        return await self.run(lambda db, _: db.fetch(_numbered(sql), *values))

    async def run(self, work: Callable[[Connection, bool], Awaitable[T]]) -> T:
        """`work` is told whether it has been tried before."""
        # In a task of its own, since a caller that is cancelled in mid-statement would cost the connection.
        task = asyncio.create_task(self._persist(work))
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return await asyncio.shield(task)

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*self._tasks, return_exceptions=True)
        self._pool.terminate()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # nobody may be waiting for it any more

    async def _persist(self, work: Callable[[Connection, bool], Awaitable[T]]) -> T:
        deadline, again = anyio.current_time() + self._patience_seconds, False
        while True:
            try:
                async with asyncio.timeout(_STATEMENT_SECONDS):
                    return await self._attempt(work, again)
            except _TRANSIENT as error:
                if anyio.current_time() >= deadline:
                    raise unavailable(str(error) or "it did not answer") from None
            except ERRORS as error:
                raise _explain(error) from None
            again = True
            await asyncio.sleep(RETRY_SECONDS)

    async def _attempt(self, work: Callable[[Connection, bool], Awaitable[T]], again: bool) -> T:
        db: Any
        async with self._pool.acquire() as db:
            try:
                return await work(db, again)
            except BaseException as error:
                if _is_lost(db) and isinstance(error, asyncpg.InterfaceError):
                    raise ConnectionResetError(str(error)) from None
                with suppress(asyncpg.InterfaceError):
                    db.terminate()  # after a failover it may lead to a database that only reads
                raise


def _is_lost(db: Connection) -> bool:
    with suppress(asyncpg.InterfaceError):  # the pool has taken it back
        return db.is_closed()
    return True


async def _keep_as_it_is(_: object) -> None:
    """No statement changes a setting, so a reset would only cost a round trip."""


def _explain(error: Exception) -> SandlotError:
    if isinstance(error, asyncpg.DiskFullError):
        return ResourceExhausted(
            "DISK_FULL", "The database's disk is full. Free some space, or delete sessions."
        )
    # Its first line only: the others can quote the values.
    cause = str(error).partition("\n")[0][:300]
    return Unavailable("STORE_FAILED", f"The database refused a statement: {cause}. Check its log.")


@lru_cache(maxsize=256)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
