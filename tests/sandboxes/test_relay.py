import contextlib
import socket

import anyio
import httpx
import pytest
from aiohttp import web
from yarl import URL

from sandlot import v1 as pb
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.relay import Relay, _proxy_for
from tests.support.sandboxes import until, web_server, workspaces_in

pytestmark = pytest.mark.anyio

KEY = "the-real-key"


@pytest.fixture
async def relay(tmp_path):
    """Gives a client that has what an agent would be given."""

    @contextlib.asynccontextmanager
    async def relay(base_url, api="anthropic-messages", header="x-api-key", environ=None, key=KEY):
        async with (
            Relay(Endpoint("real", api, base_url, key), environ or {}) as relay,
            sandbox.expose(relay.serve) as port,
        ):
            inside = relay.seen_from_inside(port)
            headers = {header: ("Bearer " if header == "authorization" else "") + inside.api_key}
            async with httpx.AsyncClient(
                base_url=inside.base_url, headers=headers, trust_env=False, verify=False
            ) as client:
                yield client

    async with workspaces_in(tmp_path) as workspaces:
        sandbox = await workspaces.open((await workspaces.create(pb.Sandbox())).id)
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
    assert seen.headers[header].removeprefix("Bearer ") == KEY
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


async def test_a_reply_streams_and_leaving_ends_the_call(relay):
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


async def test_a_reply_cut_short_does_not_look_whole(relay):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"half")
        request.transport.close()
        return response

    async with web_server(answer) as model, relay(model.url) as client:
        with pytest.raises(httpx.RemoteProtocolError):
            await client.post("/v1/messages")


async def test_an_error_comes_back_without_the_key(relay):
    async def answer(_):
        return web.Response(
            status=429, text=f"{KEY} is over its limit", headers={"retry-after": "3", "x-key": KEY}
        )

    async with web_server(answer) as model, relay(model.url) as client:
        reply = await client.post("/v1/messages")
    assert (reply.status_code, reply.headers["retry-after"], reply.text) == (
        429,
        "3",
        "[key] is over its limit",
    )
    assert KEY not in str(reply.headers)


async def test_a_redirect_does_not_take_the_key_elsewhere(relay):
    async def answer(_):
        return web.Response(status=307, headers={"location": other.url})

    async with web_server() as other, web_server(answer) as model, relay(model.url) as client:
        assert (await client.post("/v1/messages")).status_code == 502
    assert other.requests == []


async def test_an_endpoint_that_is_down_is_named(relay):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with relay(f"http://127.0.0.1:{closed.getsockname()[1]}") as client:
            reply = await client.post("/v1/messages")
    assert reply.status_code == 502
    assert "real could not be reached" in reply.json()["error"]["message"]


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
    assert (_proxy_for(URL(url), environ) is None) == direct


async def test_the_servers_own_proxy_is_used(relay):
    async with (
        web_server() as proxy,
        relay("http://model.invalid", environ={"HTTP_PROXY": proxy.url}) as client,
    ):
        assert (await client.post("/v1/messages")).text == "hello"
    assert proxy.requests[0].headers["host"] == "model.invalid"
