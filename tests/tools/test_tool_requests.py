"""The rules of the caller's own tools, with the test in the place of the agent's MCP client."""

import json
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from sandlot import v1 as pb
from tests.support.driver import refused
from tests.tools.mcp_client import HELLO, Agent, message, offered

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
DOUBLE = {"name": "double", "description": "Doubles a number.", "input_schema_json": json.dumps(SCHEMA)}


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_a_call_waits_until_any_client_answers_and_the_first_answer_wins(server, via):
    session = server.session(tools=[DOUBLE])
    agent = Agent(session)
    result = agent.call({"n": 21})
    session.wait_for_state("WAITING")

    other = server.driver(session.id, via)
    [request] = other.call("ListToolRequests", state="PENDING").tool_requests
    assert (request.name, request.input_json, request.turn_id) == ("double", '{"n": 21}', agent.turn.id)
    assert request.expire_time.seconds - request.create_time.seconds == 300
    assert other.call("GetTurn", turn_id=agent.turn.id).state == pb.Turn.WAITING

    answered = other.call("AnswerToolRequest", id=request.id, output="42")
    assert (answered.state, answered.answered_by) == (pb.ToolRequest.ANSWERED, "main")
    assert result.result() == ("42", False)
    assert other.call("AnswerToolRequest", id=request.id, output="42") == answered
    with refused("FAILED_PRECONDITION", "ALREADY_ANSWERED"):
        other.call("AnswerToolRequest", id=request.id, output="42", is_error=True)
    with refused("NOT_FOUND", "TOOL_REQUEST_NOT_FOUND"):
        other.call("AnswerToolRequest", id="nothing")
    assert not other.call("ListToolRequests", state="PENDING").tool_requests


def test_a_bad_call_goes_back_to_the_model_and_makes_no_request(server):
    rules = [{"tool": "mcp__sandlot__forbidden", "action": "DENY"}]
    session = server.session(tools=[DOUBLE, {"name": "forbidden"}], permission_policy={"rules": rules})
    agent = Agent(session)
    for name, arguments, words in [
        ("double", {"n": "21"}, 'at $.n, "21" is not of type "integer"'),
        ("double", {}, '"n" is a required property'),
        ("triple", {}, "no tool 'triple'"),
        ("forbidden", {}, "policy does not allow"),
    ]:
        text, is_error = agent.call(arguments, name).result()
        assert is_error and words in text
    assert not session.call("ListToolRequests").tool_requests


def test_an_unanswered_call_expires(server):
    session = server.session(tools=[DOUBLE | {"timeout": {"nanos": 50_000_000}}])
    assert Agent(session).call({"n": 1}).result() == ("Nobody answered within 0.05 s.", True)
    [request] = session.call("ListToolRequests", state="EXPIRED").tool_requests
    with refused("FAILED_PRECONDITION", "REQUEST_CLOSED", "EXPIRED"):
        session.call("AnswerToolRequest", id=request.id, output="late")


def test_a_call_closes_when_the_agent_gives_up_or_the_turn_is_cancelled(server):
    session = server.session(tools=[DOUBLE])
    agent = Agent(session)
    results = [agent.call({"n": n}, id=n) for n in (1, 2)]
    for n in (1, 2):
        session.wait_for("tool_requested", lambda request, n=n: json.loads(request.input_json)["n"] == n)
    agent.post(message("notifications/cancelled", {"requestId": 1}, None))
    closed = session.wait_for("tool_resolved")
    assert (closed.input_json, closed.state) == ('{"n": 1}', pb.ToolRequest.CANCELLED)

    session.call("CancelTurn", turn_id=agent.turn.id)
    assert [each.state for each in session.finish(agent.turn).all("tool_resolved")] == [closed.state] * 2
    assert results[1].result() == ("The call was cancelled.", True)


def test_an_output_past_the_limit_is_refused_and_the_call_still_waits(server):
    session = server.session(tools=[DOUBLE], secrets={"PASSWORD": "correct-horse-battery"})
    result = Agent(session).call({"n": 1})
    request = session.wait_for("tool_requested")
    with refused("INVALID_ARGUMENT", "OUTPUT_TOO_LARGE"):
        session.call("AnswerToolRequest", id=request.id, output="x" * 600_000)
    answered = session.call("AnswerToolRequest", id=request.id, output="correct-horse-battery")
    assert result.result() == ("correct-horse-battery", False)
    assert "horse" not in answered.output


