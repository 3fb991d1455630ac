"""Stores a session with checkpoints and a rewind as this version does, with its workspace.

With each new stored format: python -m tests.compatibility.record_checkpoints tests/compatibility/VERSION
"""

import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tests.compatibility.record import ENV
from tests.support.server import Server

SESSION = "changed"
FILES = {".gitignore": ".env\n", ".env": "KEY=1\n", "text": "".join(f"{number}\n" for number in range(1, 10))}
TURNS = {"first": "sed -i s/1/one/ text; rm .gitignore", "second": "echo made > made", "third": "touch late"}


def new_workspace():
    """Its path always has the same length, so a test can put its own in the stored bytes."""
    return tempfile.TemporaryDirectory(prefix="sandlot-checkpoints-", dir="/tmp")


def record(folder):
    with closing(Server(env=ENV)) as server, new_workspace() as workspace:
        for name, text in FILES.items():
            Path(workspace, name).write_text(text)
        session = server.start().session(id=SESSION, cwd=workspace)
        for turn_id, line in TURNS.items():
            session.run(f"RUN {line}", id=turn_id)
        session.call("RewindSession", turn_id="third", id="back")
        assert server.stop() == 0

        def anonymous(entry):
            return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

        with tarfile.open(folder / "checkpoints.tar.gz", "w:gz") as archive:
            archive.add(workspace, "workspace", filter=anonymous)
            for path in [server.data_dir / "sandlot.db", *server.data_dir.glob("sandboxes/*/checkpoints")]:
                archive.add(path, path.relative_to(server.folder), filter=anonymous)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
