"""A model call's first token, straight from the scripted model and through the relay."""

import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp

from sandlot import v1 as pb
from sandlot_server.models.endpoint import Endpoint
from tests.bench.figures import compare
from tests.support.relay import relay_into
from tests.support.sandboxes import workspaces_in
from tests.support.server import scripted_model

# About what a coding agent sends with its first prompt.
BODY = {
    "model": "m",
    "stream": True,
    "system": "x" * 80_000,
    "messages": [{"role": "user", "content": "SAY hello"}],
}


async def _first_token(client, endpoint):
    began, headers = time.monotonic(), {"x-api-key": endpoint.api_key}
    async with client.post(f"{endpoint.base_url}/v1/messages", json=BODY, headers=headers) as reply:
        await reply.content.readuntil(b"text_delta")
        seconds = time.monotonic() - began
        await reply.read()
    return {"ms": seconds * 1e3}


async def relay(repeats):
    with scripted_model() as url, tempfile.TemporaryDirectory() as folder:
        direct = Endpoint("model", "anthropic-messages", url, "dummy")
        async with workspaces_in(Path(folder)) as workspaces, aiohttp.ClientSession() as client:
            sandbox = await workspaces.open((await workspaces.create(pb.Sandbox())).id)
            async with relay_into(sandbox, direct) as inside:
                ways = {"direct": direct, "relay": inside}
                contestants = {name: partial(_first_token, client, way) for name, way in ways.items()}
                await compare("A model call's first token", 100 * repeats, contestants)
