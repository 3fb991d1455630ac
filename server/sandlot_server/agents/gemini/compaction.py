"""Gemini CLI tells only its chat file that it has compacted its context. This channel passes that on."""

import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress

from sandlot_server.agents.acp.fields import integer, table
from sandlot_server.agents.contract import Channel, Garbage, Json, Spawner
from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes.contract import Files

COMPACTED = "_sandlot/compacted"

# The reply that it makes up to follow a summary.
_MARK = re.compile(rb'^\{"id":"([^"]+)".{0,200}"Got it\. Thanks for the additional context!"', re.M)
_REPLY_UPDATES = ("agent_message_chunk", "agent_thought_chunk", "usage_update")
_LONG_CHAT_BYTES = 500_000  # a shorter one cannot fill half of the context


class _WatchingChat:
    """It compacts before a model call, once half of the context is used. Only then is the file read."""

    def __init__(self, channel: Channel, home: Files, folder: str) -> None:
        self._channel, self._home, self._folder = channel, home, folder
        self._prompted = False
        self._earlier: set[bytes] | None = None  # the chat's compactions, while another may come
        self._used: int | None = None

    async def send(self, message: Json) -> None:
        if not self._prompted and message.get("method") == "session/prompt":
            self._prompted = True
            self._earlier = await self._compactions(_LONG_CHAT_BYTES)
        await self._channel.send(message)

    async def receive(self) -> Sequence[Json | Garbage]:
        messages: list[Json | Garbage] = []
        for message in await self._channel.receive():
            update = {} if isinstance(message, Garbage) else table(table(message.get("params")).get("update"))
            if self._earlier is not None and update.get("sessionUpdate") in _REPLY_UPDATES:
                if (await self._compactions() or set()) - self._earlier:
                    messages.append({"method": COMPACTED, "params": {"tokens_before": self._used}})
                self._earlier = None
            if update.get("sessionUpdate") == "usage_update":
                self._used = integer(update.get("used"))
                if self._used and 2 * self._used >= (integer(update.get("size")) or 0):
                    self._earlier = await self._compactions()
            messages.append(message)
        return messages

    async def _compactions(self, least_bytes: int = 0) -> set[bytes] | None:
        """Their ids, or None if the chat is shorter than that."""
        with suppress(SandlotError):
            files = [each for each in await self._home.list(self._folder) if each.kind == "file"]
            if sum(each.size for each in files) >= least_bytes:
                pieces = [piece for each in files async for piece in self._home.read(each.path)]
                return set(_MARK.findall(b"".join(pieces)))
        return None


@asynccontextmanager
async def open_watching_chat(
    open_channel: Callable[[Spawner], AbstractAsyncContextManager[Channel]], folder: str, spawner: Spawner
) -> AsyncIterator[Channel]:
    async with open_channel(spawner) as channel:
        yield _WatchingChat(channel, spawner.home.files, folder)
