"""Sessions on a real server, whose sandboxes are at the E2B stand-in."""

import shutil
from pathlib import Path

import grpc
import pytest

from sandlot import v1 as pb
from tests.support.box import Box
from tests.support.hosted import places
from tests.support.server import install

ALLOW = {"default_action": "ALLOW"}
COPY_SECONDS = 480  # for up to 170 MiB, on a busy machine


@pytest.fixture
def cloud(stand_ins):
    with places.pointed_at(stand_ins("e2b")) as cloud:
        yield cloud
        shutil.rmtree(cloud.folder / "disk/agents", ignore_errors=True)


@pytest.fixture
def hosting(cloud, start_server):
    config = f'[sandboxes]\ndefault = "e2b"\nremote_folder = "{cloud.config["remote_folder"]}"\n'
    server = start_server(config, env=cloud.environ)
    server.secrets.append(cloud.environ["E2B_API_KEY"])
    return server


@pytest.mark.timeout(600)
@pytest.mark.parametrize("agent", ["claude", "opencode", "pi"])
@pytest.mark.slow
def test_a_real_agent_is_installed_inside_and_goes_on_after_a_suspend(hosting, cloud, agent):
    install(agent)
    session = hosting.session(agent, permission_policy=ALLOW)
    updates = (event.session_updated for event in session.watch(timeout=COPY_SECONDS))
    assert not next(update for update in updates if update.state > pb.Session.STARTING).error.message
    assert "made inside" in session.ask("RUN echo made inside | tee made")
    (box,) = cloud.boxes.values()
    assert (box.offline, box.labels["sandlot-session"]) == (True, session.id)
    assert list(Path(cloud.folder, "disk/agents").glob(f"*{agent}*/node_modules"))
    session.call("SuspendSession")
    assert not box.running
    copied = [event for event in session.events() if "Copying into" in event.notice.message]
    assert "made inside" in session.ask("RUN cat made")
    assert [event for event in session.events() if "Copying into" in event.notice.message] == copied != []
    session.call("DeleteSession")
    assert cloud.boxes == {}


@pytest.mark.slow
def test_the_builtin_agent_runs_its_commands_there(hosting, cloud):
    session = hosting.session("builtin", permission_policy=ALLOW)
    assert cloud.config["remote_folder"] in session.ask("RUN pwd")


def test_a_lost_connection_fails_the_turn_and_the_next_one_works(hosting, cloud):
    session = hosting.session()
    assert session.ask("SAY one") == "one"
    turn = session.start("SAY busy\nHANG")
    session.wait_for("item_started", lambda item: item.HasField("agent_message"), turn=turn)
    cloud.cut_streams()
    assert session.finish(turn).outcome == "FAILED AGENT_EXITED"
    assert session.ask("SAY two") == "two"


def test_a_server_without_the_key_says_what_to_set(server):
    with pytest.raises(grpc.RpcError, match="Set E2B_API_KEY for the server"):
        server.session(sandbox={"provider": "e2b"})


def test_diff_and_rewind_work_through_the_helper(hosting):
    session = hosting.session()
    session.ask("RUN git init -q; echo ignored > .gitignore; seq 9 > file; chmod 600 file")
    turn = session.run("RUN sed -i 1s/1/one/ file; touch ignored").turn
    assert [(each.path, each.added_lines) for each in turn.file_changes] == [("file", 1)]
    assert b"\n+one\n" in b"".join(piece.data for piece in session.call("GetPatch", from_turn_id=turn.id))
    box = Box.of(hosting, session)
    box.exec("sed -i 9s/9/mine/ file")
    session.call("SuspendSession")
    session.call("RewindSession", turn_id=turn.id)
    assert box.exec("stat -c %a file; sed -n '1p;9p' file; ls").stdout.split() == [
        "600",
        "1",
        "mine",
        "file",
        "ignored",
    ]
    assert [each.path for each in session.call("GetDiff").file_changes] == [".gitignore", "file"]
