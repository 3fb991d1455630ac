"""Amp's standard streams and its delegate's calls, as one channel."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio

from sandlot_server.agents.amp.delegate import DELEGATE, DelegateService
from sandlot_server.agents.contract import Channel, Garbage, Json, Spawner
from sandlot_server.agents.json_lines import JsonLines
from sandlot_server.sandboxes.contract import Process

_LOGIN_DIALOGUE = "No API key found"


@asynccontextmanager
async def open_channel(spawner: Spawner) -> AsyncIterator[Channel]:
    channel = AmpChannel(spawner.max_line_bytes)
    async with spawner.sandbox.expose(channel.delegate.serve) as port, anyio.create_task_group() as tasks:
        await spawner.home.files.write(DELEGATE, channel.delegate.script(port).encode(), mode=0o700)
        channel.process = await spawner.spawn()
        tasks.start_soon(channel.read_output)
        yield channel
        tasks.cancel_scope.cancel()


class AmpChannel:
    process: Process

    def __init__(self, max_line_bytes: int) -> None:
        self.delegate = DelegateService(self._announce, max_line_bytes)
        self._max_line_bytes = max_line_bytes
        self._deliver, self._arrived = anyio.create_memory_object_stream[Sequence[Json | Garbage]]()

    async def send(self, message: Json) -> None:
        if message["type"] == "decision":
            await self.delegate.decide(message["id"], message["allowed"], message["reason"])
        else:
            await JsonLines(self.process, self._max_line_bytes).send(message)
            await self.process.stdin.aclose()  # Amp gives its result only when no more input can come

    async def receive(self) -> Sequence[Json | Garbage]:
        return await self._arrived.receive()

    async def read_output(self) -> None:
        lines = JsonLines(self.process, self._max_line_bytes)
        with self._deliver, suppress(anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError):
            while True:
                messages = await lines.receive()
                if any(
                    isinstance(each, Garbage) and each.text.startswith(_LOGIN_DIALOGUE) for each in messages
                ):
                    await self._announce({"type": "login_needed"})
                    return
                await self._deliver.send(messages)

    async def _announce(self, message: Json) -> None:
        with suppress(anyio.ClosedResourceError):
            await self._deliver.send([message])
