"""Through the manual's recipes, the relay sends what each vendor's own SDK sends."""

import json
import os
import re
import socket
import tomllib
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import anthropic
import anyio
import openai
import pytest
from google import genai
from google.oauth2.credentials import Credentials
from yarl import URL

from sandlot import v1 as pb
from sandlot_server.config import Config
from sandlot_server.config.loader import convert
from sandlot_server.models.endpoints import Endpoints
from tests.support.manual import ROOT
from tests.support.relay import relay_into
from tests.support.sandboxes import web_server, workspaces_in

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

KEY = "the-vendors-key"
HELLO = [{"role": "user", "content": "Hello."}]
CALLS = {
    "anthropic-messages": lambda sdk, model: sdk.messages.create(
        model=model, max_tokens=9, messages=HELLO, stream=True
    ),
    "openai-responses": lambda sdk, model: sdk.responses.create(model=model, input="Hello."),
    "openai-chat": lambda sdk, model: sdk.chat.completions.create(model=model, messages=HELLO),
    "gemini": lambda sdk, model: list(sdk.models.generate_content_stream(model=model, contents="Hello.")),
}
AGENTS_SDKS = {
    "anthropic-messages": lambda url, key: anthropic.Anthropic(base_url=url, api_key=key),
    "openai-responses": lambda url, key: openai.OpenAI(base_url=url, api_key=key),
    "openai-chat": lambda url, key: openai.OpenAI(base_url=url, api_key=key),
    "gemini": lambda url, key: genai.Client(api_key=key, http_options={"base_url": url}),
}


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch, tmp_path):
    """The SDKs must find no variable, file or host of this machine's."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with mock.patch.dict(os.environ, {"PATH": os.defpath, "HOME": str(tmp_path)}, clear=True):
        yield


def vendors_sdk(name):
    """As its own documents set it up, with the address at which it then calls."""
    match name:
        case "bedrock":
            sdk = anthropic.AnthropicBedrockMantle(aws_region="us-east-1", api_key=KEY)
        case "vertex":
            sdk = anthropic.AnthropicVertex(region="global", project_id="my-project", access_token=KEY)
        case "foundry":
            sdk = anthropic.AnthropicFoundry(resource="my-resource", api_key=KEY)
        case "azure":
            address = "https://my-resource.openai.azure.com"
            sdk = openai.AzureOpenAI(azure_endpoint=address, api_version="2025-04-01-preview", api_key=KEY)
        case "litellm":
            sdk = openai.OpenAI(
                base_url="https://llm.example/v1", api_key=KEY, default_headers={"x-litellm-tags": "ci"}
            )
        case _:
            sdk = genai.Client(
                vertexai=True, project="my-project", location="global", credentials=Credentials(KEY)
            )
            return sdk, sdk._api_client._http_options
    return sdk, sdk


def recipes():
    page = (ROOT / "docs/company-networks.md").read_text().partition("## Recipes")[2]
    return tomllib.loads("".join(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)))["endpoints"]


def essence(seen):
    headers = {name: value for name, value in seen.headers.items() if KEY in value or "litellm" in name}
    return SimpleNamespace(target=seen.target, body=json.loads(seen.body), headers=headers.items())


@pytest.mark.parametrize("name", recipes())
async def test_a_recipe(name, tmp_path):
    recipe, (sdk, options) = recipes()[name], vendors_sdk(name)
    api, model = recipe["api"], recipe["model"]
    assert URL(recipe["base_url"]).origin() == URL(str(options.base_url)).origin()

    async def call(client):
        with suppress(Exception):  # the reply is no model's
            await anyio.to_thread.run_sync(CALLS[api], client, model)

    async with web_server() as vendor, workspaces_in(tmp_path) as workspaces:
        options.base_url = vendor.url + URL(str(options.base_url)).path
        await call(sdk)
        recipe["base_url"] = vendor.url + URL(recipe["base_url"]).path
        recipe |= {"api_key_command": ["echo", KEY]} if "api_key_command" in recipe else {}
        config = convert({"endpoints": {name: recipe}}, Config, Path("config.toml"))
        environ = {recipe.get("api_key_env", "UNUSED"): KEY, "TEAM": "ci"}
        endpoint = await Endpoints(config.endpoints, environ).resolve(name, [api], {})
        sandbox = await workspaces.open((await workspaces.create(pb.Sandbox(provider="host"))).id)
        async with relay_into(sandbox, endpoint) as inside:
            await call(AGENTS_SDKS[api](inside.base_url, inside.api_key))
    theirs, ours = map(essence, vendor.requests)
    assert (ours.target, ours.body) == (theirs.target, theirs.body)
    assert ours.headers and ours.headers <= theirs.headers  # some send the key twice
