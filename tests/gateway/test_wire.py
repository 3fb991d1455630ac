"""The wire format, through real Envoy."""

import base64
import json
import random
import resource
import socket
import struct
from contextlib import ExitStack
from urllib.parse import urlsplit

import grpc
import httpx
import pytest
from google.api.httpbody_pb2 import HttpBody
from google.protobuf import message_factory
from google.rpc.status_pb2 import Status
from grpc_health.v1.health_pb2 import HealthCheckResponse

from sandlot import v1 as pb
from sandlot.v1.agent_service_pb2_grpc import AgentServiceStub
from sandlot_server.config import Config, Limits
from tests.gateway import upstream
from tests.support.http import VARIABLE, HttpError, http_rule, lines, methods

WATCH = "/v1/sessions/s/events:watch"
SSE = {"accept": "text/event-stream"}
JSON_STREAMS = [
    method
    for method in methods().values()
    if http_rule(method) and method.server_streaming and method.output_type is not HttpBody.DESCRIPTOR
]


def batch(cursor, text="hi"):
    return pb.EventBatch(
        cursor=cursor, events=[pb.Event(sequence=cursor, item_delta=pb.ItemDelta(text=text))]
    )


def assert_error(response, http_status, code, reason):
    assert (response.status_code, response.headers["content-type"]) == (http_status, "application/json")
    error = response.json()
    assert (error["code"], error["details"][0]["reason"]) == (code, reason)
    assert error["message"]


def test_a_unary_reply_is_bare_lower_camel_json_with_default_values(front):
    front.upstream.replies = [pb.Session(id="s", last_sequence=7, state=pb.Session.IDLE)]
    reply = front.http.get("/v1/sessions/s", headers=SSE).json()
    assert (reply["lastSequence"], reply["state"], reply["includeRaw"]) == ("7", "IDLE", False)


@pytest.mark.parametrize("method", JSON_STREAMS, ids=lambda method: method.name)
def test_every_json_stream_is_result_lines_and_then_an_error_line(front, method):
    reply = message_factory.GetMessageClass(method.output_type)
    message = 'No "room"]}, {"error":\n'
    failure = reply(error=Status(code=8, message=message))
    front.upstream.replies = [reply(), reply(), failure, grpc.StatusCode.RESOURCE_EXHAUSTED]
    verb, template, body = http_rule(method)
    response = front.http.request(verb, VARIABLE.sub("x", template), content=body and "{}")
    *results, last = map(json.loads, lines(response))
    assert [list(result) for result in results] == [["result"], ["result"]]
    assert last == {"error": {"code": 8, "message": message, "details": []}}


def test_an_error_inside_a_result_is_not_the_streams_error(front):
    event = pb.Event(turn_ended=pb.Turn(error=pb.TurnError(message='"error":{"code":1,"details":[]}}')))
    sent = [pb.EventBatch(events=[event]), pb.EventBatch(cursor=0, events=[event])]
    front.upstream.replies = sent
    assert list(front.stub.RunTurn(pb.RunTurnRequest(session_id="s"))) == sent


def test_the_servers_json_for_an_event_is_the_transcoders(server):
    session = server.session(include_raw=True, labels={"a": "<\u2028é"})
    session.ask("TODO\nWRITE a.txt x\nRUN exit 3\nUSAGE 3 4 0 0.25\nFLOOD 300", attachments=[{"data": b"x"}])
    turn = session.call("ListTurns").turns[0].id
    url = f"/v1/sessions/{session.id}/events"
    listed = server.http_stub.client.get(url, params={"turnId": turn, "pageSize": 1000}).json()["events"]
    watched = map(json.loads, lines(server.http_stub.client.get(f"{url}:watch", params={"turnId": turn})))
    assert [event for line in watched for event in line["result"]["events"]] == listed


def test_a_stream_that_fails_before_it_starts_has_an_http_status(front):
    front.upstream.replies = [grpc.StatusCode.NOT_FOUND]
    response = front.http.get(WATCH, headers=SSE)
    assert (response.status_code, response.json()["code"]) == (404, 5)


