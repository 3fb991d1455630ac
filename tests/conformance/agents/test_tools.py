"""Commands, edits and sub-agents, and the permission that each needs."""

import re

import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL


@pytest.mark.needs("permissions")
def test_a_command_runs_only_once_it_is_allowed(session, file):
    line = f"echo made | tee {file}"
    turn = session.start(f"RUN {line}")
    request = session.wait_for("permission_requested", turn=turn)
    assert (request.tool_call.category, request.tool_call.command.line) == (pb.ToolCall.COMMAND, line)
    assert not file.path.exists()
    session.resolve(request, "ALLOW_ONCE")
    [item] = session.finish(turn).items("tool_call")
    assert (item.id, item.status, item.tool_call.output.strip()) == (request.item_id, item.COMPLETED, "made")
    assert item.tool_call.command.HasField("exit_code")
    assert file.path.read_text() == "made\n"


@pytest.mark.needs("permissions")
@pytest.mark.parametrize("directive", ["RUN > {}", "WRITE {} text"])
def test_a_denied_call_does_not_run_and_the_turn_goes_on(session, file, directive):
    result = session.run(f"{directive.format(file)}\nSAY went on", "DENY")
    assert [item.status for item in result.items("tool_call")] == [pb.Item.DENIED]
    assert (result.outcome, result.text) == ("COMPLETED", "went on")
    assert not file.path.exists()


def test_a_failing_command_has_its_exit_code(session):
    [item] = session.run("RUN echo oops; exit 3", "ALLOW_ONCE").items("tool_call")
    assert (item.status, item.tool_call.command.exit_code) == (pb.Item.FAILED, 3)
    assert item.tool_call.output.strip() == "oops"


@pytest.mark.needs("permissions")
def test_edits_show_their_diffs_when_they_ask_and_when_they_end(session, file):
    result = session.run(f"WRITE {file} before\nEDIT {file} before after", "ALLOW_ONCE")
    for calls in result.all("permission_requested"), result.items("tool_call"):
        added, edited = (change for each in calls for change in each.tool_call.file_changes)
        assert (added.path, added.kind, edited.path, edited.kind) == (file, added.ADDED, file, added.MODIFIED)
        assert "\n+before" in added.diff
        assert "\n-before\n+after" in edited.diff
    assert file.path.read_text() == "after\n"
    assert [change.path for change in result.turn.file_changes] == [file]


def test_the_models_key_is_not_in_a_commands_environment(session):
    output = session.ask("RUN env | cut -d= -f1")
    assert "PATH" in output
    assert re.findall(r"(?:ANTHROPIC|OPENAI|GEMINI|GOOGLE|SANDLOT)\w+_KEY", output) == []


@pytest.mark.needs("subagents", "permissions")
def test_a_sub_agents_work_and_requests_are_nested_under_its_call(session, file):
    mark = session.get().last_sequence
    turn = session.start(f"AGENT RUN touch {file} ;; SAY from the child\nSAY from the parent")
    items = {}
    # An agent may end its turn first, and leave the sub-agent working.
    for event in session.watch(after_sequence=mark):
        if event.permission_requested.state == pb.PermissionRequest.PENDING:
            session.resolve(event.permission_requested, "ALLOW_ONCE")
            asked_for = event.permission_requested.item_id
        elif event.HasField("item_completed"):
            items[event.item_completed.id] = parent = event.item_completed
            if parent.tool_call.category == pb.ToolCall.SUBAGENT:
                break
    command, message = (item for item in items.values() if item.parent_item_id == parent.id)
    assert (parent.status, parent.turn_id) == (pb.Item.COMPLETED, turn.id)
    assert (command.id, command.tool_call.command.line) == (asked_for, f"touch {file}")
    assert message.agent_message.text == "from the child"
    assert file.path.exists()
    result = session.finish(turn)
    assert result.outcome == "COMPLETED"
    assert "from the parent" in result.text
    assert "from the child" not in result.text


@pytest.mark.needs("subagents")
def test_a_sub_agent_can_have_one_of_its_own(session):
    session.update(permission_policy=ALLOW_ALL)
    mark = session.get().last_sequence
    turn = session.start("AGENT AGENT SAY from the depths")
    deepest = session.wait_for(
        "item_completed",
        lambda item: item.parent_item_id and item.agent_message.text == "from the depths",
        after=mark,
    )
    inner = session.wait_for("item_completed", lambda item: item.id == deepest.parent_item_id, after=mark)
    outer = session.wait_for("item_completed", lambda item: item.id == inner.parent_item_id, after=mark)
    assert inner.tool_call.category == outer.tool_call.category == pb.ToolCall.SUBAGENT
    assert (outer.parent_item_id, outer.turn_id) == ("", turn.id)
    assert session.finish(turn).outcome == "COMPLETED"
