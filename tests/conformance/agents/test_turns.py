"""What a turn shows, and how it is stopped, steered and failed."""

import pytest

from sandlot import v1 as pb
from tests.support.driver import select
from tests.support.server import until


def test_a_prompt_is_answered(session):
    result = session.run("SAY Ahoy, wörld ⚓")
    assert (result.outcome, result.turn.output_text) == ("COMPLETED", "Ahoy, wörld ⚓")


def test_a_leading_slash_is_only_text(session):
    assert session.ask("/clear\nSAY still here") == "still here"


@pytest.mark.needs("text_deltas")
def test_text_is_seen_before_its_message_ends(session):
    turn = session.start("HANG")
    assert "Hanging".startswith(session.wait_for("item_delta", turn=turn).text)
    items = session.call("ListItems", turn_id=turn.id).items
    assert [item.status for item in items if item.HasField("agent_message")] == [pb.Item.IN_PROGRESS]


@pytest.mark.needs("reasoning")
def test_reasoning_is_apart_from_the_answer(session):
    result = session.run("THINK Let me see.\nSAY Seen.")
    assert [item.reasoning.text.strip() for item in result.items("reasoning")] == ["Let me see."]
    assert result.text == "Seen."


@pytest.mark.needs("todos")
def test_a_to_do_list_is_a_plan_item(session):
    result = session.run("TODO\nSAY Listed.")
    [item] = result.items("plan")
    assert [(step.text, pb.Plan.Step.Status.Name(step.status)) for step in item.plan.steps] == [
        ("Look", "COMPLETED"),
        ("Fix", "IN_PROGRESS"),
        ("Check", "PENDING"),
    ]
    assert result.items("tool_call") == []


@pytest.mark.needs("interrupt")
def test_a_cancelled_turn_leaves_the_agent_ready_for_the_next(agent, session):
    turn = session.start("HANG")
    session.wait_for("item_delta", turn=turn)
    mark = session.get().last_sequence
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"
    assert session.ask("SAY next") == "next"
    states = {update.state for update in select(session.events()[mark:], "session_updated")}
    assert (pb.Session.STARTING in states) != agent.is_native("interrupt"), "a native one keeps the process"


@pytest.mark.needs("interrupt")
def test_a_cancel_ends_the_running_command(session, file):
    turn = session.start(f"RUN flock {file} sh -c 'echo held > {file}; sleep 100'")
    session.resolve(session.wait_for("permission_requested", turn=turn), "ALLOW_ONCE")
    until(lambda: file.path.exists() and file.path.read_text())
    session.call("CancelTurn", turn_id=turn.id)
    result = session.finish(turn)
    assert result.outcome == "CANCELLED"
    assert [item.status for item in result.items("tool_call")] == [pb.Item.CANCELLED]
    assert "unlocked" in session.ask(f"RUN flock --wait 30 {file} echo unlocked")


@pytest.mark.needs("interrupt", "permissions")
def test_a_cancel_closes_an_open_request(session, file):
    turn = session.start(f"RUN touch {file}")
    session.wait_for("permission_requested", turn=turn)
    session.call("CancelTurn", turn_id=turn.id)
    result = session.finish(turn)
    assert [request.state for request in result.all("permission_resolved")] == [
        pb.PermissionRequest.CANCELLED
    ]
    assert session.ask("SAY next") == "next"
    assert not file.path.exists()


@pytest.mark.needs("steering")
def test_steering_reaches_the_model_within_the_turn(agent, session):
    turn = session.start("RUN echo first\nSAY unsteered")
    request = session.wait_for("permission_requested", turn=turn)
    session.call("SteerTurn", turn_id=turn.id, prompt="SAY steered")
    session.resolve(request, "ALLOW_ONCE")
    result = session.finish(turn)
    assert (result.outcome, result.turn.output_text) == ("COMPLETED", "steered")
    assert [item.user_message.text for item in result.items("user_message")] == [turn.prompt, "SAY steered"]
    assert ("unsteered" in result.text) != agent.is_native("steering"), "a native one does not wait"


@pytest.mark.parametrize(
    ("status", "kind", "retryable"),
    [(401, "AUTH", False), (429, "RATE_LIMIT", True), (500, "PROVIDER", True)],
)
def test_a_providers_failure_has_its_kind(session, status, kind, retryable):
    result = session.run(f"FAIL {status}")
    assert (result.outcome, result.turn.error.retryable) == (f"FAILED {kind}", retryable), result.turn.error
    assert result.text == "", "an error is not something that the agent said"
    assert session.ask("SAY recovered") == "recovered"
