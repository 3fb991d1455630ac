"""Envoy's defaults and a browser's reach, in front of the real server."""

import json
import time

import pytest

from sandlot import v1 as pb
from tests.support.driver import refused
from tests.support.http import lines

ENVOYS_ROUTE_TIMEOUT_SECONDS = 15


@pytest.mark.slow
def test_quiet_streams_and_slow_calls_outlive_envoys_default_timeout(start_server):
    server = start_server("[limits]\nheartbeat_seconds = 3600\n", http=True)
    session = server.session(via="http")
    seconds = ENVOYS_ROUTE_TIMEOUT_SECONDS + 5
    began = time.monotonic()
    assert session.ask(f"SLEEP {seconds}\nSAY still here") == "still here"
    assert time.monotonic() - began > seconds


def test_an_unknown_session_is_404_for_calls_and_streams(server):
    for path in ("", "/turns", "/events", "/events:watch", "/contents/any"):
        response = server.http_stub.client.get(f"/v1/sessions/nobody{path}")
        assert response.status_code == 404, path
        assert response.json()["details"][0]["reason"] == "SESSION_NOT_FOUND"


def test_a_failure_after_the_first_event_is_a_last_error_line(server):
    session = server.session()
    with server.http_stub.client.stream("GET", f"/v1/sessions/{session.id}/events:watch") as response:
        replies = map(json.loads, lines(response))
        next(reply for reply in replies if reply["result"]["events"])
        session.call("DeleteSession")
        *_, last = replies
    assert list(last) == ["error"]
    assert last["error"]["details"][0]["reason"] == "SESSION_NOT_FOUND"


def test_a_3_mb_body_arrives_whole(server):
    session, prompt = server.session(via="http"), "é" * 1_500_000
    marks = {mark.field: mark.content_id for mark in session.run(prompt).turn.truncated}
    assert session.content(marks["prompt"]) == session.content(marks["output_text"]) == prompt.encode()


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://foreign.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "foreign.example"},
        {"host": "localhost.foreign.example"},
    ],
)
def test_a_foreign_origin_or_host_is_refused_before_any_call_runs(server, headers):
    request = pb.CreateSessionRequest(session={"agent": "fake"})
    with refused("PERMISSION_DENIED", "FOREIGN_HOST_OR_ORIGIN"):
        server.http_stub.CreateSession(request, metadata=headers.items())
    assert not server.stub.ListSessions(pb.ListSessionsRequest()).sessions
