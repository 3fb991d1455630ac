"""The stored format. A change is a further migration; the file's `user_version` counts those applied."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sandlot_server.errors import FailedPrecondition
from sandlot_server.store import past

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

    ALTER TABLE sessions ADD project TEXT GENERATED ALWAYS AS (
        -- A draft has none.
        CASE instr(id, '~') WHEN 0 THEN 'default' ELSE substr(id, 1, instr(id, '~') - 1) END
    );
    CREATE INDEX sessions_by_project ON sessions (project, position);

    CREATE TABLE inbox (
        project TEXT, time_ns INTEGER, session INTEGER, sequence INTEGER,
        PRIMARY KEY (project, time_ns, session, sequence)
    );
    CREATE INDEX inbox_by_session ON inbox (session, sequence);

    -- A row for each commit that has turns or requests in it, and one for each deletion.
    CREATE TABLE feed (
        position INTEGER PRIMARY KEY AUTOINCREMENT,
        project TEXT NOT NULL,
        session INTEGER,
        first_sequence INTEGER,
        last_sequence INTEGER,
        deleted_id TEXT NOT NULL DEFAULT ''
    );
    CREATE INDEX feed_by_project ON feed (project, position);
    CREATE INDEX feed_by_session ON feed (session);

    CREATE TABLE spend (
        project TEXT, series BLOB, time_ns INTEGER, payer TEXT, agent TEXT, model TEXT, labels TEXT,
        input_tokens REAL, cached_input_tokens REAL, output_tokens REAL, unpriced_tokens REAL,
        tool_calls REAL, working_ns REAL, cost_usd REAL
    );
    CREATE INDEX spend_by_time ON spend (time_ns);
    CREATE TABLE daily_spend (
        project TEXT, series BLOB, day INTEGER, payer TEXT, agent TEXT, model TEXT, labels TEXT,
        input_tokens REAL, cached_input_tokens REAL, output_tokens REAL, unpriced_tokens REAL,
        tool_calls REAL, working_ns REAL, cost_usd REAL,
        PRIMARY KEY (project, day, series)
    ) WITHOUT ROWID;
    CREATE TRIGGER add_to_day AFTER INSERT ON spend BEGIN
        INSERT INTO daily_spend VALUES (
            NEW.project, NEW.series, NEW.time_ns / 86400000000000,
            NEW.payer, NEW.agent, NEW.model, NEW.labels,
            NEW.input_tokens, NEW.cached_input_tokens, NEW.output_tokens, NEW.unpriced_tokens,
            NEW.tool_calls, NEW.working_ns, NEW.cost_usd
        ) ON CONFLICT (project, day, series) DO UPDATE SET
            input_tokens = daily_spend.input_tokens + excluded.input_tokens,
            cached_input_tokens = daily_spend.cached_input_tokens + excluded.cached_input_tokens,
            output_tokens = daily_spend.output_tokens + excluded.output_tokens,
            unpriced_tokens = daily_spend.unpriced_tokens + excluded.unpriced_tokens,
            tool_calls = daily_spend.tool_calls + excluded.tool_calls,
            working_ns = daily_spend.working_ns + excluded.working_ns,
            cost_usd = daily_spend.cost_usd + excluded.cost_usd;
    END;
    CREATE TRIGGER leave_inbox AFTER UPDATE OF open ON resources WHEN NEW.kind >= 3 AND NOT NEW.open BEGIN
        DELETE FROM inbox WHERE session = NEW.session AND sequence = NEW.first_sequence;
    END;
    """,
]

SESSION_TABLES = ("events", "resources", "contents", "notes", "inbox", "feed")
INSERT_SPEND = f"INSERT INTO spend VALUES ({', '.join('?' * 14)})"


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
        db.executescript(f"BEGIN; {script} PRAGMA user_version = {number};")
        if number == 2:
            _fill_from_logs(db)
        db.commit()


def _fill_from_logs(db: sqlite3.Connection) -> None:
    spend = past.PastSpend()
    for position, session_id in db.execute(past.SESSIONS).fetchall():
        events = [data for (data,) in db.execute(past.EVENTS.format(position))]
        db.executemany(INSERT_SPEND, spend.rows(session_id, events))
    requests = [past.inbox_row(*row) for row in db.execute(past.OPEN_REQUESTS)]
    db.executemany("INSERT INTO inbox VALUES (?, ?, ?, ?)", requests)
