"""Every control of a session, through the Python client."""

import io
import json

import pytest

import sandlot
from sandlot import v1 as pb
from tests.support.server import FORKABLE_AGENT


def say(session, prompt, **options):
    turn = session.run(prompt, **options).result()
    assert turn.stop_reason == pb.Turn.COMPLETED, turn.error
    return turn.output_text


def test_a_run_gives_text_and_events_and_goes_on_where_its_reader_left(client):
    session = client.create_session("fake")
    assert "".join(session.run("SAY one\nAGENT SAY hidden\nSAY two").text()) == "one\n\ntwo"
    run = session.run("SAY hi")
    first = next(iter(run))
    assert [first, *run] == list(session.events(turn_id=run.id))
    assert run.result() == session.turn(run.id)
    assert [item.WhichOneof("kind") for item in session.items(turn_id=run.id)] == [
        "user_message",
        "agent_message",
    ]
    assert session.run("FAIL 401 bad key").result().error.kind == pb.TurnError.AUTH


def test_callbacks_answer_permission_requests_and_questions(client):
    session = client.create_session("fake")
    verdicts = iter([True, False, pb.PermissionRequest.ALLOW_FOR_SESSION])
    said = [say(session, "PERMIT true", on_permission=lambda _: next(verdicts)) for _ in range(4)]
    assert said == ["allowed", "denied", "allowed", "allowed"]
    assert "red" in say(session, "ASK", on_question=lambda _: ["RED"])
    assert "mauve" in say(session, "ASK text", on_question=lambda _: "mauve")
    both = say(session, "ASK multi", on_question=lambda _: [["red", "blue"]])
    assert "red" in both and "blue" in both
    say(session, "ASK", on_question=lambda _: None)
    assert list(session.questions())[-1].state == pb.Question.DECLINED


def test_a_request_outlives_a_callback_that_fails_and_another_handle_answers_it(client):
    session = client.create_session("fake")
    with pytest.raises(ZeroDivisionError):
        session.run("PERMIT true", id="turn", on_permission=lambda _: 1 / 0).result()
    other = client.session(session.id)
    [request] = other.permission_requests(pending=True)
    assert other.deny(request.id, "Not now.").decision == request.DENY
    assert say(other, "PERMIT true", id="turn") == "denied"
    with pytest.raises(sandlot.FailedPrecondition):
        session.approve(request.id)


def test_a_run_that_is_taken_up_calls_back_only_for_what_still_waits(client):
    session, prompt = client.create_session("fake"), "PERMIT echo one\nASK\nPERMIT echo two"
    for event in session.run(prompt, id="turn", on_permission=lambda _: True, on_question=lambda _: "red"):
        if event.permission_requested.tool_call.command.line == "echo two":
            break
    asked = []
    say(session, prompt, id="turn", on_permission=asked.append, on_question=asked.append)
    assert [each.tool_call.command.line for each in asked] == ["echo two"]


def test_cancel_budgets_structured_output_and_attachments(client, tmp_path):
    session = client.create_session("fake")
    next((run := session.run("SAY busy\nHANG")).text())
    run.cancel()
    assert run.result().stop_reason == pb.Turn.CANCELLED
    over = session.run("RUN true\nRUN true\nHANG", budget={"max_tool_calls": 1}).result()
    assert over.stop_reason == pb.Turn.LIMIT_REACHED
    assert json.loads(session.run("SAY [1]", output_schema={"type": "array"}).result().output_json) == [1]
    (file := tmp_path / "notes.txt").write_text("from a file")
    turn = session.run("SAY ok", attachments=[file, b"\xff"]).result()
    assert [session.content(each.content_id) for each in turn.attachments] == [b"from a file", b"\xff"]


def test_a_result_is_whole_though_its_event_was_cut(client):
    assert say(client.create_session("fake"), "BIG 3000000") == "x" * 3_000_000


def test_settings_are_changed_and_sessions_are_found_by_label(client):
    session = client.create_session("fake", labels={"team": "a"}, env={"A": "1"})
    client.create_session("fake")
    assert [each.id for each in client.sessions(labels={"team": "a"})] == [session.id]
    assert not session.update(labels={}, env={"A": "2"}).labels
    assert say(session, "ENV A") == "2"
    assert session.suspend().state == pb.Session.SUSPENDED
    assert [each.id for each in client.sessions(state="SUSPENDED")] == [session.id]
    assert [model.id for model in client.models("fake")]


def test_fork_rewind_export_and_import_keep_the_agents_memory(connect, server_with, tmp_path):
    client = connect(server_with(FORKABLE_AGENT))
    session = client.create_session("forkable")
    first, second = (session.run(f"SAY {word}").result() for word in ("apple", "berry"))
    session.export(tmp_path / "archive")
    session.export(markdown := io.BytesIO(), "markdown")
    assert b"berry" in markdown.getvalue()
    sandbox = {"provider": "host", "labels": {"made": "anew"}}
    moved = client.import_session(tmp_path / "archive", secrets={"KEY": "a-secret-value"}, sandbox=sandbox)
    assert (moved.info.secret_names, moved.sandbox().info.labels) == (["KEY"], {"made": "anew"})
    assert "berry" in say(moved, "RECALL")
    fork = session.fork(first.id)
    session.rewind(second.id)
    for each in (fork, session):
        recalled = say(each, "RECALL")
        assert "apple" in recalled and "berry" not in recalled


def test_a_real_agent_is_steered_plans_and_takes_over(server, client):
    session = client.session(server.session("claude").id)
    run = session.run("RUN touch first\nSAY unsteered")
    for event in run:
        if event.permission_requested.state == pb.PermissionRequest.PENDING:
            run.steer("SAY steered")
            session.approve(event.permission_requested.id)
    assert run.result().output_text == "steered"
    session.update(mode="PLAN")
    plans = []
    say(session, "PLAN Do less.\nSAY ok", on_permission=lambda request: plans.append(request.plan) or True)
    assert plans == ["Do less."]
    assert session.update(agent="fake", mode="DEFAULT").agent == "fake"
    assert "touch first" in say(session, "ECHO")
