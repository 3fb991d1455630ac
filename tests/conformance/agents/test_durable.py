"""A turn outlives its agent's process: a long wait, a deploy and a crash. The model judges every history."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, select
from tests.support.server import Server, until

AGENTS = [
    "claude",
    *(pytest.param(it, marks=pytest.mark.slow) for it in ("codex", "opencode", "pi", "gemini", "builtin")),
]


def is_pause(notice):
    return notice.kind == notice.PAUSED


@pytest.fixture(scope="module")
def _server():
    with closing(Server("[limits]\npark_seconds = 0.3\n")) as server:
        yield server.start()


@pytest.fixture
def server(_server):
    yield _server
    _server.check_and_clear()


def gate(name):
    return f"touch {name}.began; until test -e {name}.go; do sleep 0.02; done"


def statuses(result):
    return [
        "UNKNOWN" if item.outcome_unknown else pb.Item.Status.Name(item.status)
        for item in result.items("tool_call")
    ]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_wait_a_deploy_and_a_crash_in_one_turn(server, agent, tmp_path):
    session, file = server.session(agent, cwd=tmp_path), tmp_path / "f"
    lines = [
        "echo a >> f",
        f"echo b >> f; {gate('deploy')}; echo c >> f",
        f"echo d >> f; {gate('crash')}",
        "echo e >> f",
    ]
    turn = session.start("\n".join([*(f"RUN {line}" for line in lines), "SAY Done."]))
    request = session.wait_for("permission_requested", turn=turn)
    session.wait_for("notice", is_pause, turn=turn)
    server.restart()
    assert [
        each.id for each in session.call("ListPermissionRequests", state="PENDING").permission_requests
    ] == [request.id]

    session.resolve(request, "ALLOW_ONCE")
    session.update(permission_policy=ALLOW_ALL)
    until((tmp_path / "deploy.began").exists)
    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(server.stop)
        until(lambda: "draining" in server.log)
        (tmp_path / "deploy.go").touch()
        assert stopping.result() == 0
    assert file.read_text().split() == ["a", "b", "c"]
    (server.folder / "log").write_text("")

    server.start()
    until((tmp_path / "crash.began").exists)
    server.restart(signal.SIGKILL)
    result = session.finish(turn)
    assert (result.outcome, result.turn.output_text) == ("COMPLETED", "Done."), result.turn.error
    assert file.read_text().split() == ["a", "b", "c", "d", "e"]
    assert statuses(result) == ["CANCELLED", "COMPLETED", "COMPLETED", "UNKNOWN", "COMPLETED"]
    assert (len(result.all("permission_requested")), result.turn.usage.tool_calls) == (4, 4)
    assert pb.Notice.CONTEXT_LOST not in [notice.kind for notice in result.all("notice")]
    assert "RUN echo a" in session.ask("RECALL")


@pytest.mark.parametrize("agent", AGENTS)
def test_an_approver_corrects_a_call_and_an_edit_is_approved_after_a_wait(server, agent, tmp_path):
    session = server.session(agent, cwd=tmp_path)
    turn = session.start(f"RUN echo wrong > f\nWRITE {tmp_path}/g kept\nSAY Done.")
    request = session.wait_for("permission_requested", turn=turn)
    corrected = request.tool_call.input_json.replace("wrong", "right")
    session.call(
        "ResolvePermissionRequest", id=request.id, decision="ALLOW_ONCE", updated_input_json=corrected
    )
    edit = session.wait_for("permission_requested", lambda each: each.id != request.id, turn=turn)
    assert (edit.tool_call.category, (tmp_path / "f").read_text()) == (pb.ToolCall.EDIT, "right\n")
    asked = next(event.sequence for event in session.events() if event.permission_requested.id == edit.id)
    session.wait_for("notice", is_pause, after=asked)
    session.resolve(edit, "ALLOW_ONCE")
    result = session.finish(turn, None)
    assert (result.outcome, (tmp_path / "g").read_text()) == ("COMPLETED", "kept\n")
    assert len(result.all("permission_requested")) == 2
    assert json.loads(select(result.events, "permission_resolved")[0].updated_input_json) == json.loads(
        corrected
    )


def test_a_model_that_asks_for_something_else_after_the_wait_needs_a_new_approval(server, tmp_path):
    session = server.session("claude", cwd=tmp_path)
    turn = session.start("WAVER\nRUN touch made")
    first = session.wait_for("permission_requested", turn=turn)
    session.wait_for("notice", is_pause, turn=turn)
    session.resolve(first, "ALLOW_ONCE")
    second = session.wait_for("permission_requested", lambda each: each.id != first.id, turn=turn)
    assert (second.state, second.tool_call.command.line) == (second.PENDING, "touch made && true")
    session.resolve(second, "DENY")
    assert session.finish(turn).outcome == "COMPLETED"
    assert not (tmp_path / "made").exists()
