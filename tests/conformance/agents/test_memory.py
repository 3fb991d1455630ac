"""The agent's own memory outlives its process, and can be copied. A hand-over as text would not pass."""

import uuid

import pytest

from sandlot import v1 as pb
from tests.conformance.agents.conftest import assert_understood
from tests.conformance.agents.subjects import SECRETS
from tests.support.archives import download, unpack, upload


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
