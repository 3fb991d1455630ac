"""Keeps SQLite off the event loop: one thread commits all waiting writes together, and others read."""

import asyncio
import queue
import sqlite3
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import anyio

from sandlot_server.errors import FailedPrecondition, SandlotError, Unavailable, disk_full
from sandlot_server.store.sqlite import schema
from sandlot_server.store.sqlite.checkpointer import Checkpointer
from sandlot_server.store.sqlite.reserve import Reserve

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

# The log starts over only once all of it is copied. If commits leave no gap, the writer copies the rest.
_MAX_LOG_PAGES = 4000
_CACHE_KIB = 512  # for each connection. The system caches the file too


class _Job(NamedTuple):
    work: Work[Any]
    alone: bool
    sync: bool
    result: asyncio.Future[Any]


class Database:
    def __init__(self, path: Path, survive_power_loss: bool) -> None:
        self._path = path
        self._sync_all = survive_power_loss
        self.reserve = Reserve(path.with_name(f"{path.name}-reserve"))
        if self.reserve.disk_is_full():
            self.reserve.release()
        try:
            version = schema.stored_version(path)
            path.touch(0o600)
            self._writer = self._connect()
            self._writer.executescript(f"""
                {"PRAGMA auto_vacuum = INCREMENTAL;" if version == 0 else ""}
                PRAGMA journal_mode = WAL;
                PRAGMA journal_size_limit = {16 << 20};
                PRAGMA wal_autocheckpoint = {_MAX_LOG_PAGES};
                PRAGMA synchronous = FULL;
                PRAGMA secure_delete = ON;
            """)
            schema.migrate(self._writer, version)
        except (sqlite3.Error, OSError) as error:
            raise FailedPrecondition(
                "BAD_STORE", f"Cannot open {path}: {error}. Check the disk, or use another data folder."
            ) from None
        self.reserve.take()
        self._checkpointer = Checkpointer(self._connect())
        self._readers: list[sqlite3.Connection] = []
        self._reader_slots = anyio.CapacityLimiter(3)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._write_forever, name="sqlite-writer", daemon=True)
        self._thread.start()

    def write(self, work: Work[T], *, alone: bool = False, sync: bool = True) -> asyncio.Future[T]:
        """Runs `work` in a shared transaction, or `alone` outside any.

        It may raise SandlotError only before it has changed anything. Without `sync` it does not wait for the
        disk, which it reaches with the next write that does.
        """
        result: asyncio.Future[T] = self._loop.create_future()
        self._jobs.put(_Job(work, alone, sync or self._sync_all, result))
        return result

    async def read(self, work: Work[T]) -> T:
        def run() -> T:
            try:
                db = self._readers.pop()
            except IndexError:
                db = self._connect()
            try:
                db.execute("BEGIN")  # one snapshot for all of its statements
                return work(db)
            finally:
                db.rollback()
                self._readers.append(db)

        try:
            return await anyio.to_thread.run_sync(run, limiter=self._reader_slots)
        except sqlite3.Error as error:
            raise Unavailable("STORE_FAILED", f"Cannot read the store: {error}. Check the disk.") from error

    @property
    def has_room(self) -> bool:
        return self.reserve.held

    async def check_room(self) -> None:
        if not (self.reserve.held or await anyio.to_thread.run_sync(self.reserve.take)):
            raise disk_full()

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._checkpointer.close()
        for db in (*self._readers, self._writer):
            db.close()

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        db.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        return db

    def _write_forever(self) -> None:
        while True:
            waiting = [self._jobs.get()]
            while not self._jobs.empty():
                waiting.append(self._jobs.get())
            jobs = [job for job in waiting if job]
            groups = [[job for job in jobs if not job.alone], *([job] for job in jobs if job.alone)]
            for group in filter(None, groups):
                with self._checkpointer.lock if group[0].alone else nullcontext():
                    self._loop.call_soon_threadsafe(_deliver, group, self._commit(group))
            self._checkpointer.wake()
            if None in waiting:
                return

    def _commit(self, group: list[_Job]) -> list[Any]:
        """Each job's result, or its exception."""
        results: list[Any] = []
        try:
            level = "FULL" if any(job.sync for job in group) else "NORMAL"
            self._writer.execute(f"PRAGMA synchronous = {level}")
            if not group[0].alone:
                self._writer.execute("BEGIN IMMEDIATE")
            for job in group:
                try:
                    results.append(job.work(self._writer))
                except SandlotError as refusal:
                    results.append(refusal)
            self._writer.commit()
        except Exception as error:
            with suppress(sqlite3.Error):
                self._writer.rollback()
            return [self._explain(error) for _ in group]
        return results

    def _explain(self, error: Exception) -> SandlotError:
        if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL or self.reserve.disk_is_full():
            self.reserve.release()
            return disk_full()
        return Unavailable("STORE_FAILED", f"Cannot write to the store: {error}. Check the disk.")


def _deliver(group: list[_Job], results: list[Any]) -> None:
    for job, result in zip(group, results, strict=True):
        if job.result.cancelled():
            continue
        if isinstance(result, Exception):
            job.result.set_exception(result)
        else:
            job.result.set_result(result)
