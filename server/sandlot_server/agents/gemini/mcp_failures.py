"""Gemini CLI tells only its debug log that an MCP server failed. This channel passes that on."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from sandlot_server.agents.acp.fields import table
from sandlot_server.agents.contract import Channel, Garbage, Json, Spawner
from sandlot_server.agents.json_lines import open_json_lines
from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes.contract import Files

LOG_FILE = ".gemini/debug.log"
MCP_FAILED = "_sandlot/mcp_failed"

_FAILURE = re.compile(r"\[MCP error\] Error [a-z ]+ (MCP server '.*?)(?: \w*Error: .*)?$", re.M)
_MOST_BYTES = 1 << 20


class _WatchingLog:
    def __init__(self, channel: Channel, home: Files) -> None:
        self._channel, self._home = channel, home
        self._prompted = self._looked = False

    async def send(self, message: Json) -> None:
        self._prompted = self._prompted or message.get("method") == "session/prompt"
        await self._channel.send(message)

    async def receive(self) -> Sequence[Json | Garbage]:
        messages = await self._channel.receive()
        # A prompt waits until every server has started or failed.
        if self._looked or not self._prompted or not any(map(_answers_a_prompt, messages)):
            return messages
        self._looked = True
        failures = dict.fromkeys(_FAILURE.findall(await self._read_log()))
        return [*({"method": MCP_FAILED, "params": {"message": line}} for line in failures), *messages]

    async def _read_log(self) -> str:
        with suppress(SandlotError):
            if (await self._home.stat(LOG_FILE)).size <= _MOST_BYTES:
                return b"".join([piece async for piece in self._home.read(LOG_FILE)]).decode(errors="replace")
        return ""


def _answers_a_prompt(message: Json | Garbage) -> bool:
    if isinstance(message, Garbage):
        return False
    return (
        table(table(message.get("params")).get("update")).get("sessionUpdate") != "available_commands_update"
    )


@asynccontextmanager
async def open_watching_log(spawner: Spawner) -> AsyncIterator[Channel]:
    async with open_json_lines(spawner) as channel:
        yield _WatchingLog(channel, spawner.home.files)
