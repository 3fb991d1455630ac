"""Passes a call on to the replica that holds the lease of its sandbox, so that any replica serves any call.

A call is placed by the fields of its request, so a new method needs nothing here.
"""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.rpc import error_details_pb2

from sandlot_server.config import Config
from sandlot_server.errors import Elsewhere, InvalidArgument, NotFound, SandlotError, shutting_down
from sandlot_server.rpc import ids
from sandlot_server.rpc.auth import PROJECT_HEADER
from sandlot_server.rpc.core import Replica
from sandlot_server.rpc.dispatch import Call
from sandlot_server.rpc.sealing import Broken, Refused, Sealing
from sandlot_server.rpc.streams import peek

_FORWARDED = "x-sandlot-forwarded"  # such a call is never passed on again
_PASSED_ON = ("authorization", PROJECT_HEADER, "last-event-id", "x-body-length", "traceparent", "tracestate")
_READ_FILES = ("GetDiff", "GetPatch", "PreviewRewind")
_ERRORS = {each.code: each for each in SandlotError.__subclasses__()}

Function = Callable[[Any, Call], Any]

logger = logging.getLogger(__name__)


class Forwarder:
    def __init__(self, replica: Replica, config: Config) -> None:
        key = replica.registry.services.vault.key_for("replicas")
        self.sealing = Sealing(key, config.limits.max_request_bytes)
        self._replica = replica
        self._store = replica.registry.services.store
        self._credentials = _credentials(config)
        self._channels: dict[str, grpc.aio.Channel] = {}
        # A call to a replica that is paused or cut off fails about when its leases can be taken.
        patience_ms = max(int(config.replicas.lease_seconds * 500), 2000)
        self._options = [
            ("grpc.keepalive_time_ms", patience_ms),
            ("grpc.keepalive_timeout_ms", patience_ms),
            ("grpc.http2.ping_timeout_ms", patience_ms),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.min_reconnect_backoff_ms", patience_ms),  # which is also the time allowed for connecting
            ("grpc.max_receive_message_length", -1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]

    def around(self, service: ServiceDescriptor, servicer: object) -> object:
        """The servicer, with each call made where it belongs."""
        functions = {}
        for method in service.methods:
            function = getattr(servicer, method.name)
            reads = method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
            needs_only_store = reads and service.name != "SandboxService" and method.name not in _READ_FILES
            if not needs_only_store:
                function = partial(self._stream if method.server_streaming else self._unary, method, function)
            functions[method.name] = function
        return SimpleNamespace(**functions)

    async def aclose(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()

    async def _unary(self, method: MethodDescriptor, function: Function, request: Any, call: Call) -> Any:
        address, request = await self._place(method, request, call)
        if not address:
            return await function(request, call)
        [reply] = [each async for each in self._forward(address, method, request, call)]
        return reply

    async def _stream(
        self, method: MethodDescriptor, function: Function, request: Any, call: Call
    ) -> AsyncGenerator[Any, None]:
        address, request = await self._place(method, request, call)
        replies = self._forward(address, method, request, call) if address else function(request, call)
        async with aclosing(replies):
            async for reply in replies:
                yield reply

    async def _place(self, method: MethodDescriptor, request: Any, call: Call) -> tuple[str, Any]:
        """The address to forward to, which is empty for here; and the request, still unread."""
        first = request
        if method.client_streaming:
            first, request = await peek(request)
        workspaces, may_forward = self._replica.workspaces, _FORWARDED not in call.metadata
        if sandbox_id := await self._sandbox_of(first):
            try:
                await workspaces.lease(sandbox_id)
            except Elsewhere as elsewhere:
                if may_forward and elsewhere.address:
                    return elsewhere.address, request
                raise
        elif self._replica.registry.draining:
            if may_forward and (peer := await workspaces.leases.peer()):
                return peer, request
            raise shutting_down()
        return "", request

    async def _sandbox_of(self, request: Any) -> str:
        """Empty if it names none that exists: whatever is to be made or refused can be, anywhere."""
        with suppress(NotFound):
            if session_id := getattr(request, "session_id", ""):
                return (await self._store.get_session(session_id)).sandbox_id
            if sandbox_id := (
                getattr(request, "sandbox_id", "")
                or getattr(getattr(request, "session", None), "sandbox_id", "")
                or getattr(getattr(request, "sandbox", None), "id", "")
            ):
                return (await self._replica.workspaces.get(sandbox_id)).id
        return ""

    async def _forward(
        self, address: str, method: MethodDescriptor, request: Any, call: Call
    ) -> AsyncGenerator[bytes, None]:
        """Raises the holder's own error as it was, or Elsewhere if the holder was not reached."""

        async def requests() -> AsyncIterator[bytes]:
            if method.client_streaming:
                async for piece in request:
                    ids.make_bare(piece)
                    yield piece.SerializeToString()
            else:
                ids.make_bare(request)
                yield request.SerializeToString()

        name = f"/{method.containing_service.full_name}/{method.name}"
        metadata = [(key, str(call.metadata[key])) for key in _PASSED_ON if key in call.metadata]
        replies = self.sealing.call(self._channel(address), name, [*metadata, (_FORWARDED, "1")], requests())
        try:
            async with aclosing(replies):
                async for reply in replies:
                    yield reply
        except Refused as refusal:
            status, info = refusal.status, error_details_pb2.ErrorInfo()
            status.details[0].Unpack(info)
            raise _ERRORS.get(status.code, SandlotError)(info.reason, status.message) from None
        except (grpc.aio.AioRpcError, Broken) as failure:
            # Not closed, since other calls may be using it. A new one has no back-off to wait out.
            self._channels.pop(address, None)
            cause = failure.message if isinstance(failure, Broken) else failure.details()
            logger.warning("a call could not be forwarded", extra={"to": address, "cause": cause})
            raise Elsewhere(address) from None

    def _channel(self, address: str) -> grpc.aio.Channel:
        if address not in self._channels:
            self._channels[address] = (
                grpc.aio.secure_channel(address, self._credentials, self._options)
                if self._credentials and not address.startswith("unix:")
                else grpc.aio.insecure_channel(address, self._options)
            )
        return self._channels[address]


def _credentials(config: Config) -> grpc.ChannelCredentials | None:
    """With TLS, a replica shows its own certificate to the others."""
    if (tls := config.tls) is None:
        return None
    try:
        roots = config.replicas.ca_file.read_bytes() if config.replicas.ca_file else None
        return grpc.ssl_channel_credentials(roots, tls.key_file.read_bytes(), tls.cert_file.read_bytes())
    except OSError as error:
        cause = f"Cannot read {error.filename}: {error.strerror}. Check [tls] and replicas.ca_file."
        raise InvalidArgument("BAD_TLS", cause) from None
