"""Each mistake in a call gets its code, its reason and a remedy, over gRPC and over HTTP."""

import pytest

from sandlot import v1 as pb
from tests.support.driver import refused

pytestmark = pytest.mark.parametrize("via", ["grpc", "http"])


def test_mistakes_in_a_session(server, via, tmp_path):
    stub = server.stub if via == "grpc" else server.http_stub
    (tmp_path / "file").touch()
    for fields, code, reason, saying in [
        ({"agent": "claud"}, "INVALID_ARGUMENT", "UNKNOWN_AGENT", "Did you mean claude?"),
        ({"agent": ""}, "INVALID_ARGUMENT", "UNKNOWN_AGENT", "agent is required"),
        ({"cwd": str(tmp_path / "missing")}, "INVALID_ARGUMENT", "BAD_CWD", "missing"),
        ({"cwd": str(tmp_path / "file")}, "INVALID_ARGUMENT", "BAD_CWD", "file"),
        ({"cwd": "relative"}, "INVALID_ARGUMENT", "BAD_CWD", "absolute"),
        ({"cwd": "/tmp/\0"}, "INVALID_ARGUMENT", "BAD_CWD", ""),
        ({"cwd": "/" + "long" * 5000}, "INVALID_ARGUMENT", "BAD_CWD", ""),
        ({"agent": "claude"}, "FAILED_PRECONDITION", "MISSING_API_KEY", "ANTHROPIC_API_KEY"),
        ({"agent": "claude", "endpoint": "nowhere"}, "INVALID_ARGUMENT", "UNKNOWN_ENDPOINT", "scripted"),
        ({"id": "../up"}, "INVALID_ARGUMENT", "BAD_ID", "letters"),
        ({"env": {"A=B": "c"}}, "INVALID_ARGUMENT", "BAD_SETTING", "A=B"),
        ({"secrets": {"PIN": "1234"}}, "INVALID_ARGUMENT", "BAD_SETTING", "too short"),
        ({"labels": {"a": "x" * 600_000}}, "INVALID_ARGUMENT", "SESSION_TOO_LARGE", "512 KiB"),
        ({"permission_policy": {"timeout": {"seconds": -1}}}, "INVALID_ARGUMENT", None, "timeout"),
    ]:
        with refused(code, reason, saying):
            stub.CreateSession(pb.CreateSessionRequest(session={"agent": "fake", **fields}))
    assert not stub.ListSessions(pb.ListSessionsRequest()).sessions
    assert not stub.ListSandboxes(pb.ListSandboxesRequest()).sandboxes


def test_mistakes_in_a_turn(server, via):
    session = server.session(via=via)
    for prompt in ("", " \r\n\t"):
        with refused("INVALID_ARGUMENT", "EMPTY_PROMPT"):
            session.start(prompt)
    with refused("INVALID_ARGUMENT", "BAD_ID"):
        session.start("SAY hi", id="x" * 129)
    for method in ("GetTurn", "CancelTurn", "ListItems", "ListEvents"):
        with refused("NOT_FOUND", "TURN_NOT_FOUND"):
            session.call(method, turn_id="missing")
    with refused("NOT_FOUND", "SESSION_NOT_FOUND"):
        server.driver("missing", via).start("SAY hi")
    assert not session.call("ListTurns").turns


def test_an_agent_or_a_profile_that_a_call_addresses_is_not_found(server, via):
    stub = server.stub if via == "grpc" else server.http_stub
    with refused("NOT_FOUND", "AGENT_NOT_FOUND", "Did you mean claude?"):
        stub.GetAgent(pb.GetAgentRequest(agent_id="claud"))
    with refused("NOT_FOUND", "AGENT_NOT_FOUND"):
        stub.ListModels(pb.ListModelsRequest(agent_id="claud"))
    with refused("NOT_FOUND", "PROFILE_NOT_FOUND"):
        stub.GetProfile(pb.GetProfileRequest(profile_id="none"))


def test_a_bad_token(server, via):
    stub = server.connect(None) if via == "grpc" else server.http_stub
    with refused("UNAUTHENTICATED", "BAD_TOKEN", "SANDLOT_TOKEN"):
        stub.ListSessions(pb.ListSessionsRequest(), metadata=[("authorization", "Bearer wrong")])


def test_an_error_about_a_long_name_still_reaches_the_caller(server, via):
    with refused("NOT_FOUND", "SESSION_NOT_FOUND"):
        server.driver("é" * 5000, via).get()
