"""Delegation. The rules are shown on the scripted ACP agent, and the whole on real agents."""

import json
import signal
from contextlib import closing, suppress

import grpc
import psutil
import pytest

from sandlot import v1 as pb
from sandlot_server.models.scripted import INPUT_TOKENS
from tests.support.driver import ALLOW_ALL, refused
from tests.support.processes import has_ended
from tests.support.server import Server, install, until
from tests.tools.mcp_client import Agent

CONFIG = """
[profiles.worker]
agent = "fake"
description = "Does as it is told."

[profiles.lenient]
agent = "fake"
permission_policy.default_action = "ALLOW"

[profiles.wary]
agent = "fake"
permission_policy.default_action = "ASK"

[profiles.manager]
agent = "fake"
delegation = { profiles = ["manager", "worker", "lenient"], max_depth = 5, max_children = 100 }

[profiles.elsewhere]
agent = "fake"
sandbox.provider = "host"

[profiles.checked]
agent = "fake"
check.command = "make test"

[profiles.claude]
agent = "claude"
endpoint = "scripted"

[profiles.codex]
agent = "codex"
endpoint = "scripted"

[profiles.builtin]
agent = "builtin"
endpoint = "scripted"
"""


@pytest.fixture(scope="module")
def _server():
    with closing(Server(CONFIG)) as server:
        yield server.start()


@pytest.fixture
def server(_server):
    yield _server
    _server.check_and_clear()


class Parent(Agent):
    def __init__(self, server, *profiles, delegation=(), turn=(), **settings):
        self.server = server
        self.session = server.session(delegation={"profiles": profiles, **dict(delegation)}, **settings)
        super().__init__(self.session, **dict(turn))

    def children(self):
        return children_of(self.server, self.session)


def children_of(server, session):
    found = server.stub.ListSessions(pb.ListSessionsRequest(parent_session_id=session.id)).sessions
    return [server.driver(each.id) for each in reversed(found)]


def delegate(agent, *tasks, **options):
    """Each task is "profile: prompt"."""
    tasks = [dict(zip(("profile", "prompt"), task.split(": ", 1), strict=True)) for task in tasks]
    return agent.call({"tasks": tasks, **options}, "delegate")


def reports(call):
    return json.loads(call.result()[0])


def outcomes(call):
    return [(report["outcome"], report.get("answer")) for report in reports(call)]


def hanging_child(parent):
    """Its call, its session, and the process that it has started."""
    call = delegate(parent, "worker: CHILD\nHANG")
    [child] = until(parent.children)
    return call, child, psutil.Process(int(child.wait_for("item_delta").text.split()[1]))


@pytest.mark.parametrize(
    ("parent", "child"), [("claude", "codex"), ("codex", "builtin"), ("builtin", "claude")]
)
@pytest.mark.slow
def test_one_vendors_agent_delegates_to_anothers(server, tmp_path, parent, child):
    for agent in {parent, child} - {"builtin"}:
        install(agent)
    session = server.session(parent, cwd=tmp_path, delegation={"profiles": [child]})
    task = {"profile": child, "prompt": "RUN echo made > made.txt\nSAY The file is there."}
    result = session.run(f"TOOL mcp__sandlot__delegate {json.dumps({'tasks': [task]})}", "ALLOW_ONCE")

    assert result.outcome == "COMPLETED"
    assert "The file is there." in result.text
    assert (tmp_path / "made.txt").read_text() == "made\n"
    assert [change.path for change in result.turn.file_changes] == ["made.txt"]
    [helper] = [each.get() for each in children_of(server, session)]
    assert (helper.agent, helper.sandbox_id, helper.state) == (
        child,
        session.get().sandbox_id,
        helper.SUSPENDED,
    )
    [item] = [each for each in result.items("tool_call") if each.tool_call.child_session_id == helper.id]
    [asked] = [each for each in result.all("permission_resolved") if each.decider == each.CALLER]
    assert (asked.child_session_id, asked.item_id) == (helper.id, item.id)
    assert (helper.usage.input_tokens, result.turn.usage.input_tokens) == (2 * INPUT_TOKENS, 4 * INPUT_TOKENS)
    assert result.turn.usage.cost_usd > helper.usage.cost_usd > 0


def test_tasks_run_in_order_and_a_failure_skips_the_rest(server):
    parent = Parent(server, "worker")
    call = delegate(
        parent, "worker: RUN echo one > f\nSAY wrote", "worker: RUN cat f\nFAIL broke", "worker: SAY no"
    )
    assert outcomes(call) == [("COMPLETED", "wrote"), ("FAILED", ""), ("SKIPPED", None)]
    assert call.result()[1] and "broke" in reports(call)[1]["error"]
    _, second = parent.children()
    assert (
        second.wait_for("item_completed", lambda item: item.HasField("tool_call")).tool_call.output == "one\n"
    )


