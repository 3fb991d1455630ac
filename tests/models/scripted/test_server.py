"""One conversation in each wire format. The adapters' tests show that real agents accept the replies."""

import json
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
    parts = [
        {"type": "text", "text": prompt},
        image,
        *({"type": "tool_result", "content": it} for it in results),
    ]
    return {
        "system": "Be brief.",
        "output_config": {"effort": "low"},
        "messages": [{"role": "user", "content": parts}],
        "tools": [{"name": "bash", "input_schema": SHELL["parameters"]}],
    }


def responses(prompt, results):
    parts = [{"type": "input_text", "text": prompt}, {"type": "input_image", "image_url": PNG_URL}]
    outputs = [{"type": "function_call_output", "output": it} for it in results]
    return {
        "instructions": "Be brief.",
        "reasoning": {"effort": "low"},
        "input": [{"role": "user", "content": parts}, *outputs],
        "tools": [{"type": "function", **SHELL}],
    }


def chat(prompt, results):
    parts = [{"type": "text", "text": prompt}, {"type": "image_url", "image_url": {"url": PNG_URL}}]
    start = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    return {
        "reasoning_effort": "low",
        "messages": start + [{"role": "tool", "content": it} for it in results],
        "tools": [{"type": "function", "function": SHELL}],
    }


def gemini(prompt, results):
    parts = [{"text": prompt}, {"inlineData": {"mimeType": "image/png", "data": PNG}}]
    parts += [{"functionResponse": {"response": {"output": it}}} for it in results]
    return {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "generationConfig": {"thinkingConfig": {"thinkingLevel": "LOW"}},
        "contents": [{"role": "user", "parts": parts}],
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
