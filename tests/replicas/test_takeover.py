"""What becomes of a session when its replica dies, stalls or drains."""

import shutil
import signal

import psutil
import pytest

from sandlot import v1 as pb
from tests.support.box import Box
from tests.support.cluster import PORTABLE, is_serving
from tests.support.driver import ALLOW_ALL, refused, select
from tests.support.hosted import places
from tests.support.processes import has_ended
from tests.support.server import until

pytestmark = pytest.mark.system


def hanging(session):
    """A turn that has reached the agent, and the agent's process."""
    agent = psutil.Process(int(session.ask("PID")))
    turn = session.start("SAY waiting.\nONCE HANG")
    session.wait_for("item_delta", turn=turn)
    return turn, agent


def notices(session):
    kinds = [pb.Notice.Kind.Name(notice.kind) for notice in select(session.events(), "notice")]
    return [kind for kind in kinds if kind not in ("PAUSED", "RESUMED")]


@pytest.mark.parametrize("lose_disk", [False, True])
def test_claude_code_goes_on_with_its_turn_after_a_takeover(cluster, lose_disk):
    owner, heir = cluster.start(2, "[limits]\nresume_within_seconds = 12", lease_seconds=3)
    session = heir.driver(owner.session("claude").id)
    session.ask("SAY walnut")
    session.ask("RUN echo kept > file")
    request = session.wait_for("permission_requested", turn=(cut := session.start("RUN touch approved")))
    queued = session.start("RECALL")
    owner.stop(signal.SIGKILL)
    if lose_disk:
        shutil.rmtree(owner.data_dir)
    session.wait_for("notice", lambda notice: notice.kind == notice.PAUSED, turn=cut)
    session.resolve(request, "ALLOW_ONCE")
    assert session.finish(cut).turn.stop_reason == (pb.Turn.FAILED if lose_disk else pb.Turn.COMPLETED)
    if lose_disk:
        assert "allow_empty_workspace" in session.finish(queued).turn.error.message
        queued = session.start("RECALL", allow_empty_workspace=True)
    assert "SAY walnut" in session.finish(queued).text
    assert "CONTEXT_LOST" not in notices(session)
    assert Box.of(heir, session).exec("ls approved").stdout == ("" if lose_disk else "approved\n")
    assert Box.of(heir, session).exec("cat file").stdout == ("" if lose_disk else "kept\n")
    assert session.get().cwd == str(Box.of(heir, session).folder)


def test_a_paused_owner_is_fenced_and_stops_its_agent(cluster):
    owner, heir = cluster.start(2)
    session = heir.driver(owner.session().id)
    cut, agent = hanging(session)
    flooding = heir.driver(owner.session().id)
    flooding.wait_for("item_delta", turn=(flood := flooding.start("ONCE PACE 1000000 100\nSAY done")))
    cluster.pause(owner)
    with refused("UNAVAILABLE", "REPLICA_UNAVAILABLE"):
        session.start("SAY late", id="retried")
    assert session.finish(cut).outcome == flooding.finish(flood).outcome == "COMPLETED"
    assert session.ask("SAY late", id="retried") == "late"
    new_agent, before = session.ask("PID"), flooding.events()

    owner.process.send_signal(signal.SIGCONT)
    until(lambda: "a member again" in owner.log and is_serving(owner.address))
    assert has_ended(agent)
    assert owner.driver(flooding.id).events() == before
    assert owner.driver(session.id).ask("PID") == new_agent


def test_a_remote_sandbox_keeps_its_files_and_its_former_owner_leaves_it_alone(cluster, stand_ins):
    with places.pointed_at(stand_ins("e2b")) as cloud:
        config = f'[sandboxes]\ndefault = "e2b"\nremote_folder = "{cloud.config["remote_folder"]}"'
        owner, heir = cluster.start(2, config, env=cloud.environ)
        session = heir.driver(owner.session().id)
        session.ask("RUN echo kept > file")
        cut, agent = hanging(session)
        cluster.pause(owner)
        assert session.finish(cut).outcome == "COMPLETED"
        until(lambda: has_ended(agent))  # though its owner is still paused
        new_agent = session.ask("PID")
        assert "RUN echo kept" in session.ask("RECALL")

        owner.process.send_signal(signal.SIGCONT)
        until(lambda: "a member again" in owner.log)
        assert owner.stop() == 0
        assert (session.ask("PID"), Box.of(heir, session).read("file")) == (new_agent, b"kept\n")
        assert set(notices(session)) <= {"WARNING"}  # that it has no endpoint
        session.call("DeleteSession")
        assert (cloud.boxes, cluster.sql("SELECT count(*) FROM records")) == ({}, "0")


