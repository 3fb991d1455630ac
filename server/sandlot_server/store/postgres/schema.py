"""The stored format. A change is a further numbered file, which running replicas must survive."""

import re
from pathlib import Path

from sandlot_server.errors import FailedPrecondition
from sandlot_server.store.postgres.connecting import Connection

MIGRATIONS = [file.read_text() for file in sorted(Path(__file__).parent.glob("*.sql"))]

_LOCK = int.from_bytes(b"sandlot")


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
