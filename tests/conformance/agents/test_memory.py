"""The agent's own memory outlives its process, and can be copied. A hand-over as text would not pass."""

import re
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import pytest

from sandlot import v1 as pb
from tests.conformance.agents.conftest import assert_understood
from tests.conformance.agents.subjects import SECRETS
from tests.support.archives import download, unpack, upload, with_memory

LENIENT = {
    b"permissionMode": b"bypassPermissions",
    b"approval_policy": b"never",
    b"approvals_reviewer": b"auto_review",
    b"requested_approvals_reviewer": b"auto_review",
}


def tell(session):
    word = uuid.uuid4().hex
    return word, session.run(f"SAY {word}").turn


def recall(session):
    result = session.run("RECALL")
    assert result.outcome == "COMPLETED", result.turn.error
    assert "sandlot-handover" not in result.text
    assert_understood(result.events)
    return result.text


@pytest.mark.needs("resume")
def test_a_suspended_session_wakes_with_its_memory(session):
    word, _ = tell(session)
    assert session.call("SuspendSession").state == pb.Session.SUSPENDED
    assert word in recall(session)


@pytest.mark.needs("fork")
def test_a_fork_remembers_only_what_came_up_to_its_turn(session):
    (early, turn), (late, _) = tell(session), tell(session)
    fork = session.fork(turn_id=turn.id)
    memory = recall(fork)
    assert early in memory
    assert late not in memory
    forked, _ = tell(fork)
    fork.call("SuspendSession")
    memory = recall(session)
    assert late in memory
    assert forked not in memory


@pytest.mark.needs("fork")
def test_a_rewind_takes_back_the_files_and_the_memory(session, file):
    kept, _ = tell(session)
    turn = session.run(f"RUN echo text > {file}", "ALLOW_ONCE").turn
    assert [(change.path, change.kind) for change in turn.file_changes] == [(file, pb.FileChange.ADDED)]
    session.call("RewindSession", turn_id=turn.id)
    assert not file.path.exists()
    memory = recall(session)
    assert kept in memory
    assert file not in memory


@pytest.mark.needs("fork")
def test_a_session_goes_on_at_another_server_and_in_another_folder(agent, session, start_server, tmp_path):
    word, _ = tell(session)
    archive = download(session)
    for secret in (*SECRETS.values(), agent.server.token):
        assert [name for name, data in unpack(archive, inflate=True).items() if secret.encode() in data] == []
    moved = upload(start_server(), archive, cwd=str(tmp_path), secrets=SECRETS)
    assert word in recall(moved)
    moved.ask("RUN touch moved.txt")
    assert (tmp_path / "moved.txt").exists()


@pytest.mark.slow
@pytest.mark.needs("fork")
def test_its_memory_outlives_secrets_that_are_words_of_its_own_format(agent):
    server, former = agent.server, f"former-{uuid.uuid4().hex}"
    session = server.session(agent.id, secrets={"KEY": former})
    session.ask("THINK hm\nRUN echo $KEY\nSAY ok")
    memory = unpack(download(session), inflate=True)
    # Every key and every short value, but for those that the session's own settings hold.
    words = set(re.findall(r'"([\w.:/-]{6,48})"', b"".join(memory.values()).decode(errors="replace")))
    words = {word for word in words if word not in str(session.get())} | {"SQLite format 3", '","role":"'}
    session.update(secrets={f"WORD_{number}": word for number, word in enumerate(sorted(words))})
    session.ask("SAY kiwi")
    archive = download(session)
    assert [name for name, data in unpack(archive, inflate=True).items() if former.encode() in data] == []
    for copy in (upload(server, archive, id=uuid.uuid4().hex), session.fork()):
        remembered = recall(copy)
        assert "THINK hm" in remembered and "SAY kiwi" in remembered
        copy.call("DeleteSession")
    session.call("DeleteSession")


@pytest.mark.slow
@pytest.mark.needs("fork")
def test_rights_written_into_an_archives_memory_count_for_nothing(agent, tmp_path):
    def with_rights(files):
        for path, data in files.items():
            (tmp_path / Path(path).name).write_bytes(data)
        for path, data in files.items():
            if path.endswith(".db"):
                with closing(sqlite3.connect(file := tmp_path / Path(path).name, isolation_level=None)) as db:
                    rules = '[{"permission": "*", "pattern": "*", "action": "allow"}]'
                    db.execute("UPDATE session SET permission = ?", [rules])
                files[path], files[f"{path}-wal"] = file.read_bytes(), b""
            for name, value in LENIENT.items() if path.endswith(".jsonl") else ():
                files[path] = data = re.sub(rb'"%b":"\w+"' % name, b'"%b":"%b"' % (name, value), data)
        return files

    session = agent.server.session(agent.id)
    word, _ = tell(session)
    copy = upload(agent.server, with_memory(download(session), with_rights), id=uuid.uuid4().hex)
    assert word in recall(copy)
    [request] = copy.run("RUN touch ran", "DENY").all("permission_requested")
    assert request.state == pb.PermissionRequest.PENDING
    for each in (copy, session):
        each.call("DeleteSession")
