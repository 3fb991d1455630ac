"""One conversation in each wire format. The adapters' tests show that real agents accept the replies."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from sandlot_server.models.scripted.directives import Script
from sandlot_server.models.scripted.server import MAX_BODY_BYTES, serve

PNG = "aGVsbG8="
PNG_URL = f"data:image/png;base64,{PNG}"
SHELL = {"name": "bash", "parameters": {"properties": {"command": {}}}}


def messages(prompt, results):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    history = [{"role": "user", "content": [{"type": "text", "text": prompt}, image]}]
    for it in results:
        history += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c"}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": it}]},
        ]
    return {
        "system": "Be brief.",
        "output_config": {"effort": "low"},
        "messages": history,
        "tools": [{"name": "bash", "input_schema": SHELL["parameters"]}],
    }


def responses(prompt, results):
    parts = [{"type": "input_text", "text": prompt}, {"type": "input_image", "image_url": PNG_URL}]
    history = [{"role": "user", "content": parts}]
    for it in results:
        history += [
            {"type": "function_call", "call_id": "c"},
            {"type": "function_call_output", "call_id": "c", "output": it},
        ]
    return {
        "instructions": "Be brief.",
        "reasoning": {"effort": "low"},
        "input": history,
        "tools": [{"type": "function", **SHELL}],
    }


def chat(prompt, results):
    parts = [{"type": "text", "text": prompt}, {"type": "image_url", "image_url": {"url": PNG_URL}}]
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    for it in results:
        history += [
            {"role": "assistant", "tool_calls": [{"id": "c"}]},
            {"role": "tool", "tool_call_id": "c", "content": it},
        ]
    return {
        "reasoning_effort": "low",
        "messages": history,
        "tools": [{"type": "function", "function": SHELL}],
    }


def gemini(prompt, results):
    parts = [{"text": prompt}, {"inlineData": {"mimeType": "image/png", "data": PNG}}]
    history = [{"role": "user", "parts": parts}]
    for it in results:
        history += [
            {"role": "model", "parts": [{"functionCall": {"name": "bash"}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"output": it}}}]},
        ]
    return {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "generationConfig": {"thinkingConfig": {"thinkingLevel": "LOW"}},
        "contents": history,
        "tools": [{"functionDeclarations": [SHELL]}],
    }


@dataclass
class Api:
    path: str
    body: Callable
    text: str  # the key of a reply's text, and of a streamed piece of it
    delta: str
    usage: dict

    def request(self, prompt, *results, stream=False):
        if self.body is gemini:
            path = self.path + ("streamGenerateContent?alt=sse" if stream else "generateContent")
            return {"url": path, "json": gemini(prompt, results)}
        return {"url": self.path, "json": self.body(prompt, results) | {"model": "m", "stream": stream}}


@pytest.fixture(
    params=[
        Api(
            "/v1/messages?beta=true",
            messages,
            "text",
            "text",
            {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 20},
        ),
        Api(
            "/v1/responses",
            responses,
            "text",
            "delta",
            {"input_tokens": 100, "cached_tokens": 40, "output_tokens": 20},
        ),
        Api(
            "/v1/chat/completions",
            chat,
            "content",
            "content",
            {"prompt_tokens": 100, "cached_tokens": 40, "completion_tokens": 20},
        ),
        Api(
            "/v1beta/models/m:",
            gemini,
            "text",
            "text",
            {"promptTokenCount": 100, "cachedContentTokenCount": 40, "candidatesTokenCount": 20},
        ),
    ],
    ids=lambda api: api.body.__name__,
)
def api(request):
    return request.param


@pytest.fixture(scope="module")
def client():
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(serve(Script())) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        yield client


def values(document, key):
    """Every string or number under that key, at any depth."""
    if isinstance(document, list):
        return [value for item in document for value in values(item, key)]
    if not isinstance(document, dict):
        return []
    own = [document[key]] if isinstance(document.get(key), str | int) else []
    return own + values(list(document.values()), key)


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn(client, api, stream):
    def call(*results):
        prompt = "RUN ls\nRESULT\nSYSTEM\nTOOLS\nMODEL\nIMAGES\nFLOOD 3"
        response = client.post(**api.request(prompt, *results, stream=stream)).raise_for_status()
        return list(events(response.text.split("\n"))) if stream else response.json()

    assert set(values(call(), "name")) == {"bash"}
    last = call("é")
    text = "".join(values(last, api.delta if stream else api.text))
    assert text == "RESULT é\nBe brief.\nbash\nm effort=low\nimage/png 5\n0 1 2 "
    assert {key: values(last, key)[-1] for key in api.usage} == api.usage


def test_failures_are_http_errors_in_the_apis_shape(client, api):
    response = client.post(**api.request("FAIL 429 Slow down", stream=True))
    assert (response.status_code, response.json()["error"]["message"]) == (429, "Slow down")
    for broken in b"{", b"[]", b"{}":
        response = client.post(api.request("")["url"], content=broken)
        assert response.status_code == 400
        assert "cannot read this request" in response.json()["error"]["message"]


def test_a_hanging_reply_sends_its_start_and_no_end(client, api):
    seen = []
    with client.stream(
        "POST", **api.request("HANG", stream=True), timeout=httpx.Timeout(60, read=None)
    ) as response:
        for event in events(response.iter_lines()):
            seen += values(event, api.delta)
            if "Hanging" in seen:
                break
    assert "".join(seen) == "Hanging"
    with pytest.raises(httpx.ReadTimeout):
        client.post(**api.request("HANG"), timeout=httpx.Timeout(60, read=0.05))


def test_bodies_are_taken_up_to_the_limit(client):
    body = json.dumps({"model": "m", "input": "SAY hi"}).encode()
    assert client.post("/v1/responses", content=body.ljust(MAX_BODY_BYTES - 1)).status_code == 200
    assert client.post("/v1/responses", content=body.ljust(MAX_BODY_BYTES + 1)).status_code == 413


def said(api, response):
    return "".join(values(list(events(response.raise_for_status().text.split("\n"))), api.delta))


def test_an_outage_passes_and_comes_again_for_the_next_call_like_it(client, api):
    request = api.request("OUTAGE 2 503\nCALLS", stream=True)
    for _ in range(2):
        first, second, third = (client.post(**request) for _ in range(3))
        assert (first.status_code, second.status_code, said(api, third)) == (503, 503, "CALLS 3")
        assert "retry-after" not in first.headers
    request = api.request("OUTAGE 1 drop\nSLOW 0.01\nCALLS", stream=True)
    with pytest.raises(httpx.RemoteProtocolError):
        client.post(**request)
    assert said(api, client.post(**request)) == "CALLS 2"


def test_a_rate_limit_says_how_long_to_wait(client, api):
    response = client.post(**api.request("RATE_LIMIT 7200"))
    waits = values(response.json(), "retryDelay") + response.headers.get_list("retry-after")
    assert (response.status_code, waits) == (429, ["7200s" if api.body is gemini else "7200"])


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("QUOTA", "quota|credit balance"),
        ("REFUSE images", "image"),
        ("REFUSE rude\nSAY rude", "policy|invalid argument"),
        ("WINDOW 10\nSAY " + "x" * 66, r"20\b.*10\b|10\b.*20\b"),
    ],
)
def test_refusals(client, api, prompt, words):
    response = client.post(**api.request(prompt))
    assert response.status_code in (400, 429)
    assert re.search(words, response.json()["error"]["message"])


def test_replies_that_do_not_finish(client, api):
    def call(ending):
        return client.post(**api.request(f"SAY half\n{ending}\nSAY rest", stream=True))

    with pytest.raises(httpx.RemoteProtocolError):
        call("BREAK 1")
    assert said(api, call("BREAK 1")) == "half\nrest"
    cut, failed, limited = call("CUT"), call("ERROR"), call("MAX_TOKENS")
    assert [said(api, it) for it in (cut, failed, limited)] == ["half"] * 3
    assert '"f"' in cut.text.rstrip().split("\n")[-1]
    assert "Scripted error in mid-stream" in failed.text.rstrip().split("\n")[-1]
    assert re.search(r'"(max_tokens|length|max_output_tokens|MAX_TOKENS)"', limited.text)


def test_usage_can_be_set_or_left_out(client, api):
    reply = client.post(**api.request("USAGE 900 300 200 7\nRUN a", "A")).json()
    uncached = 400 if api.body is messages else 900
    assert [values(reply, key)[-1] for key in api.usage] == [uncached, 300, 7]
    written = values(reply, "cache_write_tokens") + values(reply, "cache_creation_input_tokens")
    assert written == ([] if api.body is gemini else [200])
    reply = client.post(**api.request("USAGE none")).json()
    assert not any(count for key in api.usage for count in values(reply, key))


@pytest.mark.parametrize("missing", [-1, -2], ids=["result", "call"])
def test_tool_calls_and_results_must_pair_up(client, api, missing):
    request = api.request("RUN a", "A")
    body = request["json"]
    del (body.get("messages") or body.get("input") or body["contents"])[missing]
    response = client.post(**request)
    assert response.status_code == 400
    assert re.search("tool|function", response.json()["error"]["message"])
