import socket
from urllib.parse import urlsplit

import anyio
import httpx
import pytest

from sandlot_server.config import EndpointConfig
from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.endpoints import PLACEHOLDER_KEY, Endpoints

MESSAGES, RESPONSES, CHAT = "anthropic-messages", "openai-responses", "openai-chat"
GATEWAY = EndpointConfig(api=CHAT, base_url="http://127.0.0.1:9/v1/", api_key_env="GATEWAY_KEY", model="m")


def resolve(name, apis, environ, secrets=None, **configured):
    return anyio.run(Endpoints(configured, environ).resolve, name, apis, secrets or {})


@pytest.mark.parametrize(
    ("name", "api", "environ", "url"),
    [
        ("anthropic", MESSAGES, {"ANTHROPIC_API_KEY": "k\n"}, "https://api.anthropic.com"),
        ("anthropic", MESSAGES, {"ANTHROPIC_API_KEY": "k", "ANTHROPIC_BASE_URL": "http://a/"}, "http://a"),
        ("openai", RESPONSES, {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": ""}, "https://api.openai.com/v1"),
        ("google", "gemini", {"GOOGLE_API_KEY": "k", "GOOGLE_GEMINI_BASE_URL": "http://g"}, "http://g"),
        ("ollama", CHAT, {"OLLAMA_API_KEY": "k", "OLLAMA_HOST": "box"}, "http://box:11434/v1"),
        ("ollama", MESSAGES, {"OLLAMA_API_KEY": "k", "OLLAMA_HOST": ":8"}, "http://127.0.0.1:8"),
    ],
)
def test_built_in_endpoints_read_the_usual_variables(name, api, environ, url):
    found = resolve(name, [api], environ)
    assert (found.name, found.api, found.base_url, found.api_key, found.model) == (name, api, url, "k", "")


def test_the_agents_best_api_and_the_sessions_key_win():
    found = resolve("openai", [MESSAGES, CHAT, RESPONSES], {"OPENAI_API_KEY": "a"}, {"OPENAI_API_KEY": "b"})
    assert (found.api, found.api_key) == (CHAT, "b")


def test_configured_endpoints():
    environ = {"GATEWAY_KEY": "k", "ANTHROPIC_API_KEY": "a", "OTHER": "x"}
    expected = Endpoint(
        "gateway", CHAT, "http://127.0.0.1:9/v1", "k", "m", "the server's variable GATEWAY_KEY"
    )
    assert resolve("gateway", [CHAT], environ, gateway=GATEWAY) == expected
    keyless = EndpointConfig(api=MESSAGES, base_url="http://a")
    assert resolve("local", [MESSAGES], environ, local=keyless).api_key == PLACEHOLDER_KEY

    endpoints = Endpoints({"gateway": GATEWAY, "anthropic": EndpointConfig(model="opus")}, environ)
    assert endpoints.secret_values() == ["a", "k"]
    assert endpoints.default_model("anthropic") == "opus"
    names = "gateway", "anthropic", "scripted", "openai", "none"
    assert [endpoints.has_key(name) for name in names] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("name", "apis", "kind", "words"),
    [
        ("antropic", [MESSAGES], InvalidArgument, "Did you mean anthropic"),
        ("google", [RESPONSES], InvalidArgument, "needs openai-responses. Use one of: openai, ollama"),
        ("scripted", [], InvalidArgument, "Leave the endpoint unset"),
        ("anthropic", [MESSAGES], FailedPrecondition, "Set ANTHROPIC_API_KEY"),
        ("openai", [CHAT], FailedPrecondition, "OPENAI_BASE_URL must be"),
        ("google", ["gemini"], FailedPrecondition, "line break"),
    ],
)
def test_check_names_the_remedy(name, apis, kind, words):
    environ = {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": "localhost:1", "GEMINI_API_KEY": "a\nb"}
    with pytest.raises(kind, match=words):
        Endpoints({}, environ).check(name, apis, {})


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"base_url": "http://a"}, "api"),
        ({"api": CHAT}, "base_url"),
        *(({"api": CHAT, "base_url": url}, "base_url") for url in ("a:1", "http://a:b", "http://u:sk-1@a")),
        ({"api": CHAT, "base_url": "http://a", "api_key_env": "sk-1"}, "api_key_env"),
    ],
)
def test_a_mistake_in_the_config_names_its_key_and_shows_no_secret(fields, key):
    with pytest.raises(SandlotError, match=f"endpoints.mine.{key} ") as raised:
        Endpoints({"mine": EndpointConfig(**fields)}, {})
    assert "sk-1" not in raised.value.message


def test_scripted_endpoints_start_once_follow_their_script_and_stop(tmp_path):
    script = tmp_path / "script"
    script.write_text("WHEN hello*\nSAY Good day.")
    with pytest.raises(InvalidArgument, match="base_url has no meaning"):
        Endpoints({"demo": EndpointConfig(script=script, base_url="http://a")}, {})

    async def use():
        async with Endpoints({"demo": EndpointConfig(script=script)}, {}) as endpoints:
            chat = await endpoints.resolve("demo", [CHAT, MESSAGES], {})
            assert (await endpoints.resolve("demo", [MESSAGES], {})).base_url + "/v1" == chat.base_url
            assert (await endpoints.resolve("scripted", [CHAT], {})).base_url != chat.base_url
            async with httpx.AsyncClient(trust_env=False, verify=False) as client:
                body = {"model": "m", "messages": [{"role": "user", "content": "Hello there"}]}
                reply = await client.post(f"{chat.base_url}/chat/completions", json=body)
            assert reply.json()["choices"][0]["message"]["content"] == "Good day."
        return urlsplit(chat.base_url).port

    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", anyio.run(use)))
