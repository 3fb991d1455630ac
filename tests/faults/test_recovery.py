"""What the next server knows after a kill -9, and what it does with many sessions or a broken one."""

import signal

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, refused, select
from tests.support.server import until

PARK_AT_ONCE = "[limits]\npark_seconds = 0.05\n"


def is_pause(notice):
    return notice.kind == notice.PAUSED


def test_an_acknowledged_cancel_and_a_spent_budget_outlive_a_crash(start_server, tmp_path):
    server = start_server()
    deaf, spender = server.session(), server.session(cwd=tmp_path, permission_policy=ALLOW_ALL)
    deaf.wait_for("item_delta", turn=(cancelled := deaf.start("DEAF")))
    prompt = "PERMIT touch 1\nPERMIT touch 2\nSAY spent.\nONCE HANG\nPERMIT touch 3"
    spent = spender.start(prompt, budget={"max_tool_calls": 2})
    spender.wait_for("item_delta", lambda delta: "spent" in delta.text)
    deaf.call("CancelTurn", turn_id=cancelled.id)
    server.restart()
    assert deaf.finish(cancelled).outcome == "CANCELLED"
    assert spender.finish(spent).outcome == "LIMIT_REACHED LIMIT"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


def test_turns_that_go_on_keep_to_max_live_agents(start_server, tmp_path):
    server = start_server()
    sessions = [server.session(cwd=tmp_path) for _ in range(3)]
    alone = "RUN mkdir alone || touch overlap; sleep 0.1; rmdir alone"
    turns = [session.start(f"SAY begun\nONCE HANG\n{alone}") for session in sessions]
    for session in sessions:
        session.wait_for("item_delta")
    server.config = "[limits]\nmax_live_agents = 1\n"
    server.restart()
    assert [each.finish(turn).outcome for each, turn in zip(sessions, turns, strict=True)] == [
        "COMPLETED"
    ] * 3
    assert not (tmp_path / "overlap").exists()


def test_large_settings_are_not_logged_with_each_turn(server):
    session = server.session(env={f"LARGE_{number}": "x" * 50_000 for number in range(8)})
    for _ in range(10):
        session.ask("SAY word")
    events = session.events()
    assert sum(event.ByteSize() for event in events) < 2 * 400_000
    last = [event for event in events if event.HasField("session_updated")][-1]
    assert [mark.field for mark in last.truncated] == ["env"]
    assert b"LARGE_7" in session.content(last.truncated[0].content_id)
    assert len(session.get().env) == 8


def test_a_parked_turn_takes_no_slot_and_its_timeout_fires_after_a_restart(start_server):
    server = start_server(f"{PARK_AT_ONCE}max_live_agents = 1\n")
    session = server.session(permission_policy={"timeout": {"seconds": 2}})
    session.wait_for("notice", is_pause, turn=(turn := session.start("PERMIT touch made\nSAY went on")))
    server.restart(signal.SIGTERM)
    assert server.session().ask("SAY other") == "other"
    result = session.finish(turn)
    assert (result.outcome, result.text.endswith("went on")) == ("COMPLETED", True)
    assert [request.state for request in result.all("permission_resolved")] == [pb.PermissionRequest.EXPIRED]


def test_a_question_is_answered_after_a_wait(start_server):
    session = start_server(PARK_AT_ONCE).session()
    session.wait_for("notice", is_pause, turn=(turn := session.start("ASK")))
    session.call("AnswerQuestion", id=session.wait_for("question_asked").id, answers=[{"choices": ["blue"]}])
    result = session.finish(turn)
    assert (result.text, len(result.all("question_asked"))) == ('answer "blue"', 1)


def test_a_session_is_not_parked_from_under_a_command_in_the_background(start_server, tmp_path):
    server = start_server(PARK_AT_ONCE)
    busy, other = server.session(cwd=tmp_path), server.session()
    busy.ask("RUN (until test -e go; do sleep 0.02; done; touch done) > /dev/null 2>&1 &")
    busy.wait_for("permission_requested", turn=(turn := busy.start("PERMIT")))
    other.wait_for("notice", is_pause, turn=other.start("PERMIT"))  # which began to wait later
    assert not select(busy.events(), "notice")
    (tmp_path / "go").touch()
    busy.wait_for("notice", is_pause, turn=turn)
    assert (tmp_path / "done").exists()


def test_a_second_signal_stops_at_once_and_the_tool_has_an_unknown_outcome(start_server, tmp_path):
    server = start_server()
    turn = (session := server.session(cwd=tmp_path)).start("RUN touch began; sleep 600\nSAY went on")
    until((tmp_path / "began").exists)
    session.wait_for("item_started", lambda item: item.HasField("tool_call"))
    server.process.terminate()
    until(lambda: "draining" in server.log)
    assert server.stop() == 0
    server.start()
    result = session.finish(turn)
    assert (result.text, [call.outcome_unknown for call in result.items("tool_call")]) == ("went on", [True])


def test_an_embedded_server_cancels_its_turns_when_it_exits(start_server):
    server = start_server(PARK_AT_ONCE)
    working, parked = server.session(), server.session()
    turns = {working: working.start("SAY begun\nHANG"), parked: parked.start("PERMIT")}
    working.wait_for("item_delta")
    parked.wait_for("notice", is_pause)
    server.process.stdin.close()
    assert server.process.wait() == 0
    server.restart()
    assert [session.finish(turn).outcome for session, turn in turns.items()] == ["CANCELLED"] * 2


def test_the_policy_judges_a_correction_and_the_log_says_for_whom_it_was_made(server, tmp_path):
    policy = {"rules": [{"action": "DENY", "command": "touch forbidden"}]}
    session = server.session("claude", cwd=tmp_path, permission_policy=policy)
    request = session.wait_for("permission_requested", turn=(turn := session.start("RUN touch wrong")))
    answer = {"id": request.id, "decision": "ALLOW_ONCE", "on_behalf_of": "ada"}
    with refused("INVALID_ARGUMENT"):
        session.call("ResolvePermissionRequest", **answer, updated_input_json="touch")
    session.call("ResolvePermissionRequest", **answer, updated_input_json='{"command": "touch forbidden"}')
    first, *later = session.finish(turn, None).all("permission_resolved")
    assert (first.on_behalf_of, first.decider) == ("ada", first.CALLER)
    assert [(each.tool_call.command.line, each.decision) for each in later] == [
        ("touch forbidden", first.DENY)
    ]
    assert list(tmp_path.iterdir()) == []


def test_a_steer_that_the_model_never_got_is_marked(server):
    session = server.session()
    session.wait_for("item_delta", turn=(turn := session.start("SAY begun\nHANG")))
    steer = session.call("SteerTurn", turn_id=turn.id, prompt="SAY steered")
    session.call("CancelTurn", turn_id=turn.id)
    statuses = {item.id: item.status for item in session.finish(turn).items("user_message")}
    assert statuses[steer.id] == pb.Item.CANCELLED
