import contextlib
import socket
import tracemalloc

import anyio
import httpx
import pytest
from aiohttp import web
from yarl import URL

from sandlot import v1 as pb
from sandlot_server.config.proxies import proxy_for
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.relay.calls import Call, Ending, Replying, Tokens, Waiting
from sandlot_server.models.relay.server import Relay
from tests.support.sandboxes import until, web_server, workspaces_in

pytestmark = pytest.mark.anyio

KEY = "the-real-key"


class Heard(list):
    admitting = True
    hear = list.append

    async def admit(self, body):
        return self.admitting


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
async def relay(tmp_path, heard):
    """Gives a client that has what an agent would be given."""

    @contextlib.asynccontextmanager
    async def relay(base_url, api="anthropic-messages", header="x-api-key", environ=None, key=KEY, **options):
        endpoint = Endpoint("real", api, base_url, key, key_source="the variable MY_KEY")
        async with (
            Relay(endpoint, environ or {}, heard, options.pop("seconds", 120), **options) as relay,
            sandbox.expose(relay.serve) as port,
        ):
            inside = relay.seen_from_inside(port)
            headers = {header: ("Bearer " if header == "authorization" else "") + inside.api_key}
            async with httpx.AsyncClient(
                base_url=inside.base_url, headers=headers, trust_env=False, verify=False
            ) as client:
                yield client

    async with workspaces_in(tmp_path) as workspaces:
        sandbox = await workspaces.open((await workspaces.create(pb.Sandbox(provider="host"))).id)
        yield relay


@pytest.mark.parametrize(
    ("api", "header", "path"),
    [
        ("anthropic-messages", "x-api-key", "/v1/messages?beta=true"),
        ("anthropic-messages", "authorization", "/v1/messages/count_tokens"),
        ("openai-responses", "authorization", "/responses"),
        ("openai-chat", "authorization", "/chat/completions"),
        ("gemini", "x-goog-api-key", "/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse"),
    ],
)
async def test_a_model_call_gets_the_real_key_outside(relay, api, header, path):
    body = bytes(range(256)) * 8000
    async with web_server() as model, relay(f"{model.url}/gateway/", api, header) as client:
        assert (await client.post(path, content=body, headers={"anthropic-beta": "x"})).text == "hello"
    [seen] = model.requests
    assert (seen.target, seen.body, seen.headers["anthropic-beta"]) == (f"/gateway{path}", body, "x")
    own = {"anthropic-messages": {"x-api-key": KEY}, "gemini": {"x-goog-api-key": KEY}}
    carried = {name: value for name, value in seen.headers.items() if KEY in value}
    assert carried == own.get(api, {"authorization": f"Bearer {KEY}"})
    assert "sandlot-relay" not in str(seen.headers)


async def test_a_key_in_the_query_moves_to_a_header(relay):
    async with web_server() as model, relay(model.url, "gemini", "unused") as client:
        await client.post("/v1beta/models/m:generateContent", params={"key": client.headers.pop("unused")})
    [seen] = model.requests
    assert (seen.target, seen.headers["x-goog-api-key"]) == ("/v1beta/models/m:generateContent", KEY)


@pytest.mark.parametrize(
    ("method", "target"),
    [
        ("GET", b"/v1/messages"),
        ("POST", b"/v1/files"),
        ("POST", b"/v1/messages/batches"),
        ("POST", b"/v1/responses"),
        ("POST", b"/v1/messages/../files"),
        ("GET", b"/v1/models/.."),
        ("GET", b"/v1/models/a%2f..%2f..%2ffiles"),
        ("DELETE", b"/v1/models/a"),
    ],
)
async def test_nothing_but_model_calls_goes_through(relay, method, target):
    async with web_server() as model, relay(model.url) as client:
        assert (await client.request(method, "/", extensions={"target": target})).status_code == 404
    assert model.requests == []


async def test_no_other_host_can_be_named(relay):
    async with web_server() as model, web_server() as other, relay(model.url) as client:
        host = {"host": other.url.removeprefix("http://")}
        await client.post("/", headers=host, extensions={"target": f"{other.url}/v1/messages".encode()})
    assert other.requests == []
    assert model.requests[0].headers["host"] == model.url.removeprefix("http://")


async def test_another_sessions_placeholder_is_refused(relay):
    async with web_server() as model, relay(model.url) as mine, relay(model.url) as theirs:
        assert (await mine.post("/v1/messages", headers=theirs.headers)).status_code == 401
    assert model.requests == []


async def test_a_reply_streams_and_leaving_ends_the_call(relay, heard):
    ended = []

    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"first")
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    async with web_server(answer) as model, relay(model.url) as client:
        async with (
            client.stream("POST", "/v1/messages") as reply,
            contextlib.aclosing(reply.aiter_raw()) as chunks,
        ):
            assert await anext(chunks) == b"first"
        await until(lambda: ended)
    assert [heard[0], heard[1].ending] == [Replying(aside=False), Ending.ABANDONED]


async def test_a_reply_cut_short_does_not_look_whole(relay, heard):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response

    async with web_server(answer) as model, relay(model.url) as client:
        with pytest.raises(httpx.RemoteProtocolError):
            await client.post("/v1/messages")
    assert (len(model.requests), heard[-1].ending, heard[-1].error.retryable) == (1, Ending.BROKEN, True)


