"""The part of the Store contract that is PostgreSQL's own."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import asyncpg

from sandlot_server.errors import FailedPrecondition, SandlotError
from sandlot_server.store.base import session_exists
from sandlot_server.store.contract import Batch, Leases, Store, StoredEvent, no_such_session
from sandlot_server.store.index import Changes
from sandlot_server.store.postgres import schema
from sandlot_server.store.postgres.connecting import Connection, Connector
from sandlot_server.store.postgres.database import ERRORS, RETRY_SECONDS, Database, storable
from sandlot_server.store.postgres.leases import RENEWALS_PER_LEASE, Member, PostgresLeases
from sandlot_server.store.postgres.writer import Writer
from sandlot_server.store.sql import IS_AT_REST, IS_DRAFT, UNFINISHED_SESSIONS, SqlStore
from sandlot_server.store.url import check_url

_READERS = 5
_LEAVE_SECONDS = 2


@asynccontextmanager
async def open_postgres(url: str, replica: Member) -> AsyncIterator[tuple[Store, Leases]]:
    """Uses eight connections at most: the readers, and one each to write, to renew and to listen."""
    where = check_url(url)
    try:
        await _prepare(url)
    except (*ERRORS, ValueError) as error:
        cause = str(error).partition("\n")[0] or "it did not answer"
        message = f"Cannot use the database at {where}: {cause}. Check --store, and that it is running."
        raise FailedPrecondition("BAD_STORE", message) from None
    async with AsyncExitStack() as stack:
        readers, writing = [
            await stack.enter_async_context(Database(url, size, replica.lease_seconds))
            for size in (_READERS, 1)
        ]
        leases = PostgresLeases(replica, readers, url)
        writer = Writer(writing, leases.name, leases.run)
        store = PostgresStore(readers, writer, leases, replica.lease_seconds)
        await leases.join()
        async with anyio.create_task_group() as tasks:
            for work in (
                leases.renew_forever,
                writer.write_forever,
                store.listen_forever,
                store.tidy_forever,
            ):
                tasks.start_soon(work)
            try:
                yield store, leases
            finally:
                tasks.cancel_scope.cancel()
                writer.abandon()
                with anyio.move_on_after(_LEAVE_SECONDS, shield=True), suppress(SandlotError):
                    await leases.leave()


async def _prepare(url: str) -> None:
    connector = Connector(url)
    try:
        await connector.require_own_backends()
    except ssl.SSLCertVerificationError as error:
        why = "channel_binding=require is met by verifying it, and " * connector.verifies_for_channel_binding
        raise ValueError(
            f"its certificate is not trusted ({why}{error.verify_message}). Name its authority in sslrootcert"
        ) from None
    db = await connector.connect()
    try:
        await schema.migrate(db)
    finally:
        db.terminate()


class PostgresStore(SqlStore):
    feed_poll_seconds = 0.2

    def __init__(
        self, database: Database, writer: Writer, leases: PostgresLeases, lease_seconds: float
    ) -> None:
        super().__init__()
        self._db, self._writer, self._leases, self._lease_seconds = database, writer, leases, lease_seconds
        # The newest events in memory are the log's end only while no other replica can append.
        leases.on_release = self._tails.clear
        leases.on_lapse = writer.abandon

    async def read(self, session_id: str, after: int, limit: int, max_bytes: int) -> Sequence[StoredEvent]:
        self._leases.check()
        return await super().read(session_id, after, limit, max_bytes)

    async def existing_sessions(self, session_ids: Collection[str]) -> set[str]:
        rows = await self._rows("SELECT id FROM sessions WHERE id = ANY(?)", list(map(storable, session_ids)))
        return {session_id for (session_id,) in rows}

    async def unfinished_sessions(self, now_ns: int) -> Sequence[str]:
        sql = f"""{UNFINISHED_SESSIONS} AND NOT EXISTS (
                      SELECT FROM leases l JOIN replicas r ON r.name = l.holder
                      WHERE l.sandbox = s.sandbox AND r.name <> ?
                  )"""
        rows = await self._rows(sql, now_ns.to_bytes(8), self._leases.name)
        return [session_id for (session_id,) in rows]

    async def read_content(self, session_id: str, content_id: str, offset: int, size: int) -> bytes | None:
        sql = """SELECT substring(data, part.start, part.size)
                 FROM (SELECT * FROM contents WHERE session = ? AND id = ?) content,
                      (VALUES (?::integer, ?::integer)) part (start, size)"""
        longest = (1 << 30) - 1  # that a value can be
        start, size = min(offset, longest) + 1, min(size, longest)
        rows = await self._rows(sql, content_id, start, size, session_id=session_id)
        return rows[0][0] if rows else None

    async def publish(self, draft_id: str, session_id: str) -> None:
        sql = "SELECT position FROM sessions WHERE position = ?"
        [(position,)] = await self._rows(sql, session_id=draft_id)

        async def rename(db: Connection, _: bool) -> None:
            try:
                sql = "UPDATE sessions SET id = $1 WHERE position = $2 RETURNING true"
                if not await db.fetchval(sql, session_id, position):
                    raise no_such_session(draft_id)
            except asyncpg.UniqueViolationError:
                raise session_exists(session_id) from None

        await self._db.run(rename)

    async def delete_session(self, session_id: str) -> None:
        sql = "SELECT position FROM sessions WHERE position = ?"
        [(position,)] = await self._rows(sql, session_id=session_id)
        try:
            await self._change("DELETE FROM sessions WHERE position = ?", position)
        finally:
            self._tails.drop(session_id)

    async def feed_head(self) -> int:
        return int(
            (await self._rows("SELECT feed_position(pg_snapshot_xmin(pg_current_snapshot())) - 1"))[0][0]
        )

    async def size(self) -> int:
        return int((await self._rows("SELECT coalesce(sum(bytes), 0) FROM sessions"))[0][0])

    async def size_in_use(self) -> int:
        sql = f"SELECT coalesce(sum(bytes), 0) FROM sessions s WHERE NOT {IS_AT_REST}"
        return int((await self._rows(sql))[0][0])

    async def check_room(self) -> None:
        """The database's disk is not ours to see. When it is full, appends say so."""

    async def listen_forever(self) -> None:
        """Wakes watchers when another replica appends. A notification is only a hint that saves a wait."""
        while True:
            with suppress(*ERRORS):
                await self._listen(await self._db.connect())
            await anyio.sleep(RETRY_SECONDS)

    async def tidy_forever(self) -> None:
        """Erases the drafts of replicas that died, this one's former run included."""
        sql = f"DELETE FROM sessions s WHERE {IS_DRAFT} AND creator NOT IN (SELECT run FROM replicas)"
        while True:
            with suppress(SandlotError):
                await self._change(sql)
            await anyio.sleep(self._lease_seconds)

    async def _listen(self, db: Connection) -> None:
        lost = anyio.Event()
        db.add_termination_listener(lambda _: lost.set())
        try:
            await db.add_listener("sandlot", self._notified)
            while not lost.is_set():
                with anyio.fail_after(self._lease_seconds):
                    await self._wake_those_behind(db)
                with anyio.move_on_after(self._lease_seconds / RENEWALS_PER_LEASE):
                    await lost.wait()
        finally:
            db.terminate()

    def _notified(self, _db: object, _pid: int, _channel: str, payload: object) -> None:
        run, head, session_id = str(payload).split(" ", 2)
        if run != self._leases.run:
            self._tails.drop(session_id, float(head))

    async def _wake_those_behind(self, db: Connection) -> None:
        cursors = self._tails.cursors()
        sql = """SELECT w.id FROM unnest($1::text[], $2::bigint[]) w (id, after)
                 LEFT JOIN sessions s USING (id) WHERE s.id IS NULL OR s.last_sequence > w.after"""
        for (session_id,) in await db.fetch(sql, list(map(storable, cursors)), list(cursors.values())):
            self._tails.drop(session_id)

    def _commit(self, session_id: str, batch: Batch, changes: Changes) -> asyncio.Future[None]:
        member = self._leases.check()
        committed = self._writer.submit(session_id, batch, changes)
        if not member:
            self._writer.abandon()
        return committed

    async def _change(self, sql: str, *values: object) -> object:
        return await self._db.fetch(sql, *values)

    async def _rows(
        self, sql: str, *values: object, session_id: str | None = None, max_bytes: int | None = None
    ) -> Sequence[Any]:
        if max_bytes is not None:
            before = "sum(octet_length(data)) OVER (ROWS UNBOUNDED PRECEDING) - octet_length(data)"
            sql = f"SELECT * FROM (SELECT *, {before} AS before FROM ({sql}) found) sized WHERE before < ?"
            values = (*values, max(max_bytes, 1))
        if session_id is not None:
            # One round trip: no row means no session, and a row of NULLs that the query found nothing.
            sql = f"""SELECT found.* FROM sessions its
                      LEFT JOIN LATERAL ({sql.replace("?", "its.position", 1)} OFFSET 0) found ON true
                      WHERE its.id = ?"""
            values = (*values, session_id)
        rows = await self._db.fetch(sql, *values)
        if session_id is not None and not rows:
            raise no_such_session(session_id)
        return [row if max_bytes is None else row[:-1] for row in rows if row[0] is not None]
