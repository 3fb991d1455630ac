"""The main job, with one body for real Claude Code and real Codex, over gRPC and through real Envoy."""

import pytest

from sandlot import v1 as pb
from tests.support.driver import select


@pytest.mark.parametrize("via", ["grpc", "http"])
@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_whole_session(start_server, tmp_path, agent, via):
    server = start_server(http=via == "http")
    session = server.session(agent, via=via, cwd=tmp_path)

    answer = session.run("SAY The password is swordfish, and it streams in pieces.")
    assert answer.turn.output_text == "The password is swordfish, and it streams in pieces."
    assert "".join(delta.text for delta in answer.all("item_delta")) == answer.turn.output_text

    turn = session.start("RUN echo before > made.txt")
    request = session.wait_for("permission_requested", turn=turn)
    assert request.tool_call.command.line == "echo before > made.txt"
    assert not (tmp_path / "made.txt").exists()
    session.resolve(request, "ALLOW_ONCE")
    [call] = session.finish(turn).items("tool_call")
    assert (call.status, call.tool_call.command.exit_code) == (pb.Item.COMPLETED, 0)
    assert (tmp_path / "made.txt").read_text() == "before\n"

    denied = session.run("RUN touch denied.txt", "DENY")
    assert [item.status for item in denied.items("tool_call")] == [pb.Item.DENIED]
    assert denied.outcome == "COMPLETED"
    assert not (tmp_path / "denied.txt").exists()

    [change] = (
        session.run("EDIT made.txt before after", "ALLOW_ONCE").items("tool_call")[-1].tool_call.file_changes
    )
    assert change.path == "made.txt"
    assert "-before\n+after" in change.diff
    assert (tmp_path / "made.txt").read_text() == "after\n"

    turn = session.start("HANG")
    session.wait_for("item_delta", turn=turn)
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"

    cut = session.start("HANG")
    session.wait_for("item_delta", turn=cut)
    seen = session.events()
    server.restart()
    assert session.events()[: len(seen)] == seen
    session.wait_for("item_delta", turn=cut, after=len(seen))
    session.call("CancelTurn", turn_id=cut.id)
    assert session.finish(cut).outcome == "CANCELLED"
    assert "swordfish" in session.ask("RECALL")

    failed = session.run("FAIL 401 that key is revoked")
    assert failed.outcome == "FAILED AUTH"
    assert len(failed.all("notice")) <= 3, "with more retries, a bad key takes minutes to fail"

    kinds = {event.notice.kind for event in session.events()}
    assert pb.Notice.CONTEXT_LOST not in kinds
    assert select(session.events(), "unmapped") == []
