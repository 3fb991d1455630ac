"""The stored format. A change is a further numbered file, which running replicas must survive."""

import re
from pathlib import Path

from sandlot_server.errors import FailedPrecondition
from sandlot_server.store import past
from sandlot_server.store.postgres.connecting import Connection

MIGRATIONS = [file.read_text() for file in sorted(Path(__file__).parent.glob("*.sql"))]

_LOCK = int.from_bytes(b"sandlot")
_KEEP_FEED_RISING = """
    UPDATE feed_clock SET shift = shift + ((ahead >> 16) + 1 << 16)
    FROM (SELECT max(position) - feed_position(pg_snapshot_xmax(pg_current_snapshot())) AS ahead FROM feed) f
    WHERE ahead >= 0
"""


async def migrate(db: Connection) -> None:
    """Replicas that start together take turns, and all but the first find nothing to do."""
    async with db.transaction(isolation="read_committed"):
        await db.execute("SELECT pg_advisory_xact_lock($1)", _LOCK)
        # CREATE ... IF NOT EXISTS would ask for rights that a later start need not have.
        if not await db.fetchval("SELECT true FROM pg_namespace WHERE nspname = 'sandlot'"):
            await db.execute("CREATE SCHEMA sandlot")
        tables = "SELECT true FROM pg_tables WHERE schemaname = 'sandlot' AND tablename = 'migrations'"
        if not await db.fetchval(tables):
            await db.execute("CREATE TABLE sandlot.migrations (version integer PRIMARY KEY)")
        version = await db.fetchval("SELECT coalesce(max(version), 0) FROM sandlot.migrations")
        if version > len(MIGRATIONS):
            raise FailedPrecondition(
                "STORE_TOO_NEW",
                f"The database was written by a newer Sandlot (format {version}; this one reads up to "
                f"{len(MIGRATIONS)}), and has been left untouched. Upgrade Sandlot, or use another database.",
            )
        if version and not await db.fetchval("SELECT to_regclass('sandlot.sessions')"):
            # Behind a pooler that dropped its search path, 0.1.0 put everything there.
            for kind, name in re.findall(r"(?m)^CREATE (TABLE|FUNCTION|TYPE) (\w+)", MIGRATIONS[0]):
                await db.execute(f"ALTER {kind} public.{name} SET SCHEMA sandlot")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            await db.execute(f"{script}; INSERT INTO sandlot.migrations VALUES ({number})")
            if number == 2:
                await _fill_from_logs(db)
        await db.execute(_KEEP_FEED_RISING)


async def _fill_from_logs(db: Connection) -> None:
    spend = past.PastSpend()
    for position, session_id in await db.fetch(past.SESSIONS):
        events = [data for (data,) in await db.fetch(past.EVENTS.format(position))]
        await db.execute(
            "INSERT INTO spend SELECT * FROM unnest($1::spend[])", list(spend.rows(session_id, events))
        )
    requests = [past.inbox_row(*row) for row in await db.fetch(past.OPEN_REQUESTS)]
    await db.executemany("INSERT INTO inbox VALUES ($1, $2, $3, $4)", requests)