def test_parallel_tasks_run_at_once_and_their_usage_adds_up(server, tmp_path):
    parent = Parent(server, "worker", cwd=tmp_path)
    tasks = [
        f"worker: RUN touch {a}\nAWAIT {tmp_path / b}\nUSAGE 10 1 0 0.25\nSAY {a}" for a, b in ("ab", "ba")
    ]
    assert outcomes(delegate(parent, *tasks, parallel=True)) == [("COMPLETED", "a"), ("COMPLETED", "b")]
    parent.session.call("CancelTurn", turn_id=parent.turn.id)
    for usage in parent.session.finish(parent.turn).turn.usage, parent.session.get().usage:
        assert (usage.input_tokens, usage.output_tokens, usage.cost_usd, usage.tool_calls) == (20, 2, 0.5, 4)


def test_a_child_has_no_more_rights_than_its_parent_then_or_later(server, tmp_path):
    policy = {"default_action": "ALLOW", "rules": [{"command": "touch *", "action": "DENY"}]}
    parent = Parent(server, "lenient", cwd=tmp_path, permission_policy=policy, env={"PLACE": "harbour"})
    call = delegate(parent, "lenient: PERMIT touch f", "lenient: PERMIT true", "lenient: ENV PLACE")
    assert [answer for _, answer in outcomes(call)] == ["denied", "allowed", "harbour"]
    child = parent.children()[0]
    assert child.wait_for("permission_resolved").decided_by == "inherited_policies[0].rules[0]"
    parent.session.call("SuspendSession")
    assert child.ask("PERMIT touch f") == "denied"
    assert not (tmp_path / "f").exists()


def test_a_profile_can_be_stricter_and_its_requests_are_answered_in_either_session(server):
    parent = Parent(server, "wary", permission_policy=ALLOW_ALL)
    call = delegate(parent, "wary: PERMIT echo 1\nPERMIT echo 2\nASK", "wary: PERMIT echo 1")
    session = parent.session
    session.resolve(session.wait_for("permission_requested"), "ALLOW_FOR_SESSION")
    [child] = parent.children()
    session.wait_for("permission_requested", lambda request: request.title == "echo 2")
    child.resolve(child.wait_for("permission_requested", lambda request: request.title == "echo 2"), "DENY")
    question = session.wait_for("question_asked")
    assert question.child_session_id == child.id
    session.call(
        "AnswerQuestion", id=question.id, answers=[{"choices": [question.parts[0].choices[1].label]}]
    )

    first, second = (answer for _, answer in outcomes(call))
    assert first == 'answer "blue"'
    assert second == "allowed"
    requests = session.call("ListPermissionRequests").permission_requests
    assert [(each.decision, each.decider) for each in requests] == [
        (pb.PermissionRequest.ALLOW_FOR_SESSION, pb.PermissionRequest.CALLER),
        (pb.PermissionRequest.DENY, pb.PermissionRequest.CALLER),
        (pb.PermissionRequest.ALLOW_ONCE, pb.PermissionRequest.GRANT),
    ]


def test_a_change_of_the_parents_policy_reaches_a_running_child(server):
    parent = Parent(server, "lenient")
    call = delegate(parent, "lenient: PERMIT true")
    parent.session.wait_for("permission_requested")
    parent.session.update(permission_policy={"default_action": "DENY"})
    assert outcomes(call) == [("COMPLETED", "denied")]


def test_a_child_follows_its_parents_policy_in_later_turns_too(server):
    parent = Parent(server, "worker", permission_policy=ALLOW_ALL)
    assert outcomes(delegate(parent, "worker: PERMIT true")) == [("COMPLETED", "allowed")]
    [child] = parent.children()
    parent.session.update(permission_policy={"default_action": "DENY"})
    assert child.ask("PERMIT true") == "denied"

    parent.session.update(permission_policy={"default_action": "ASK"})
    child.wait_for("permission_requested", turn=(waiting := child.start("PERMIT true")))
    parent.session.update(permission_policy=ALLOW_ALL)
    assert child.finish(waiting).text == "allowed"

    child.update(permission_policy={"default_action": "DENY"})  # which is no copy, and stays
    parent.session.update(permission_policy={"default_action": "ASK"})
    assert child.ask("PERMIT true") == "denied"


def test_depth_and_count_are_bounded_over_the_whole_tree(server):
    root = Parent(server, "manager", "worker", delegation={"max_depth": 2, "max_children": 3})
    delegate(root, "manager: SETTINGS\nHANG")
    [middle] = until(root.children)
    assert middle.get().delegation == pb.Delegation(
        profiles=["manager", "worker"], max_depth=1, max_children=3, child_budget={}
    )
    manager = Agent(middle, json.loads(middle.wait_for("item_delta").text)["mcp_servers"][0])
    assert "is not one of" in delegate(manager, "lenient: SAY hi").result()[0]
    assert "Only 2 more" in delegate(manager, *["worker: SAY hi"] * 3).result()[0]

    call = delegate(manager, "manager: PERMIT true\nUSAGE 7 0")
    request = root.session.wait_for("permission_requested")
    [leaf] = children_of(server, middle)
    assert request.child_session_id == leaf.id
    assert not leaf.get().HasField("delegation")
    root.session.resolve(request, "ALLOW_ONCE")
    assert outcomes(call) == [("COMPLETED", "allowed")]
    assert root.session.get().usage.input_tokens == 7
    assert "Only 1 more" in delegate(manager, *["worker: SAY hi"] * 2).result()[0]

    root.session.call("DeleteSession")
    assert not server.stub.ListSessions(pb.ListSessionsRequest()).sessions