async def test_an_error_comes_back_without_the_key(relay, heard):
    async def answer(_):
        return web.Response(
            status=400, text=f"{KEY} is over its limit", headers={"request-id": "3", "x-key": KEY}
        )

    async with web_server(answer) as model, relay(model.url) as client:
        reply = await client.post("/v1/messages")
    assert (reply.status_code, reply.headers["request-id"], reply.text) == (
        400,
        "3",
        "[key] is over its limit",
    )
    assert KEY not in f"{reply.headers} {heard}"


async def test_a_redirect_does_not_take_the_key_elsewhere(relay, heard):
    async def answer(_):
        return web.Response(status=307, headers={"location": other.url})

    async with web_server() as other, web_server(answer) as model, relay(model.url) as client:
        assert (await client.post("/v1/messages")).is_error
    assert other.requests == []
    assert "redirects" in heard[-1].error.message


async def test_an_endpoint_that_never_took_a_connection_is_soon_given_up(relay, heard):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with relay(f"http://127.0.0.1:{closed.getsockname()[1]}") as client:
            await client.post("/v1/messages")
    assert sum(each.seconds for each in heard[:-1]) < 2
    assert "real could not be reached: Connection refused" in heard[-1].error.message


async def test_one_that_has_answered_before_is_waited_for_until_the_session_stops(relay, heard):

    async def admit(body):
        return sum(each.seconds for each in heard) < 1.6

    heard.admit = admit
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with relay(f"http://127.0.0.1:{closed.getsockname()[1]}", reached=True) as client:
            assert (await client.post("/v1/messages")).status_code == 400
    assert [each.attempt for each in heard] == [2, 3, 4]


async def test_a_call_that_fails_before_its_first_byte_is_sent_again_whole(relay, heard):
    async def answer(request):
        if len(model.requests) == 1:
            return web.Response(status=429, headers={"retry-after-ms": "600"})
        if len(model.requests) == 2:
            response = web.StreamResponse()
            await response.prepare(request)
            request.transport.close()
            return response
        return web.json_response({"stop_reason": "end_turn", "usage": {"input_tokens": 5}})

    body = b'{"model": "m", "messages": "%s"}' % (b"x" * 1_000_000)
    async with web_server(answer) as model, relay(model.url) as client:
        assert (await client.post("/v1/messages", content=body)).json()["stop_reason"] == "end_turn"
    assert [each.body for each in model.requests] == [body] * 3
    assert [type(each) for each in heard] == [Waiting, Waiting, Replying, Call]
    assert heard[0].seconds == 0.6
    assert heard[-1] == Call("m", Ending.WHOLE, tokens=Tokens(input=5), status=200)


async def test_an_outage_is_given_up_with_an_answer_that_no_agent_retries(relay, heard):
    async def answer(_):
        return web.Response(status=503, text="overloaded")

    async with web_server(answer) as model, relay(model.url, seconds=0.1) as client:
        reply = await client.post("/v1/messages")
    assert (reply.status_code, "overloaded" in reply.text, len(model.requests)) == (400, False, 2)
    assert (heard[-1].status, heard[-1].error.message) == (
        503,
        "The endpoint real answered HTTP 503: overloaded",
    )


async def test_a_call_that_the_session_does_not_admit_is_not_sent(relay, heard):
    heard.admitting = False
    async with web_server() as model, relay(model.url) as client:
        assert (await client.post("/v1/messages")).status_code == 400
    assert model.requests == heard == []


async def test_a_call_with_no_tools_among_calls_with_tools_is_an_aside(relay, heard):
    async with web_server() as model, relay(model.url) as client:
        for tools in [], [{"name": "run"}], []:
            await client.post("/v1/messages", json={"tools": tools})
    assert [each.aside for each in heard if isinstance(each, Call)] == [False, False, True]


async def test_a_long_reply_is_not_held_in_memory(relay, heard):
    async def answer(request):
        response = web.StreamResponse(headers={"content-type": "application/json"})
        await response.prepare(request)
        await response.write(b'{"content": [{"text": "')
        for _ in range(500):
            await response.write(b"a line\\n" * 8000)
        await response.write(b'"}], "stop_reason": "max_tokens", "usage": {"output_tokens": 7}}')
        return response

    async with web_server(answer) as model, relay(model.url) as client:
        tracemalloc.start()
        async with client.stream("POST", "/v1/messages") as reply:
            size = sum([len(chunk) async for chunk in reply.aiter_raw()])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < size / 5
    assert (heard[-1].ending, heard[-1].tokens) == (Ending.TRUNCATED, Tokens(output=7))


async def test_a_stand_in_for_a_key_is_not_cut_out_of_replies(relay):
    async def overflow(_):
        return web.Response(status=400, text="over the context window")

    async with web_server(overflow) as model, relay(model.url, key="x") as client:
        reply = await client.post("/v1/messages")
    assert (reply.text, reply.headers["content-type"][:10]) == ("over the context window", "text/plain")


@pytest.mark.parametrize(
    ("url", "direct"),
    [("http://model.invalid:81", True), ("http://model.invalid:82", False), ("http://[::1]:82", True)],
)
def test_no_proxy_may_name_a_port(url, direct):
    environ = {"HTTP_PROXY": "http://proxy.invalid", "NO_PROXY": "model.invalid:81"}
    assert (proxy_for("http", URL(url).host, URL(url).port, environ) is None) == direct


async def test_the_servers_own_proxy_is_used(relay):
    async with (
        web_server() as proxy,
        relay("http://model.invalid", environ={"HTTP_PROXY": proxy.url}) as client,
    ):
        assert (await client.post("/v1/messages")).text == "hello"
    assert proxy.requests[0].headers["host"] == "model.invalid"
