"""Stores a session as this version does, for every later version to open.

With each new stored format: python -m tests.compatibility.record tests/compatibility/VERSION
"""

import gzip
import json
import sys
from contextlib import closing
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from sandlot import v1 as pb
from tests.support.archives import download
from tests.support.server import Server

SESSION = "kept"
SECRET = "a-secret-from-an-old-version"
ATTACHMENT = b"an attached file\n"
# The workspace is a folder that every machine has, and that is not ours to copy.
CWD, CONFIG = "/tmp", "[checkpoints]\nenabled = false\n"
ENV = {"SANDLOT_SECRETS_KEY": "the-key-of-the-stored-sessions"}


def record(folder):
    with closing(Server(CONFIG, env=ENV)) as server:
        where = {"cwd": CWD, "sandbox": {"provider": "host"}}
        session = server.start().session("builtin", id=SESSION, secrets={"KEPT": SECRET}, **where)
        attachment = pb.Attachment(name="notes.txt", data=ATTACHMENT)
        session.ask("SAY The password is swordfish.", id="first", attachments=[attachment])
        session.ask("THINK Hm.\nTODO\nRUN echo ${#KEPT}", "ALLOW_FOR_SESSION", id="second")
        session.call("SuspendSession")
        folder.mkdir()
        (folder / "session.zip").write_bytes(download(session))
        lines = (json.dumps(MessageToDict(event)) + "\n" for event in session.events())
        (folder / "events.jsonl").write_text("".join(lines))
        assert server.stop() == 0
        (folder / "sandlot.db.gz").write_bytes(gzip.compress((server.data_dir / "sandlot.db").read_bytes()))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