def test_a_call_outlives_a_crash_of_the_server(start_server):
    server = start_server()
    session = server.session("claude", tools=[DOUBLE], permission_policy={"default_action": "ALLOW"})
    request = session.wait_for(
        "tool_requested", turn=(turn := session.start('TOOL mcp__sandlot__double {"n": 21}'))
    )
    server.restart()
    session.call("AnswerToolRequest", id=request.id, output="forty-two")
    result = session.finish(turn)
    assert (result.outcome, "forty-two" in result.text) == ("COMPLETED", True)
    assert [request.state for request in result.all("tool_resolved")] == [pb.ToolRequest.ANSWERED]


def test_each_run_of_the_agent_has_its_own_secret(server):
    session = server.session(tools=[DOUBLE])
    earlier = offered(session)["headers"][0]["value"]
    session.call("SuspendSession")
    agent = Agent(session)
    for wrong in (earlier, "Bearer", ""):
        agent.headers["Authorization"] = wrong
        assert agent.post(message("tools/list", {})).status_code == 403


def test_an_agent_may_hang_up_as_soon_as_it_has_its_answer(server):
    agent = Agent(server.session(tools=[DOUBLE]))
    for _ in range(30):
        del agent.headers["mcp-session-id"]
        with closing(HTTPConnection(urlsplit(agent.url).netloc)) as connection:
            headers = agent.headers | {"content-type": "application/json"}
            connection.request("POST", "/mcp", json.dumps(message("initialize", HELLO)), headers)
            with connection.getresponse() as response:
                agent.headers["mcp-session-id"] = response.headers["mcp-session-id"]
        assert agent.post(message("notifications/initialized", {}, None)).status_code == 202


def test_an_agent_with_only_stdio_gets_a_command(server):
    session = server.session(tools=[DOUBLE], env={"ACP_AGENT": "bare"})
    bridge = offered(session)
    [variable] = bridge["env"]

    def start(secret):
        command, pipe = [bridge["command"], *bridge["args"]], subprocess.PIPE
        return subprocess.Popen(command, env={variable["name"]: secret}, stdin=pipe, stdout=pipe, text=True)

    with start(variable["value"]) as process:
        print(json.dumps(message("initialize", HELLO)), file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["result"]["serverInfo"]["name"] == "sandlot"
        print(json.dumps(message("notifications/initialized", {}, None)), file=process.stdin)
        call = message("tools/call", {"name": "double", "arguments": {"n": 2}}, 2)
        print(json.dumps(call), file=process.stdin, flush=True)
        session.call("AnswerToolRequest", id=session.wait_for("tool_requested").id, output="4")
        assert json.loads(process.stdout.readline())["result"]["content"][0]["text"] == "4"
    with start("wrong") as process:
        print(json.dumps(message("initialize", HELLO)), file=process.stdin, flush=True)
        assert process.stdout.readline() == ""


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tools": [{"name": "two words"}]}, "tools[0] needs a name"),
        ({"tools": [{"name": "a"}, {"name": "A"}]}, "not the only tool"),
        ({"tools": [{"name": "a", "input_schema_json": "{"}]}, "tools[0].input_schema_json is not a usable"),
        ({"tools": [{"name": "a", "input_schema_json": '{"type": "array"}'}]}, '"type": "object"'),
        ({"tools": [{"name": "a", "timeout": {"seconds": 0}}]}, "timeout of more than zero"),
        ({"tools": [{"name": f"t{n}"} for n in range(129)]}, "128 tools"),
        ({"tools": [DOUBLE], "mcp_servers": [{"name": "sandlot", "command": ["x"]}]}, "Rename it"),
    ],
)
def test_a_bad_declaration_is_refused(server, settings, words):
    with refused("INVALID_ARGUMENT", saying=words):
        server.session(**settings)


def test_an_ask_rule_holds_for_a_call_that_goes_straight_to_the_server(server):
    rules = [{"tool": "mcp__sandlot__double", "action": "ASK"}]
    session = server.session(tools=[DOUBLE], permission_policy={"rules": rules})
    agent = Agent(session)
    denied = agent.call({"n": 1})
    first = session.wait_for("permission_requested")
    session.resolve(first, "DENY", "Not that.")
    assert denied.result() == ("Not that.", True)
    assert not session.call("ListToolRequests").tool_requests

    allowed = agent.call({"n": 2})
    session.resolve(session.wait_for("permission_requested", lambda it: it.id != first.id), "ALLOW_ONCE")
    session.call("AnswerToolRequest", id=session.wait_for("tool_requested").id, output="4")
    assert allowed.result() == ("4", False)
