"""Permission requests under disconnects, races and sub-agents."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from sandlot import v1 as pb
from tests.support.driver import refused, select

Request = pb.PermissionRequest


def request_for(session, line):
    return session.wait_for("permission_requested", lambda request: request.tool_call.command.line == line)


def test_a_grandchild_asks_on_the_root_session(server, tmp_path):
    session = server.session(cwd=tmp_path)
    turn = session.start("AGENT AGENT PERMIT touch made")
    request = request_for(session, "touch made")
    items = {item.id: item for item in session.call("ListItems").items}
    parent = items[items[request.item_id].parent_item_id]
    grandparent = items[parent.parent_item_id]
    assert parent.tool_call.category == grandparent.tool_call.category == pb.ToolCall.SUBAGENT
    session.resolve(request, "ALLOW_ONCE")
    assert session.finish(turn).outcome == "COMPLETED"
    assert (tmp_path / "made").exists()


def test_a_sub_agent_asks_after_its_turn_has_ended(server, tmp_path):
    session = server.session(cwd=tmp_path)
    [detached] = session.run("BACKGROUND AWAIT gate ;; PERMIT touch made").all("item_updated")
    assert detached.status == pb.Item.DETACHED
    (tmp_path / "gate").touch()
    request = request_for(session, "touch made")
    assert (request.turn_id, session.get().state) == ("", pb.Session.WAITING)
    assert session.ask("SAY meanwhile") == "meanwhile"
    session.resolve(request, "ALLOW_ONCE")
    assert session.wait_for("item_completed", lambda item: item.id == detached.id).status == pb.Item.COMPLETED
    assert (tmp_path / "made").exists()


def test_a_disconnect_decides_nothing_and_another_client_answers(server, tmp_path):
    session = server.session(cwd=tmp_path)
    stream = session.call("RunTurn", turn=pb.Turn(id="asks", prompt="PERMIT touch made"))
    next(batch for batch in stream if select(batch.events, "permission_requested"))
    stream.cancel()

    other = server.driver(session.id, via="http")
    [request] = other.call("ListPermissionRequests", state="PENDING").permission_requests
    assert other.call("GetTurn", turn_id="asks").state == pb.Turn.WAITING
    assert not (tmp_path / "made").exists()
    other.resolve(request, "ALLOW_ONCE")
    assert other.finish(pb.Turn(id="asks")).text == "allowed"
    assert (tmp_path / "made").exists()


def test_each_of_two_open_requests_closes_once(server, tmp_path):
    session = server.session(cwd=tmp_path)
    turn = session.start("PERMIT touch a ;; touch b")
    first, second = request_for(session, "touch a"), request_for(session, "touch b")
    session.resolve(first, "DENY")
    session.call("CancelTurn", turn_id=turn.id)

    closed = session.finish(turn).all("permission_resolved")
    assert [(each.id, each.state) for each in closed] == [
        (first.id, Request.RESOLVED),
        (second.id, Request.CANCELLED),
    ]
    with refused("FAILED_PRECONDITION", "REQUEST_CLOSED"):
        session.resolve(second, "ALLOW_ONCE")
    assert not list(tmp_path.iterdir())


def test_an_answer_straight_after_a_cancel_runs_nothing(server, tmp_path):
    session = server.session(cwd=tmp_path)
    turn = session.start("PERMIT touch made")
    request = request_for(session, "touch made")
    session.call("CancelTurn", turn_id=turn.id)
    with refused("FAILED_PRECONDITION", "REQUEST_CLOSED"):
        session.resolve(request, "ALLOW_ONCE")
    session.finish(turn)
    assert not (tmp_path / "made").exists()


def test_of_rival_answers_the_first_wins(server, tmp_path):
    def answer(decision):
        try:
            return session.resolve(request, decision).decision
        except grpc.RpcError as error:
            assert "first answer wins" in error.details()
            return None

    session = server.session(cwd=tmp_path)
    turn = session.start("PERMIT touch made")
    request = request_for(session, "touch made")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(answer, [Request.ALLOW_ONCE, Request.DENY] * 4))
    [logged] = session.finish(turn).all("permission_resolved")
    assert (answers.count(logged.decision), answers.count(None)) == (4, 4)
    assert (tmp_path / "made").exists() == (logged.decision == Request.ALLOW_ONCE)


def test_a_turn_that_the_agent_ends_over_its_own_request_closes_it(server, tmp_path):
    session = server.session(cwd=tmp_path)
    turn = session.start("LATER 0 PERMIT touch made\nAWAIT gate")
    request_for(session, "touch made")
    (tmp_path / "gate").touch()
    result = session.finish(turn)
    assert [each.state for each in result.all("permission_resolved")] == [Request.CANCELLED]
    session.wait_for("item_delta", lambda delta: delta.text == "denied")
    assert not (tmp_path / "made").exists()
