"""What was released keeps working. Never change or remove the files beside this one, but to add to them."""

import gzip
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from google.protobuf.json_format import Parse

from sandlot import v1 as pb
from tests.compatibility.record import ATTACHMENT, CONFIG, ENV, SECRET, SESSION
from tests.compatibility.surface import reasons, surface
from tests.support.archives import upload
from tests.support.server import Server

HERE = Path(__file__).parent
VERSIONS = sorted(archive.parent for archive in HERE.glob("*/session.zip"))


def test_the_protos_break_nothing():
    buf = Path(sys.executable).with_name("buf")
    command = [buf, "breaking", "--against", HERE / "released.binpb", "--exclude-imports"]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_public_name_is_there_and_none_by_accident():
    assert set(surface()) == set((HERE / "surface.txt").read_text().splitlines())


def test_a_reason_has_one_code():
    counts = Counter(reason for reason, _ in set(reasons()))
    assert [reason for reason, count in counts.items() if count > 1] == []


def test_there_is_something_to_open():
    assert VERSIONS


def check_whole(session, version):
    stored = [Parse(line, pb.Event()) for line in (version / "events.jsonl").read_text().splitlines()]
    assert session.events()[: len(stored)] == stored
    [attachment] = session.call("GetTurn", turn_id="first").attachments
    assert session.content(attachment.content_id) == ATTACHMENT
    assert "swordfish" in session.ask("RECALL")
    assert not any(event.notice.kind == pb.Notice.CONTEXT_LOST for event in session.events())


@pytest.mark.parametrize("version", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_database_opens_whole(version):
    with closing(Server(CONFIG, env=ENV)) as server:
        server.data_dir.mkdir()
        (server.data_dir / "sandlot.db").write_bytes(
            gzip.decompress((version / "sandlot.db.gz").read_bytes())
        )
        session = server.start().driver(SESSION)
        check_whole(session, version)
        again = session.run("RUN echo ${#KEPT}", "DENY")  # its secret and its grant are kept too
        assert again.items("tool_call")[0].tool_call.output.strip() == str(len(SECRET))


@pytest.mark.parametrize("version", VERSIONS, ids=lambda folder: folder.name)
def test_an_exported_archive_opens_whole(start_server, version, tmp_path):
    server = start_server(CONFIG)
    check_whole(upload(server, (version / "session.zip").read_bytes(), cwd=str(tmp_path)), version)