def test_a_replica_that_loses_the_database_stops_its_agents_and_comes_back(cluster, postgres):
    [server] = cluster.start(1, lease_seconds=3)
    cut, agent = hanging(session := server.session())
    postgres.stop()
    try:
        until(lambda: has_ended(agent) and not is_serving(server.address))
        assert is_serving(server.address, "liveness")
        with refused("UNAVAILABLE", "STORE_UNAVAILABLE"):
            session.get()
    finally:
        postgres.start()
    assert session.finish(cut).outcome == "COMPLETED"
    assert "PID" in session.ask("RECALL")
    assert notices(session) == []


@pytest.mark.parametrize("agent", ["fake", "claude"])
def test_a_replica_with_an_older_home_does_not_use_it(cluster, agent):
    first, second = cluster.start(2)
    session_id = first.session(agent).id
    first.driver(session_id).ask("SAY walnut")
    assert first.stop() == 0
    second.driver(session_id).ask("SAY pecan")
    first.start()
    assert second.stop() == 0
    memory = first.driver(session_id).ask("RECALL")
    if agent == "fake":  # which declares no state, so that its older HOME must not pass for its memory
        assert notices(first.driver(session_id)) == ["CONTEXT_LOST"] * 2
    else:
        assert "SAY walnut" in memory and "SAY pecan" in memory
        assert notices(first.driver(session_id)) == []


def test_a_session_that_has_not_run_elsewhere_goes_back_to_its_replica(cluster):
    home, other = cluster.start(2)
    session = other.driver(home.session().id)
    session.wait_for("permission_requested", turn=(cut := session.start("PERMIT")))
    home.stop(signal.SIGKILL)
    session.wait_for("notice", lambda notice: notice.kind == notice.PAUSED, turn=cut)
    home.start()
    until(lambda: cluster.owner(session.id) is not other)
    assert session.finish(cut, "ALLOW_ONCE").outcome == "COMPLETED"
    assert cluster.owner(session.id) is home


def test_a_restarted_replica_does_not_wait_for_its_own_leases(cluster):
    owner, other = cluster.start(2, lease_seconds=3600)
    cut, _ = hanging(session := other.driver(owner.session().id))
    owner.restart()
    assert session.finish(cut).outcome == "COMPLETED"
    assert session.ask("SAY back") == "back"


def test_a_folder_that_the_heir_lacks_fails_the_turn_and_says_so(cluster, tmp_path):
    owner, heir = cluster.start(2)
    (folder := tmp_path / "project").mkdir()
    session = heir.driver(owner.session(PORTABLE, cwd=folder).id)
    session.ask("SAY walnut")
    owner.stop()
    folder.rename(tmp_path / "away")
    assert "out of this replica's reach" in session.run("SAY no").turn.error.message
    (tmp_path / "away").rename(folder)
    assert "SAY walnut" in session.ask("RECALL")


def test_an_older_copy_at_the_same_path_is_not_taken_for_the_workspace(cluster):
    """As in containers, each of which has a volume of its own at that path."""
    [server] = cluster.start(1)
    session = server.session(PORTABLE)
    session.ask("RUN echo first > file")
    for losses, (put_away, brought_back) in enumerate([("first", None), ("second", "first")], 1):
        server.stop()
        server.data_dir.rename(server.folder / put_away)
        if brought_back:
            (server.folder / brought_back).rename(server.data_dir)
        server.start()
        assert "left on another replica" in session.run("SAY no").turn.error.message
        for allowed in (True, False):
            assert "RUN echo first" in session.ask("RECALL", allow_empty_workspace=allowed)
        assert notices(session) == ["WORKSPACE_LOST"] * losses


def test_a_rewind_to_a_checkpoint_on_another_replica_is_refused_and_changes_nothing(cluster, tmp_path):
    owner, heir = cluster.start(2)
    session = heir.driver(owner.session(PORTABLE, cwd=tmp_path).id)
    (tmp_path / "file").write_text("only the first replica has seen this")
    before = session.run("RUN echo one > file").turn
    owner.stop()
    after = session.run("RUN echo two > file").turn
    with refused("FAILED_PRECONDITION", "NO_CHECKPOINT", "another replica"):
        session.call("RewindSession", turn_id=before.id)
    assert (tmp_path / "file").read_text() == "two\n"
    session.call("RewindSession", turn_id=after.id)
    assert (tmp_path / "file").read_text() == "one\n"