def test_a_child_is_bound_by_its_own_budget_and_by_what_its_parent_has_left(server):
    delegation = {"child_budget": {"max_tool_calls": 1}}
    parent = Parent(server, "worker", delegation=delegation, turn={"budget": {"max_tokens": 100}})
    assert outcomes(delegate(parent, "worker: RUN true\nRUN true\nHANG")) == [("LIMIT_REACHED", "")]
    delegate(parent, "worker: USAGE 60 0", "worker: USAGE 60 0", "worker: SAY never")
    result = parent.session.finish(parent.turn)
    assert (result.outcome, result.turn.usage.input_tokens) == ("LIMIT_REACHED LIMIT", 120)
    assert [child.get().budget.max_tokens for child in parent.children()] == [100, 100, 40]


def test_a_cancel_reaches_the_child_before_the_parents_turn_ends(server):
    parent = Parent(server, "worker")
    _, child, process = hanging_child(parent)
    parent.session.call("CancelTurn", turn_id=parent.turn.id)
    assert parent.session.finish(parent.turn).outcome == "CANCELLED"
    assert child.call("GetTurn", turn_id="task").stop_reason == pb.Turn.CANCELLED
    assert child.get().state == pb.Session.SUSPENDED
    assert has_ended(process)


def test_the_parent_goes_on_when_its_child_is_deleted(server):
    parent = Parent(server, "worker")
    call, child, process = hanging_child(parent)
    child.call("DeleteSession")
    assert reports(call)[0]["outcome"] in ("CANCELLED", "FAILED")
    assert has_ended(process)
    assert outcomes(delegate(parent, "worker: SAY next")) == [("COMPLETED", "next")]


def test_a_parent_and_its_child_go_on_after_a_wait_a_deploy_and_a_crash(start_server, tmp_path):
    server = start_server(CONFIG + "[limits]\npark_seconds = 0.3")
    parent = server.session("claude", cwd=tmp_path, delegation={"profiles": ["worker"]})
    prompt = "PERMIT echo a >> f\nAWAIT go\nRUN echo b >> f\nSAY finished"
    turn = parent.start(
        f"TOOL mcp__sandlot__delegate {json.dumps({'tasks': [{'profile': 'worker', 'prompt': prompt}]})}"
    )
    for event in parent.watch(turn_id=turn.id):
        if (request := event.permission_requested).child_session_id:
            break
        if request.state == request.PENDING:
            parent.resolve(request, "ALLOW_ONCE")
    parent.wait_for("notice", lambda notice: notice.kind == notice.PAUSED, turn=turn)
    server.restart(signal.SIGTERM)
    parent.resolve(request, "ALLOW_ONCE")
    (child := server.driver(request.child_session_id)).wait_for(
        "item_completed", lambda item: item.status == item.COMPLETED and item.HasField("tool_call")
    )
    server.restart(signal.SIGKILL)
    (tmp_path / "go").touch()
    result = parent.finish(turn)
    assert (result.outcome, "finished" in result.text) == ("COMPLETED", True)
    assert (tmp_path / "f").read_text().split() == ["a", "b"]
    assert len(child.call("ListTurns").turns) == 1


def busy_child_of_a_suspended_parent(server):
    parent = Parent(server, "worker")
    reports(delegate(parent, "worker: SAY done"))
    [child] = parent.children()
    parent.session.call("SuspendSession")
    child.wait_for("item_delta", turn=child.start("SAY busy\nHANG"))
    return parent.session, child


def test_a_sandbox_knows_the_children_of_a_parent_that_no_longer_delegates(server):
    parent, child = busy_child_of_a_suspended_parent(server)
    updated = parent.call("UpdateSession", session={}, update_mask={"paths": ["delegation"]})
    with refused("FAILED_PRECONDITION", saying=child.id):
        server.stub.SuspendSandbox(pb.SuspendSandboxRequest(sandbox_id=updated.sandbox_id))


def test_retention_keeps_a_parent_for_as_long_as_its_child(start_server):
    server = start_server(CONFIG)
    parent, child = busy_child_of_a_suspended_parent(server)
    child.start("HANG")  # queued, and so it runs after the restart
    newer = server.session()
    newer.call("SuspendSession")
    server.config += "[retention]\nmax_age_days = 1e-9\ncheck_seconds = 0.05"
    server.restart()

    def listed():
        return {each.id for each in server.stub.ListSessions(pb.ListSessionsRequest()).sessions}

    until(lambda: newer.id not in listed())
    assert listed() == {parent.id, child.id}
    with suppress(grpc.RpcError):  # it may be deleted before the reply is read
        child.call("SuspendSession")
    until(lambda: not listed())
