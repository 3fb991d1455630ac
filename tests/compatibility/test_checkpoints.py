"""Checkpoints that a release stored still diff and rewind."""

import re
import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.compatibility.record import ENV
from tests.compatibility.record_checkpoints import FILES, SESSION, new_workspace
from tests.support.server import Server

STORED = sorted(Path(__file__).parent.glob("*/checkpoints.tar.gz"))


@pytest.mark.parametrize("stored", STORED, ids=lambda file: file.parent.name)
def test_stored_checkpoints_diff_and_rewind(stored):
    with closing(Server(env=ENV)) as server, new_workspace() as name, tarfile.open(stored) as archive:
        archive.extractall(server.folder, filter="data")
        workspace = shutil.copytree(server.folder / "workspace", Path(name), dirs_exist_ok=True)
        database = server.data_dir / "sandlot.db"
        database.write_bytes(re.sub(rb"/tmp/sandlot-checkpoints-\w{8}", name.encode(), database.read_bytes()))
        session = server.start().driver(SESSION)

        diff = session.call("GetDiff", from_turn_id="second")
        assert [(change.path, change.added_lines) for change in diff.file_changes] == [("made", 1)]
        session.call("RewindSession", undo_id="back")
        assert (workspace / "late").exists()
        session.run("RUN echo new > new")
        assert {"text", "made", "late", "new"} < {each.path for each in session.call("GetDiff").file_changes}

        text = workspace / "text"
        text.write_text(text.read_text().replace("9", "mine"))
        text.chmod(0o600)
        session.call("RewindSession", turn_id="first")
        found = {file.name: file.read_text() for file in workspace.iterdir()}
        assert found == FILES | {"text": FILES["text"].replace("9", "mine")}
        assert text.stat().st_mode & 0o777 == 0o600
