import psutil

from sandlot import v1 as pb


def test_a_late_result_or_a_late_cancel_leaves_the_next_turn_alone(server, tmp_path):
    session = server.session(cwd=tmp_path)
    # A command does not notice the cancel, so the result comes only once the gate opens.
    first = session.start("RUN touch began; until [ -e gate ]; do sleep 0.02; done")
    session.wait_for("item_started", lambda item: item.HasField("tool_call"))
    session.call("CancelTurn", turn_id=first.id)
    second = session.start("SAY second\nAWAIT end")
    (tmp_path / "gate").touch()

    session.wait_for("item_delta", turn=second)
    assert session.call("CancelTurn", turn_id=first.id).stop_reason == pb.Turn.CANCELLED
    (tmp_path / "end").touch()
    result = session.finish(second)
    assert (result.outcome, result.text, result.items("tool_call")) == ("COMPLETED", "second", [])


def test_cancelling_a_finished_turn_changes_nothing(server):
    session = server.session()
    turn = session.run("SAY done").turn
    before = session.wait_for_state("IDLE").last_sequence
    assert session.call("CancelTurn", turn_id=turn.id) == turn
    assert session.get().last_sequence == before


def test_an_agent_that_ignores_cancel_and_sigterm_is_killed(start_server):
    session = start_server("[limits]\ncancel_seconds = 0.5\n").session()
    agent = psutil.Process(int(session.ask("PID")))
    deaf, queued = session.start("DEAF"), session.start("RECALL")
    session.wait_for("item_delta", turn=deaf)
    assert session.call("CancelTurn", turn_id=deaf.id).state == pb.Turn.RUNNING, (
        "it must not wait for the agent"
    )
    assert session.finish(deaf).outcome == "CANCELLED"
    assert not agent.is_running()
    assert "DEAF" in session.finish(queued).text


def test_an_error_in_answer_to_a_cancel_is_a_cancel_and_the_process_stays(server):
    session = server.session()
    pid, turn = session.ask("PID"), session.start("SULK")
    session.wait_for("item_delta", turn=turn)
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"
    assert session.ask("PID") == pid


def test_a_turn_cancelled_while_the_agent_starts_never_reaches_it(server, tmp_path):
    session = server.session(env={"ACP_AGENT": "slow", "ACP_AGENT_GATE": str(tmp_path / "gate")})
    turn = session.start("SAY never")
    session.wait_for("turn_started")
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"
    (tmp_path / "gate").touch()
    assert session.ask("RECALL") == "nothing"


def test_a_cancel_gets_through_a_flood(server):
    session = server.session()
    turn = session.start("FLOOD 100000000")
    session.wait_for("item_delta", turn=turn)
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"
    assert session.ask("SAY next") == "next"


def test_a_cancel_at_once_after_create_ends_each_turn_once(server):
    session = server.session()
    session.wait_for_state("IDLE")
    for _ in range(20):
        turn = session.start("HANG")
        session.call("CancelTurn", turn_id=turn.id)
        assert session.finish(turn).outcome == "CANCELLED"
    assert session.ask("SAY next") == "next"
