"""The program that Amp runs before each tool call, and the service that it calls back.

Amp gives it the tool's input on stdin. Exit code 0 allows the call; 2 rejects it, with stderr as the reason.

    request: token LF tool LF input NUL        reply: "allow" LF, or "deny" LF reason
"""

import itertools
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandlot_server.agents.contract import Garbage, Json
from sandlot_server.agents.json_lines import parse

DELEGATE = ".config/amp/sandlot-delegate"  # under HOME

# Bash, because a plain shell cannot open a socket. With -p it runs nothing that the environment names.
_SCRIPT = r"""#!/bin/sh
[ "$1" = --in-bash ] || exec bash -p "$0" --in-bash
trap 'exit 2' EXIT
trap '' PIPE
verdict= reason='Sandlot could not be asked for permission.'
if exec 3<>/dev/tcp/127.0.0.1/@PORT@; then
    { printf '%s\n' '@TOKEN@' "$AGENT_TOOL_NAME"; command -p cat; printf '\0'; } >&3
    read -r verdict <&3 && IFS= read -r -d '' reason <&3
fi
[ "$verdict" = allow ] && trap - EXIT && exit 0
printf '%s\n' "$reason" >&2
"""
_HEADER_BYTES = 1024
_TOKEN_SECONDS = 30
_DISCONNECTED = (anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError, TimeoutError)


class DelegateService:
    """Announces `{"type": "permission", "id", "name", "input"}`, and holds the delegate until `decide`."""

    def __init__(self, announce: Callable[[Json], Awaitable[None]], max_input_bytes: int) -> None:
        self._announce = announce
        self._max_input_bytes = max_input_bytes
        self._token = secrets.token_urlsafe()
        self._ids = itertools.count(1)
        self._waiting: dict[str, ByteStream] = {}

    def script(self, port: int) -> str:
        return _SCRIPT.replace("@PORT@", str(port)).replace("@TOKEN@", self._token)

    async def serve(self, connection: ByteStream) -> None:
        """Hanging up is a rejection, and is all that a malformed request gets."""
        incoming = BufferedByteReceiveStream(connection)
        with suppress(*_DISCONNECTED):
            with anyio.fail_after(_TOKEN_SECONDS):
                token = await incoming.receive_until(b"\n", _HEADER_BYTES)
            if not secrets.compare_digest(token, self._token.encode()):
                return
            name = (await incoming.receive_until(b"\n", _HEADER_BYTES)).decode(errors="replace")
            arguments = parse(await incoming.receive_until(b"\0", self._max_input_bytes))
            if name and not isinstance(arguments, Garbage):
                await self._hold(connection, name, arguments)

    async def decide(self, key: str, allowed: bool, reason: str) -> None:
        if connection := self._waiting.pop(key, None):
            reason = reason.replace("\0", "")
            with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await connection.send(f"{'allow' if allowed else 'deny'}\n{reason}\0".encode())

    async def _hold(self, connection: ByteStream, name: str, arguments: Json) -> None:
        key = f"permission-{next(self._ids)}"
        self._waiting[key] = connection
        await self._announce({"type": "permission", "id": key, "name": name, "input": arguments})
        with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
            await connection.receive()  # ends when the delegate does
        if self._waiting.pop(key, None):
            await self._announce({"type": "permission_withdrawn", "id": key})
