"""Records stores with a fork, an import and a child. Run it with the release's Python and a folder."""

import gzip
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from sandlot import v1 as pb
from tests.support.archives import download, upload
from tests.support.postgres import run_postgres
from tests.support.released import Released
from tests.support.server import FORKABLE_AGENT
from tests.tools.test_delegation import Parent, delegate

CONFIG = f'{FORKABLE_AGENT}\n[profiles.helper]\nagent = "fake"\n'


def record(server):
    session = server.start().session("forkable", id="source")
    session.ask("USAGE 100 1 0 0.5")
    session.ask("USAGE 10 1 0 0.25")
    session.fork(id="fork").ask("USAGE 5 1")
    upload(server, download(session), id="imported")
    parent = Parent(server, "helper", id="parent")
    delegate(parent, "helper: USAGE 1000 1 0 1").result()
    for each in server.stub.ListSessions(pb.ListSessionsRequest()).sessions:
        server.driver(each.id).call("SuspendSession")
    server.stop()


if __name__ == "__main__":
    python, folder = sys.argv[1], Path(sys.argv[2])
    record(server := Released(python, CONFIG))
    with closing(sqlite3.connect(server.data_dir / "sandlot.db")) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    (folder / "family.db.gz").write_bytes(gzip.compress((server.data_dir / "sandlot.db").read_bytes()))
    server.discard()
    with run_postgres() as postgres:
        env = {
            "SANDLOT_STORE": (url := postgres.new_database()),
            "SANDLOT_SECRETS_KEY": "the-key-of-the-record",
        }
        record(server := Released(python, CONFIG, env=env, listen="127.0.0.1:0"))
        server.discard()
        dump = subprocess.check_output(
            ["pg_dump", "--no-owner", "--inserts", "--no-comments", url], text=True
        )
    lines = [line for line in dump.splitlines(keepends=True) if not line.startswith(("--", "\\"))]
    (folder / "family.sql.gz").write_bytes(gzip.compress("".join(lines).encode()))