def test_server_sent_events_carry_the_cursor_as_their_id(front):
    # The server joins stored bytes, so the cursor may come last on the wire.
    reordered = pb.EventBatch(events=batch(4).events).SerializeToString() + b"\x08\x04"
    front.upstream.replies = [pb.EventBatch(cursor=0), reordered, pb.EventBatch(error=Status(code=14))]
    response = front.http.get(WATCH, headers={**SSE, "last-event-id": "3"})
    assert response.headers["content-type"] == "text/event-stream"
    heartbeat, events, error, end = response.text.split("\n\n")
    assert heartbeat == 'id: 0\ndata: {"result":{"cursor":"0","events":[]}}'
    assert events.startswith('id: 4\ndata: {"result":{"cursor":"4","events":[{')
    assert (error, end) == ('data: {"error":{"code":14,"message":"","details":[]}}', "")
    metadata = front.upstream.calls[0].metadata
    assert (metadata["last-event-id"], metadata["x-envoy-original-path"]) == ("3", WATCH)


def test_lines_of_any_size_arrive_whole(front):
    sizes = [1, 4_000_000, 1, 70_000, 1_100_000, 1]
    sent = [batch(at, "a" * size) for at, size in enumerate(sizes)] + [batch(9, "\0<\u2028" * 800_000)]
    front.upstream.replies = sent
    assert list(front.stub.WatchEvents(pb.WatchEventsRequest(session_id="s"))) == sent


def test_bytes_go_both_ways_exactly(front):
    data = b'\xef\xbb\xbf{"error":1}\n' + random.Random(1).randbytes(3_000_000)
    front.http.post("/v1/sessions:import?id=copy", content=data).raise_for_status()
    pieces = front.upstream.calls[0].requests
    assert (pieces[0].id, b"".join(piece.archive.data for piece in pieces)) == ("copy", data)

    front.upstream.replies = [
        HttpBody(content_type="application/json", data=data[:99]),
        HttpBody(data=data[99:]),
    ]
    response = front.http.get("/v1/sessions/s/contents/c", headers=SSE)
    assert (response.headers["content-type"], response.content) == ("application/json", data)
    assert response.headers["content-security-policy"].startswith("sandbox")


def test_a_message_that_does_not_parse_cuts_a_download(front):
    """This is how the server shows an HTTP caller that a download failed half way."""
    front.upstream.replies = [HttpBody(data=b"half"), b"\xff", grpc.StatusCode.INTERNAL]
    with pytest.raises(httpx.TransportError):
        front.http.get("/v1/sessions/s/contents/c")


@pytest.mark.parametrize(
    ("content", "prompt"),
    [
        (b"", ""),
        (iter([]), ""),
        (b'{"prompt": "a+b=c&d"}', "a+b=c&d"),
        (b'\xef\xbb\xbf{"prompt": "x"}\r\n', "x"),
    ],
    ids=["empty", "empty chunked", "plain", "BOM"],
)
def test_bodies_as_curl_sends_them(front, content, prompt):
    form = {"content-type": "application/x-www-form-urlencoded"}
    front.http.post("/v1/sessions/s/turns/t:steer", content=content, headers=form).raise_for_status()
    assert front.upstream.calls[0].requests == [
        pb.SteerTurnRequest(session_id="s", turn_id="t", prompt=prompt)
    ]


def test_paths_and_queries_reach_the_request(front):
    front.http.get("/v1/sessions?labels=a%3Db+c&labels=d%3De&state=IDLE&pageSize=3").raise_for_status()
    update = pb.UpdateSessionRequest(
        session_id="a b/é", session=pb.Session(model="m"), update_mask={"paths": ["model", "include_raw"]}
    )
    front.stub.UpdateSession(update)
    listing = pb.ListSessionsRequest(labels=["a=b c", "d=e"], state=pb.Session.IDLE, page_size=3)
    assert [call.requests for call in front.upstream.calls] == [[listing], [update]]


def test_a_token_in_the_query_works_for_get_alone_and_leaves_the_path(front):
    front.http.get(f"{WATCH}?access_token=se%2Bcret&afterSequence=2").raise_for_status()
    front.http.post("/v1/sessions?access_token=secret").raise_for_status()
    front.http.get("/v1/sessions?access_token=se%0D%0Acret").raise_for_status()
    get, *others = front.upstream.calls
    assert get.metadata.pop("authorization") == "Bearer se+cret"
    assert get.requests[0].after_sequence == 2
    assert "cret" not in repr([get, *others])


