"""The stored format. A change is a further migration; the file's `user_version` counts those applied."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sandlot_server.errors import FailedPrecondition

MIGRATIONS = [
    """
    CREATE TABLE sessions (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        last_sequence INTEGER NOT NULL DEFAULT 0,
        snapshot_sequence INTEGER NOT NULL DEFAULT 0,
        state INTEGER NOT NULL DEFAULT 0,
        update_ns INTEGER NOT NULL DEFAULT 0,
        usage BLOB NOT NULL DEFAULT x''
    );
    CREATE TABLE events (
        session INTEGER NOT NULL,
        sequence INTEGER NOT NULL,
        turn_id TEXT NOT NULL,
        payload INTEGER NOT NULL,
        data BLOB NOT NULL,
        PRIMARY KEY (session, sequence)
    );
    CREATE TABLE resources (
        session INTEGER NOT NULL,
        kind INTEGER NOT NULL,
        id TEXT NOT NULL,
        turn_id TEXT NOT NULL,
        first_sequence INTEGER NOT NULL,
        last_sequence INTEGER NOT NULL,
        open INTEGER NOT NULL,
        PRIMARY KEY (session, kind, id)
    );
    CREATE INDEX resources_in_order ON resources (session, kind, first_sequence);
    CREATE INDEX open_resources ON resources (session, kind, first_sequence) WHERE open;
    CREATE TABLE contents (
        session INTEGER NOT NULL, id TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (session, id)
    );
    CREATE TABLE notes (
        session INTEGER NOT NULL, name TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (session, name)
    );
    CREATE TABLE records (
        kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (kind, key)
    );
    """,
    """
    CREATE INDEX wake_times ON notes (value, session) WHERE name = 'wake' AND length(value) > 0;
    """,
]

SESSION_TABLES = ("events", "resources", "contents", "notes")


def stored_version(path: Path) -> int:
    """Looks without writing, so that a file that is refused stays as it was."""
    if not path.exists():
        return 0
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version == 0 and db.execute("SELECT 1 FROM sqlite_schema").fetchone():
            raise FailedPrecondition("BAD_STORE", f"{path} is another program's database. Use another path.")
    if version > len(MIGRATIONS):
        raise FailedPrecondition(
            "STORE_TOO_NEW",
            f"{path} was written by a newer Sandlot (format {version}; this one reads up to "
            f"{len(MIGRATIONS)}), and has been left untouched. Upgrade Sandlot, or use another data folder.",
        )
    return version


def migrate(db: sqlite3.Connection, version: int) -> None:
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        db.executescript(f"BEGIN; {script} PRAGMA user_version = {number}; COMMIT;")