def test_a_replica_erases_what_it_has_of_a_session_deleted_while_it_was_away(cluster):
    owner, other = cluster.start(2)
    session = other.driver(owner.session().id)
    session.ask("SAY hello")
    folder = Box.of(owner, session).folder.parent
    owner.stop()
    session.call("DeleteSession")
    assert folder.exists()
    owner.start()
    until(lambda: not folder.exists() and cluster.sql("SELECT count(*) FROM records") == "0")


def test_a_turn_waits_for_the_replica_that_has_its_workspace(cluster):
    owner, other = cluster.start(2)
    session = other.driver(owner.session(PORTABLE).id)
    session.ask("RUN echo kept > file")
    session.wait_for("item_delta", turn=(turn := session.start("SAY begun\nONCE HANG\nRUN cat file")))
    folder = Box.of(owner, session).folder
    folder.rename(away := folder.with_name("away"))  # as in containers, which do not see each other's files
    assert owner.stop() == 0
    session.wait_for("notice", lambda notice: "waits for the replica" in notice.message, turn=turn)
    away.rename(folder)
    owner.start()
    assert [call.tool_call.output for call in session.finish(turn).items("tool_call")] == ["kept\n"]


def test_a_replica_whose_event_loop_is_busy_keeps_its_leases(cluster, tmp_path):
    busy = "time.sleep(4) or pathlib.Path('woke').touch()"
    hook = f"import pathlib, signal, time\nsignal.signal(signal.SIGUSR1, lambda *_: {busy})"
    (tmp_path / "sitecustomize.py").write_text(hook)
    owner, other = cluster.start(2, lease_seconds=2, env={"PYTHONPATH": str(tmp_path)})
    _, agent = hanging(session := other.driver(owner.session().id))
    owner.process.send_signal(signal.SIGUSR1)
    until((owner.folder / "woke").exists)
    assert session.get().state == pb.Session.RUNNING and not select(session.events(), "notice")
    assert cluster.owner(session.id) is owner and not has_ended(agent)


def test_a_draining_replica_finishes_its_tools_and_hands_over_its_turns(cluster, tmp_path):
    owner, heir = cluster.start(2, drain_seconds=3600)
    busy = heir.driver(owner.session(PORTABLE, cwd=tmp_path).id)
    idle = heir.driver(owner.session(PORTABLE).id)
    idle.ask("SAY walnut")
    first = "echo a >> f; until test -e go; do sleep 0.02; done; echo b >> f"
    busy.update(permission_policy=ALLOW_ALL)
    running = busy.start(f"PERMIT {first}\nPERMIT echo c >> f")
    until((tmp_path / "f").exists)
    owner.process.terminate()
    until(lambda: not is_serving(owner.address) and cluster.owner(idle.id) is not owner)
    assert is_serving(owner.address, "liveness")
    assert "SAY walnut" in owner.driver(idle.id).ask("RECALL")
    assert cluster.owner(owner.session().id) is cluster.owner(idle.id) is heir

    queued = busy.start("RECALL")
    (tmp_path / "go").touch()
    assert owner.process.wait(120) == 0
    assert busy.finish(running).outcome == "COMPLETED"
    assert (tmp_path / "f").read_text().split() == ["a", "b", "c"]
    assert "PERMIT echo a" in busy.finish(queued).text
    assert cluster.owner(busy.id) is heir


@pytest.mark.parametrize("ended_by", ["the grace period", "a second signal"])
def test_a_drain_does_not_last_for_ever(cluster, ended_by):
    [owner] = cluster.start(1, drain_seconds=0.5 if ended_by == "the grace period" else 3600)
    agent = psutil.Process(int((session := owner.session()).ask("PID")))
    session.wait_for(
        "item_started", lambda item: item.HasField("tool_call"), turn=session.start("RUN sleep 600")
    )
    owner.process.terminate()
    if ended_by == "a second signal":
        until(lambda: not is_serving(owner.address))
        with refused("UNAVAILABLE", "SHUTTING_DOWN"):
            owner.session()
        owner.process.terminate()
    assert owner.process.wait(120) == 0
    assert has_ended(agent)
    assert cluster.sql("SELECT count(*) FROM replicas") == "0"
    owner.start()