@pytest.mark.parametrize(
    ("verb", "path", "body", "expected"),
    [
        ("GET", "/v2/nothing", None, (404, 5, "UNKNOWN_PATH")),
        ("POST", "/sandlot.v1.AgentService/ListAgents", "{}", (404, 5, "UNKNOWN_PATH")),
        ("PUT", "/v1/sessions", "{}", (405, 12, "WRONG_METHOD")),
        ("GET", "/v1/sessions/s:suspend", None, (405, 12, "WRONG_METHOD")),
        ("POST", "/v1/sessions", '{"agent": "', (400, 3, "MALFORMED_REQUEST")),
        ("POST", "/v1/sessions", b'{"agent": "\xff"', (400, 3, "MALFORMED_REQUEST")),
        ("POST", "/v1/sessions", '{"mode": "NONSENSE"}', (400, 3, "MALFORMED_REQUEST")),
        ("POST", "/v1/sessions/s/turns:run", "prompt=x", (400, 3, "MALFORMED_REQUEST")),
        ("GET", f"{WATCH}?afterSequence=soon", None, (400, 3, "MALFORMED_REQUEST")),
    ],
)
def test_envoys_refusals_are_errors_like_the_servers(front, verb, path, body, expected):
    assert_error(front.http.request(verb, path, content=body), *expected)
    assert not any(call.requests for call in front.upstream.calls)


def test_a_wrong_method_is_told_the_right_ones(front):
    assert front.http.put("/v1/sessions/s").headers["allow"] == "DELETE, GET, PATCH"


def test_the_size_limit_allows_for_base64():
    def post(size):
        turn = {"attachments": [{"data": base64.b64encode(bytes(size)).decode()}]}
        return front.http.post("/v1/sessions/s/turns", json=turn)

    with upstream.front(config=Config(limits=Limits(max_request_bytes=3_000_000))) as front:
        assert post(3_000_000).status_code == 200
        assert_error(post(3_200_000), 413, 8, "REQUEST_TOO_LARGE")
        assert len(front.upstream.calls) == 1
        assert front.http.post("/v1/sessions:import", content=bytes(10_000_000)).status_code == 200


def test_health_is_the_grpc_servers(front):
    assert front.http.get("/healthz").json() == {"status": "SERVING"}
    front.upstream.health = HealthCheckResponse.NOT_SERVING
    assert_error(front.http.get("/healthz"), 503, 14, "SERVER_UNAVAILABLE")


def test_with_no_server_behind_it_everything_is_unavailable():
    with upstream.front(serving=False) as front:
        for path in ("/healthz", "/v1/agents", WATCH):
            assert_error(front.http.get(path), 503, 14, "SERVER_UNAVAILABLE")


def test_grpc_and_grpc_web_share_the_port(front):
    front.upstream.replies = sent = [batch(1), batch(2)]
    with grpc.insecure_channel(urlsplit(front.url).netloc) as channel:
        assert list(AgentServiceStub(channel).WatchEvents(pb.WatchEventsRequest(session_id="s"))) == sent

    web = {"content-type": "application/grpc-web+proto"}
    response = front.http.post("/sandlot.v1.AgentService/WatchEvents", content=bytes(5), headers=web)
    frames = b"".join(struct.pack(">BI", 0, reply.ByteSize()) + reply.SerializeToString() for reply in sent)
    assert response.content.startswith(frames + b"\x80")
    assert b"grpc-status:0" in response.content
    assert not any("x-envoy-original-path" in call.metadata for call in front.upstream.calls)


def open_watch(front, stack):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(front.url).port), 30))
    connection.sendall(f"GET {WATCH} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return connection


def test_more_streams_than_envoys_default_limit(front):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))
    front.upstream.replies = [batch(1), ...]
    with ExitStack() as stack:
        for _ in range(11):
            for connection in [open_watch(front, stack) for _ in range(100)]:
                assert connection.recv(12) == b"HTTP/1.1 200"


def test_streams_that_nobody_reads_hold_up_no_other():
    with upstream.front() as front, ExitStack() as stack:
        front.upstream.replies = [batch(1, "a" * 500_000).SerializeToString()] * 60
        for connection in [open_watch(front, stack) for _ in range(6)]:
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert front.http.get(WATCH).content.count(b"\n") == 60


def test_the_test_stub_fails_as_grpc_does(front):
    front.upstream.replies = [batch(1), ...]
    request = pb.WatchEventsRequest(session_id="s")
    late, cancelled = front.stub.WatchEvents(request, timeout=0.5), front.stub.WatchEvents(request)
    next(cancelled)
    cancelled.cancel()
    for stream, code in [(late, grpc.StatusCode.DEADLINE_EXCEEDED), (cancelled, grpc.StatusCode.CANCELLED)]:
        with pytest.raises(HttpError) as raised:
            list(stream)
        assert raised.value.code() == code
