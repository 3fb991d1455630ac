"""A key, a parameter, a field or an enum value that the server does not know is refused."""

import json
import shutil
import socket
import struct
import subprocess
from pathlib import Path
from urllib.parse import unquote

import httpx

from sandlot import v1 as pb
from sandlot_server.gateway.supervisor import find_envoy
from tests.gateway.test_wire import assert_error
from tests.support.driver import refused
from tests.support.http import VARIABLE, http_rule, methods
from tests.support.server import until

UNKNOWN, MALFORMED = "UNKNOWN_FIELD", "MALFORMED_REQUEST"
RULES = [{"action": "DENY", "tool": "x"}, {"action": "ALLOW", "comand": "git status"}]
SLIPS = [
    ("POST /v1/tokens", {"readonly": True}, UNKNOWN, '"readonly" is unknown. Did you mean readOnly?'),
    ("POST /v1/sessions", {"sandbox": {"type": "bubblewrap"}}, UNKNOWN, '"sandbox.type" is unknown'),
    (
        "POST /v1/sessions",
        {"permission_policy": {"rules": RULES}},
        UNKNOWN,
        '"permission_policy.rules[1].comand" is unknown. Did you mean command?',
    ),
    ("POST /v1/sessions/s/turns:run", {"budget": {"maxCost": 1}}, UNKNOWN, "Did you mean maxCostUsd?"),
    ("PATCH /v1/sessions/s", {"systemPrompt": 'a\\"\\', "mdoe": None}, UNKNOWN, '"mdoe" is unknown'),
    ("POST /v1/sessions", {"é" * 5000: 1}, UNKNOWN, "is unknown"),
    ("DELETE /v1/sandboxes/s", {"forse": True}, UNKNOWN, "Did you mean force?"),
    ("GET /v1/sessions?label=a", "", UNKNOWN, '"label" is unknown. Did you mean labels?'),
    ("GET /v1/sessions?access_token=t&pageSize.x=1", "", UNKNOWN, '"pageSize.x" is unknown'),
    ("POST /v1/sessions:import?sandbox.provder=a", "", UNKNOWN, "Did you mean provider?"),
    (
        "POST /v1/sessions",
        {"mode": "plan"},
        MALFORMED,
        "PLAN? The choices are: MODE_UNSPECIFIED, DEFAULT, PLAN.",
    ),
    ("GET /v1/sessions?state=BUSY", "", MALFORMED, "IDLE, RUNNING"),
    ("GET /v1/sessions?state=IDLE&state=RUNNING", "", MALFORMED, "given twice"),
    ("GET /v1/sessions?labels", "", MALFORMED, "has no value"),
    ("POST /v1/tokens", {"readOnly": True, "read_only": False}, MALFORMED, "given twice"),
    ("POST /v1/tokens", "{readonly: true}", MALFORMED, "not JSON"),
    ("POST /v1/tokens", '{} {"readOnly": true}', MALFORMED, "not JSON"),
    ("POST /v1/tokens", [{"readOnly": True}], MALFORMED, "cannot be a list"),
    ("POST /v1/sessions", {"model": {"name": "m"}}, MALFORMED, '"model" cannot be an object'),
    ("POST /v1/sessions", '{"skills":' + "[" * 100_000, MALFORMED, "too deeply"),
]


def check_slips(http):
    for call, body, reason, saying in SLIPS:
        response = http.request(*call.split(), content=body if isinstance(body, str) else json.dumps(body))
        assert_error(response, 400, 3, reason)
        assert saying in response.json()["message"], call


def test_a_slip_in_json_reaches_no_call(front):
    check_slips(front.http)
    assert not front.upstream.calls


def test_every_route_refuses_an_unknown_parameter(front):
    for verb, template, _ in filter(None, map(http_rule, methods().values())):
        assert_error(front.http.request(verb, VARIABLE.sub("x", template) + "?nonsense=1"), 400, 3, UNKNOWN)


def test_every_right_spelling_passes(front):
    body = r"""{
        "\u0061gent": "a", "system_prompt": "\"{\\", "includeRaw": true, "mode": 2,
        "check": null, "skills": [],
        "labels": {"any key": "}", "": "\\"}, "budget": {"maxCostUsd": 1.5e+0, "maxWorkingTime": "9s"}
    }"""
    front.http.post("/v1/sessions", content=body).raise_for_status()
    front.http.post("/v1/sessions:import?sandbox.limits.max_processes=9&sandbox.network=OPEN", content="x")
    front.http.request("DELETE", "/v1/sandboxes/s", json={"force": True}).raise_for_status()
    created, imported, deleted = (call.requests[0] for call in front.upstream.calls)
    assert created.session == pb.Session(
        agent="a",
        system_prompt='"{\\',
        include_raw=True,
        mode="PLAN",
        labels={"any key": "}", "": "\\"},
        budget={"max_cost_usd": 1.5, "max_working_time": {"seconds": 9}},
    )
    assert imported.sandbox == pb.Sandbox(limits={"max_processes": 9}, network="OPEN")
    assert deleted.force


def test_a_stand_alone_envoy_refuses_them_too(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, no_server = first.getsockname()[1], second.getsockname()[1]
    deploy = shutil.copytree(Path(__file__).parents[2] / "deploy", tmp_path / "deploy")
    config = deploy / "envoy.yaml"
    config.write_text(config.read_text().replace("7461", str(port)).replace("7460", str(no_server)))

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [find_envoy(), "--config-path", "envoy.yaml", "--disable-hot-restart", "--concurrency", "1"]
    with subprocess.Popen(command, cwd=deploy, env={}) as envoy:
        try:
            until(is_up)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                check_slips(http)
        finally:
            envoy.kill()


def from_a_newer_client():
    request = pb.CreateSessionRequest(session={"agent": "fake"})
    request.session.permission_policy.rules.add(action="ALLOW", category="COMMAND").MergeFromString(
        b"\xb8\x3e\x01"
    )
    return request


def test_unknown_protobuf_fields_and_enum_numbers(server):
    with refused("INVALID_ARGUMENT", UNKNOWN, "session.permission_policy.rules[0] has a field number 999"):
        server.stub.CreateSession(from_a_newer_client())
    with refused("INVALID_ARGUMENT", UNKNOWN, "field number 999"):
        server.stub.ImportSession(iter([pb.ImportSessionRequest.FromString(b"\xb8\x3e\x01")]))
    with refused(
        "INVALID_ARGUMENT", MALFORMED, "state cannot be 77. The choices are: STATE_UNSPECIFIED (0), "
    ):
        server.stub.ListSessions(pb.ListSessionsRequest(state=77))

    http, data = server.http_stub.client, from_a_newer_client().SerializeToString()
    over_web = http.post(
        "/sandlot.v1.AgentService/CreateSession",
        content=struct.pack(">BI", 0, len(data)) + data,
        headers={"content-type": "application/grpc-web+proto"},
    )
    assert over_web.headers["grpc-status"] == "3"
    assert "field number 999" in unquote(over_web.headers["grpc-message"])
    assert_error(http.post("/v1/sessions", json={"agent": "fake", "mode": 77}), 400, 3, MALFORMED)
    assert not server.stub.ListSessions(pb.ListSessionsRequest()).sessions
