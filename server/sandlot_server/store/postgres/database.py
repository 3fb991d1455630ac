"""Connections. A statement is tried again if its connection breaks, so each must be repeatable."""

import asyncio
import itertools
import re
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import asyncpg

from sandlot_server.errors import ResourceExhausted, SandlotError, Unavailable

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

T = TypeVar("T")

ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)
# The database is restarting, failing over or out of reach, or the statement met another.
PASSING = (
    OSError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TransactionRollbackError,
    asyncpg.TooManyConnectionsError,
    asyncpg.ReadOnlySQLTransactionError,
)
RETRY_SECONDS = 0.2

_CONNECT_SECONDS = 10
_STATEMENT_SECONDS = 120
_SETTINGS = {
    "application_name": "sandlot",
    "search_path": "sandlot",
    "jit": "off",
    "default_transaction_isolation": "read committed",
    "idle_in_transaction_session_timeout": "30s",
    "tcp_user_timeout": "60s",  # a listener that reads nothing would let notifications pile up
}


def unavailable(cause: object) -> Unavailable:
    return Unavailable("STORE_UNAVAILABLE", f"The database is out of reach ({cause}). Try again.")


def storable(text: str) -> str:
    """PostgreSQL's text cannot hold NUL. No id of ours has one, nor this stand-in."""
    return text.replace("\0", "\uffff")


class Database:
    """A pool, which connects on first use."""

    def __init__(self, url: str, size: int, patience_seconds: float) -> None:
        self._url = url
        self._patience_seconds = patience_seconds
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Connection] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    async def connect(self) -> Connection:
        return await asyncpg.connect(self._url, timeout=_CONNECT_SECONDS, server_settings=_SETTINGS)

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

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*self._tasks, return_exceptions=True)
        while self._idle:
            self._idle.pop().terminate()

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # nobody may be waiting for it any more

    async def _persist(self, work: Callable[[Connection, bool], Awaitable[T]]) -> T:
        deadline, again = anyio.current_time() + self._patience_seconds, False
        while True:
            try:
                async with asyncio.timeout(_STATEMENT_SECONDS), self._slots:
                    return await self._attempt(work, again)
            except PASSING as error:
                if anyio.current_time() >= deadline:
                    raise unavailable(str(error) or "it did not answer") from None
            except ERRORS as error:
                raise _explain(error) from None
            again = True
            await asyncio.sleep(RETRY_SECONDS)

    async def _attempt(self, work: Callable[[Connection, bool], Awaitable[T]], again: bool) -> T:
        self._idle = [db for db in self._idle if not db.is_closed()]
        db = self._idle.pop() if self._idle else await self.connect()
        try:
            result = await work(db, again)
        except BaseException as error:
            lost = isinstance(error, asyncpg.InterfaceError) and db.is_closed()
            db.terminate()
            if lost:
                raise ConnectionResetError(str(error)) from None
            raise
        self._idle.append(db)
        return result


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
