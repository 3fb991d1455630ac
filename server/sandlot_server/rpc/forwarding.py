"""Passes a call on to the replica that holds the lease of its sandbox, so that any replica serves any call.

A call is placed by the fields of its request, so a new method needs nothing here.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import grpc
import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.rpc import error_details_pb2, status_pb2

from sandlot_server.config import Config
from sandlot_server.errors import Elsewhere, InvalidArgument, NotFound, SandlotError
from sandlot_server.rpc.dispatch import Call
from sandlot_server.rpc.streams import peek
from sandlot_server.sessions.registry import shutting_down
from sandlot_server.sessions.replica import Replica

_FORWARDED = "x-sandlot-forwarded"  # such a call is never passed on again
_PASSED_ON = ("authorization", "last-event-id", "x-body-length", "traceparent", "tracestate")
_ERRORS = {each.code: each for each in SandlotError.__subclasses__()}

Function = Callable[[Any, Call], Any]

logger = structlog.get_logger()


class Forwarder:
    def __init__(self, replica: Replica, config: Config) -> None:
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
            if not (reads and service.name == "AgentService"):  # those need only the store
                function = partial(self._stream if method.server_streaming else self._unary, method, function)
            functions[method.name] = function
        return SimpleNamespace(**functions)

    async def aclose(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()

    async def _unary(self, method: MethodDescriptor, function: Function, request: Any, call: Call) -> Any:
        address, request = await self._place(method, request, call)
        if not address:
            try:
                return await function(request, call)
            except SandlotError:
                if method.client_streaming and _FORWARDED in call.metadata:
                    async for _ in request:  # grpc.aio loses a status that arrives while it still sends
                        pass
                raise
        forwarded = self._start(address, method, request, call)
        try:
            return await forwarded
        except grpc.aio.AioRpcError as failure:
            raise self._explain(address, failure) from None
        finally:
            forwarded.cancel()

    async def _stream(
        self, method: MethodDescriptor, function: Function, request: Any, call: Call
    ) -> AsyncGenerator[Any, None]:
        address, request = await self._place(method, request, call)
        if not address:
            async with aclosing(function(request, call)) as replies:
                async for reply in replies:
                    yield reply
            return
        forwarded = self._start(address, method, request, call)
        try:
            async for reply in forwarded:
                yield reply
        except grpc.aio.AioRpcError as failure:
            raise self._explain(address, failure) from None
        finally:
            forwarded.cancel()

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

    def _start(self, address: str, method: MethodDescriptor, request: Any, call: Call) -> Any:
        if address not in self._channels:
            self._channels[address] = (
                grpc.aio.secure_channel(address, self._credentials, self._options)
                if self._credentials and not address.startswith("unix:")
                else grpc.aio.insecure_channel(address, self._options)
            )
        kinds = ["stream" if each else "unary" for each in (method.client_streaming, method.server_streaming)]
        stub = getattr(self._channels[address], "_".join(kinds))(
            f"/{method.containing_service.full_name}/{method.name}", lambda each: each.SerializeToString()
        )
        given = [(name, str(call.metadata[name])) for name in _PASSED_ON if name in call.metadata]
        metadata = [
            (name, value if value.isascii() and value.isprintable() else "?") for name, value in given
        ]
        return stub(request, metadata=[*metadata, (_FORWARDED, "1")])

    def _explain(self, address: str, failure: grpc.aio.AioRpcError) -> SandlotError:
        """The holder's own error, as it was; else the holder was not reached."""
        details: Any = dict(tuple(failure.trailing_metadata() or ())).get("grpc-status-details-bin", b"")
        status, info = status_pb2.Status.FromString(details), error_details_pb2.ErrorInfo()
        if status.details and status.details[0].Unpack(info):
            return _ERRORS.get(status.code, SandlotError)(info.reason, status.message)
        # Not closed, since other calls may be using it. A new one has no back-off to wait out.
        self._channels.pop(address, None)
        logger.warning("a call could not be forwarded", to=address, cause=failure.details())
        return Elsewhere(address)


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
