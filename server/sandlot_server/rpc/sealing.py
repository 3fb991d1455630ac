"""Carries a call between replicas, encrypted and authenticated with the key that they share.

It uses the ordinary gRPC port, so it needs no certificate and no other address. The call travels inside one
stream. Each end first sends a random salt. The keys, one for each direction, are derived from the shared key
and both salts, so a recorded call cannot be played again. Every later message is a frame under AES-256-GCM
with its number as the nonce. The caller sends the method and metadata, the requests, and END. The callee
sends the replies, and then END with the status.
"""

import itertools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import anyio
import grpc
import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from google.rpc import status_pb2

from sandlot_server.errors import SandlotError, Unavailable

_SERVICE, _METHOD = "sandlot.internal.Replica", "Forward"
_SALT_BYTES = 32
_FRAME_OVERHEAD = 17  # its kind and its tag
_PART, _MESSAGE, _END = b"p", b"m", b"e"
_PATIENCE_SECONDS = 30


class Broken(Unavailable):
    def __init__(self) -> None:
        super().__init__("REPLICA_UNAVAILABLE", "A call between replicas was cut or changed. Try again.")


class Refused(Exception):
    """The callee's own error."""

    def __init__(self, status: status_pb2.Status) -> None:
        self.status = status


class _Header(msgspec.Struct):
    method: str
    metadata: list[tuple[str, str]]


class _Frames:
    """One end of a call. `stream` has gRPC's `read`."""

    def __init__(self, stream: Any, key: bytes, salts: bytes, max_bytes: int, *, is_caller: bool) -> None:
        keys = HKDF(SHA256(), 64, salts, b"sandlot replica call").derive(key)
        self._ours, self._theirs = map(AESGCM, (keys[:32], keys[32:])[:: 1 if is_caller else -1])
        self._sent, self._received = itertools.count(), itertools.count()
        self._stream = stream
        self._room = max_bytes - _FRAME_OVERHEAD

    def seal(self, kind: bytes, data: bytes = b"") -> Iterator[bytes]:
        for at in range(0, len(data) or 1, self._room):
            frame = (kind if at + self._room >= len(data) else _PART) + data[at : at + self._room]
            yield self._ours.encrypt(next(self._sent).to_bytes(12), frame, None)

    async def read(self) -> tuple[bytes, bytes]:
        """The next message's kind and content."""
        kind, parts = _PART, []
        while kind == _PART:
            if (sealed := await self._stream.read()) is grpc.aio.EOF:
                raise Broken
            try:
                frame = self._theirs.decrypt(next(self._received).to_bytes(12), sealed, None)
            except InvalidTag:
                raise Broken from None
            kind = frame[:1]
            parts.append(frame[1:])
        return kind, b"".join(parts)


class Sealing:
    def __init__(self, key: bytes, max_message_bytes: int) -> None:
        self._key = key
        self._max_bytes = max_message_bytes

    async def call(
        self,
        channel: grpc.aio.Channel,
        method: str,
        metadata: list[tuple[str, str]],
        requests: AsyncIterator[bytes],
    ) -> AsyncGenerator[bytes, None]:
        """The replies. Raises Refused, or else Broken or gRPC's error if the callee was not reached."""
        salt, greeted = os.urandom(_SALT_BYTES), anyio.Event()

        async def outgoing() -> AsyncIterator[bytes]:
            yield salt
            await greeted.wait()
            if frames is None:
                return
            for frame in frames.seal(_MESSAGE, msgspec.json.encode(_Header(method, metadata))):
                yield frame
            try:
                async for request in requests:
                    for frame in frames.seal(_MESSAGE, request):
                        yield frame
                yield next(frames.seal(_END))
            except SandlotError as error:  # gRPC would swallow it. With no END, the callee fails the call.
                bad_requests.append(error)

        frames: _Frames | None = None
        bad_requests: list[SandlotError] = []
        start: Any = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")
        stream = start(outgoing())
        try:
            if not isinstance(theirs := await stream.read(), bytes):
                raise Broken
            frames = _Frames(stream, self._key, salt + theirs, self._max_bytes, is_caller=True)
            greeted.set()
            kind, data = await frames.read()
            while kind != _END:
                yield data
                kind, data = await frames.read()
            if (status := status_pb2.Status.FromString(data)).code:
                raise bad_requests[0] if bad_requests else Refused(status)
        finally:
            greeted.set()
            stream.cancel()

    def handler(self, services: Sequence[grpc.GenericRpcHandler]) -> grpc.GenericRpcHandler:
        """Serves sealed calls with the ordinary handlers, which check the original caller's token."""

        async def serve(_: object, context: Any) -> None:
            salt = os.urandom(_SALT_BYTES)
            try:
                with anyio.fail_after(_PATIENCE_SECONDS):
                    if not isinstance(theirs := await context.read(), bytes):
                        raise Broken
                    await context.write(salt)
                    frames = _Frames(context, self._key, theirs + salt, self._max_bytes, is_caller=False)
                    header = msgspec.json.decode((await frames.read())[1], type=_Header)
                found: Any = (each.service(SimpleNamespace(method=header.method)) for each in services)
                await _Callee(context, frames, header).run(next(filter(None, found), None))
            except (Broken, TimeoutError):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Only a replica may call this.")

        methods: Any = {_METHOD: grpc.stream_stream_rpc_method_handler(serve)}
        return grpc.method_handlers_generic_handler(_SERVICE, methods)


class _Callee:
    """Stands in for gRPC's context of the call inside."""

    def __init__(self, context: Any, frames: _Frames, header: _Header) -> None:
        self._context = context
        self._frames = frames
        self._header = header
        self._status = b""

    async def run(self, handler: Any) -> None:
        if handler is None:  # the caller is of a later release
            raise Broken
        handle = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        requests = self._requests()
        sent = requests if handler.request_streaming else b"".join([each async for each in requests])
        reply = await handle(sent, self)
        with suppress(grpc.aio.BaseError, grpc.aio.InternalError):  # the caller has left
            if reply is not None:
                await self.write(reply)
            await self._send(_END, self._status)
            if handler.request_streaming:
                # The caller hangs up. grpc.aio would lose the status if the call ended while it still sent.
                await anyio.sleep(_PATIENCE_SECONDS)

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return self._header.metadata

    async def write(self, reply: bytes) -> None:
        await self._send(_MESSAGE, reply)

    async def abort(self, code: grpc.StatusCode, message: str, trailers: Sequence[tuple[str, bytes]]) -> None:
        self._status = dict(trailers)["grpc-status-details-bin"]

    async def _send(self, kind: bytes, data: bytes) -> None:
        for frame in self._frames.seal(kind, data):
            await self._context.write(frame)

    async def _requests(self) -> AsyncIterator[bytes]:
        while (message := await self._frames.read())[0] != _END:
            yield message[1]
