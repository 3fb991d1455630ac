"""Edits a copy of an agent's SQLite database, which the agent or an archive may have filled with anything."""

import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

HEADER = b"SQLite format 3\0"
_MAX_SECONDS = 60


def edited(database: bytes, wal: bytes, edit: Callable[[sqlite3.Connection], None], scratch: Path) -> bytes:
    """One file, with the write-ahead log applied and no trace of replaced values. Raises sqlite3.Error."""
    deadline = time.monotonic() + _MAX_SECONDS
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        (copy := Path(folder, "db")).write_bytes(database)
        Path(folder, "db-wal").write_bytes(wal)
        with closing(sqlite3.connect(copy, isolation_level=None)) as db:
            db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
            db.execute("PRAGMA trusted_schema = OFF")
            db.execute("PRAGMA synchronous = OFF")
            edit(db)
            db.execute("VACUUM")
        return copy.read_bytes()


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
