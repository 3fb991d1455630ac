"""The part of the Store contract that is SQLite's own."""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import filelock

from sandlot_server.errors import FailedPrecondition, ResourceExhausted, SandlotError
from sandlot_server.scoping import project_of
from sandlot_server.store.base import out_of_sequence, session_exists
from sandlot_server.store.contract import DRAFT_PREFIX, Batch, Store, no_such_session
from sandlot_server.store.index import Changes, spend_row
from sandlot_server.store.sql import IS_AT_REST, IS_DRAFT, SqlStore
from sandlot_server.store.sqlite.database import Database, Work
from sandlot_server.store.sqlite.memory import MemoryDatabase
from sandlot_server.store.sqlite.schema import INSERT_SPEND, SESSION_TABLES
from sandlot_server.store.tails import take

_ROW_BYTES = 100  # its key, and its entries in indexes
_ERASE_ROWS = 200  # at a time, so that erasing a long session holds up no other
_VACUUM_PAGES = 1000


def _alone_with(path: Path) -> AbstractContextManager[object]:
    """A second server would take the first one's running turns for the remains of a crash."""
    try:
        return filelock.FileLock(f"{path.resolve()}-lock").acquire(blocking=False)
    except filelock.Timeout:
        cause = f"{path} is in use by another server. Servers can share only a PostgreSQL store."
        raise FailedPrecondition("STORE_IN_USE", cause) from None


@asynccontextmanager
async def open_sqlite(path: Path, *, survive_power_loss: bool = False) -> AsyncIterator[Store]:
    with _alone_with(path), closing(Database(path, survive_power_loss)) as database:
        store = SqliteStore(database)
        with suppress(SandlotError):  # a full disk must not keep the server from starting
            await store.erase_drafts()
        yield store


@asynccontextmanager
async def open_memory() -> AsyncIterator[Store]:
    with closing(MemoryDatabase()) as database:
        yield SqliteStore(database)


