"""The loop's end of its conversation with the server."""

import asyncio
import itertools
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import msgspec
from google.protobuf.json_format import MessageToDict

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json


class Refused(Exception):
    """The policy, a person or the sandbox said no. The text is for the model."""


class Link:
    def __init__(self) -> None:
        self.commands: asyncio.Queue[Json] = asyncio.Queue()
        self._numbers = itertools.count(1)
        self._replies: dict[str, asyncio.Future[Json]] = {}
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # what a plug-in prints must not get among the messages
        threading.Thread(target=self._read, args=(asyncio.get_running_loop(),), daemon=True).start()

    def new_key(self) -> str:
        return str(next(self._numbers))

    def send(self, kind: str, /, **fields: Any) -> None:
        self._output.write(msgspec.json.encode({"type": kind, **fields}, enc_hook=MessageToDict) + b"\n")
        self._output.flush()

    def item(self, key: str, item: pb.Item, *, done: bool = False) -> None:
        self.send("item", key=key, item=item, done=done)

    def notice(self, kind: pb.Notice.Kind.ValueType, message: str) -> None:
        self.send("notice", kind=kind, message=message)

    async def request(self, kind: str, **fields: Any) -> Any:
        id_ = self.new_key()
        reply = self._replies[id_] = asyncio.get_running_loop().create_future()
        try:
            self.send(kind, id=id_, **fields)
            message = await asyncio.shield(reply)
        except asyncio.CancelledError:
            if kind == "sandbox":  # a turn must not end while its command is still running
                self.send("abandon", id=id_)
                with anyio.CancelScope(shield=True):
                    await reply
            raise
        finally:
            del self._replies[id_]
        if "error" in message:
            raise Refused(message["error"])
        return message["result"]

    async def sandbox(self, op: str, **arguments: Any) -> Any:
        return await self.request("sandbox", op=op, arguments=arguments)

    async def read(self, path: str, max_bytes: int) -> bytes | None:
        data = await self.sandbox("read", path=path, max_bytes=max_bytes)
        return None if data is None else msgspec.convert(data, bytes)

    @asynccontextmanager
    async def tool_call(self, call: pb.ToolCall) -> AsyncIterator[None]:
        """Shows a call, and waits for its permission. The block does the work, and sets `call.output`."""
        key, item = self.new_key(), pb.Item(status=pb.Item.COMPLETED)
        try:
            await self.request("permit", key=key, call=call)
            yield
        except Exception as error:
            item.status, call.output = pb.Item.FAILED, call.output or str(error)
            item.tool_call.CopyFrom(call)
            self.item(key, item, done=True)
            raise
        item.tool_call.CopyFrom(call)
        self.item(key, item, done=True)

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            for line in os.fdopen(os.dup(0), "rb"):
                loop.call_soon_threadsafe(self._dispatch, msgspec.json.decode(line))
        finally:
            os._exit(0)  # the server is gone; from a thread, this works even if a plug-in blocks

    def _dispatch(self, message: Json) -> None:
        if message["type"] != "reply":
            self.commands.put_nowait(message)
        elif (reply := self._replies.get(message["id"])) and not reply.done():
            reply.set_result(message)