class SqliteStore(SqlStore):
    def __init__(self, database: Database | MemoryDatabase) -> None:
        super().__init__()
        self._db = database

    async def existing_sessions(self, session_ids: Collection[str]) -> set[str]:
        sql = "SELECT id FROM sessions WHERE id IN (SELECT value FROM json_each(?))"
        return {session_id for (session_id,) in await self._rows(sql, json.dumps(list(session_ids)))}

    async def read_content(self, session_id: str, content_id: str, offset: int, size: int) -> bytes | None:
        def query(db: Connection) -> bytes | None:
            sql = "SELECT rowid FROM contents WHERE session = ? AND id = ?"
            if (row := db.execute(sql, (_position(db, session_id), content_id)).fetchone()) is None:
                return None
            with db.blobopen("contents", "data", row[0], readonly=True) as blob:
                blob.seek(min(offset, len(blob)))
                return blob.read(size)

        return await self._db.read(query)

    async def publish(self, draft_id: str, session_id: str) -> None:
        await self._db.write(partial(_rename, draft_id, session_id))

    async def delete_session(self, session_id: str) -> None:
        def hide(db: Connection) -> int:
            position = _rename(session_id, DRAFT_PREFIX + uuid.uuid4().hex, db)
            if not session_id.startswith(DRAFT_PREFIX):
                db.execute("INSERT INTO feed (project, deleted_id) VALUES (?, ?)", (project, session_id))
            return position

        project = project_of(session_id)
        position = await self._write_with_reserve(hide)
        self._tails.drop(session_id)
        self._fed[project].notify()
        await self._erase(position)

    async def feed_head(self) -> int:
        return int((await self._rows("SELECT total(seq) FROM sqlite_sequence WHERE name = 'feed'"))[0][0])

    async def erase_drafts(self) -> None:
        for (position,) in await self._rows(f"SELECT position FROM sessions s WHERE {IS_DRAFT}"):
            await self._erase(position)

    async def size(self) -> int:
        sql = """SELECT (page_count - freelist_count) * page_size
                 FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        return int((await self._rows(sql))[0][0])

    async def size_in_use(self) -> int:
        sizes = " + ".join(
            f"(SELECT total(length({column}) + {_ROW_BYTES}) FROM {table} WHERE session = s.position)"
            for table, column in (("events", "data"), ("contents", "data"), ("notes", "value"))
        )
        return int((await self._rows(f"SELECT total({sizes}) FROM sessions s WHERE NOT {IS_AT_REST}"))[0][0])

    async def check_room(self) -> None:
        await self._db.check_room()

    async def _erase(self, position: int) -> None:
        def erase_some(table: str, db: Connection) -> int:
            # Overwriting needs as much room in the write-ahead log as it erases. The vacuum needs none.
            db.execute(f"PRAGMA secure_delete = {'ON' if self._db.has_room else 'FAST'}")
            sql = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE session = ? LIMIT ?)"
            return db.execute(sql, (position, _ERASE_ROWS)).rowcount

        for table in SESSION_TABLES:
            while await self._write_with_reserve(partial(erase_some, table), sync=False) == _ERASE_ROWS:
                pass
        await self._change("DELETE FROM sessions WHERE position = ?", position)
        while await self._write_with_reserve(_give_space_back, alone=True):
            pass

    def _commit(self, session_id: str, batch: Batch, changes: Changes) -> asyncio.Future[None]:
        # No reply and no step of an agent waits for a delta, and a draft counts only once it is published.
        only_deltas = not (batch.notes or batch.contents or batch.spend) and all(
            event.HasField("item_delta") for event in batch.events
        )
        sync = not (only_deltas or session_id.startswith(DRAFT_PREFIX))
        return self._db.write(partial(_append, session_id, batch, changes), sync=sync)

    async def _change(self, sql: str, *values: object) -> int:
        return await self._write_with_reserve(lambda db: db.execute(sql, values).rowcount)

    async def _write_with_reserve(self, work: Work[int], *, alone: bool = False, sync: bool = True) -> int:
        """For writes that are small or free space. One that finds the disk full frees the reserve."""
        with suppress(ResourceExhausted):
            return await self._db.write(work, alone=alone, sync=sync)
        return await self._db.write(work, alone=alone, sync=sync)

    async def _rows(
        self, sql: str, *values: object, session_id: str | None = None, max_bytes: int | None = None
    ) -> Sequence[Any]:
        def query(db: Connection) -> list[Any]:
            position = () if session_id is None else (_position(db, session_id),)
            with closing(db.execute(sql, (*position, *values))) as rows:
                return rows.fetchall() if max_bytes is None else take(rows, max_bytes)

        return await self._db.read(query)


def _give_space_back(db: Connection) -> bool:
    """Some of it, leaving no copy of erased pages in the write-ahead log. True if there is more."""
    [(before,)] = db.execute("PRAGMA freelist_count")
    db.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES}); PRAGMA wal_checkpoint(TRUNCATE);").close()
    [(after,)] = db.execute("PRAGMA freelist_count")
    return bool(0 < after < before)


def _position(db: Connection, session_id: str) -> int:
    if row := db.execute("SELECT position FROM sessions WHERE id = ?", (session_id,)).fetchone():
        return int(row[0])
    raise no_such_session(session_id)


def _refuse_if_taken(db: Connection, session_id: str) -> None:
    if db.execute("SELECT 1 FROM sessions WHERE id = ?", (session_id,)).fetchone():
        raise session_exists(session_id)


def _rename(old_id: str, new_id: str, db: Connection) -> int:
    position = _position(db, old_id)
    _refuse_if_taken(db, new_id)
    db.execute("UPDATE sessions SET id = ? WHERE position = ?", (new_id, position))
    return position


def _append(session_id: str, batch: Batch, changes: Changes, db: Connection) -> None:
    events = changes.events
    if events and events[0].sequence == 1:
        _refuse_if_taken(db, session_id)
        row = None, 0
    elif not (
        row := db.execute(
            "SELECT position, last_sequence FROM sessions WHERE id = ?", (session_id,)
        ).fetchone()
    ):
        raise no_such_session(session_id)
    position, head = row
    if any(event.sequence != expected for expected, event in enumerate(events, head + 1)):
        raise out_of_sequence(session_id)
    position = position or db.execute("INSERT INTO sessions (id) VALUES (?)", (session_id,)).lastrowid

    db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", [(position, *event) for event in events])
    db.execute(
        """UPDATE sessions SET last_sequence = ?, update_ns = ifnull(?, update_ns), state = ifnull(?, state),
           snapshot_sequence = ifnull(?, snapshot_sequence), usage = ifnull(?, usage) WHERE position = ?""",
        (
            head + len(events),
            changes.update_ns,
            changes.state,
            changes.snapshot_sequence,
            changes.usage,
            position,
        ),
    )
    project = project_of(session_id)
    for place in changes.waiting:
        db.execute("INSERT INTO inbox VALUES (?1, ?3, ?2, ?4)", (project, position, *place))
    if changes.feeds:
        span = project, position, head + 1, head + len(events)
        db.execute("INSERT INTO feed VALUES (NULL, ?, ?, ?, ?, '')", span)
    for spend in batch.spend:
        db.execute(INSERT_SPEND, spend_row(session_id, spend))
    for change in changes.resources:
        db.execute(
            """INSERT INTO resources VALUES (?1, ?2, ?3, ?4, ?5, ?5, ?6)
               ON CONFLICT (session, kind, id) DO UPDATE SET last_sequence = ?5, open = ?6""",
            (position, *change),
        )
    for content in batch.contents.items():
        db.execute("INSERT OR IGNORE INTO contents VALUES (?, ?, ?)", (position, *content))
    for note in batch.notes.items():
        db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?, ?)", (position, *note))
