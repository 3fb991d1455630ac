"""Wraps every method of a service alike: authenticate, authorize, call, and turn a failure into a status.

A servicer's method takes the request and the Call. It returns the reply or, for a stream, is an async
generator of replies; bytes are sent as they are.
"""

import logging
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import anyio
import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2, status_pb2

from sandlot_server.errors import InvalidArgument, SandlotError, first_cause
from sandlot_server.rpc import ids, lines
from sandlot_server.rpc.access import OPERATOR, Caller
from sandlot_server.rpc.auth import PROJECT_HEADER, Authenticator
from sandlot_server.rpc.oversized import MAX_FIELDS, refuse_oversized
from sandlot_server.rpc.unknown import refuse_unknown
from sandlot_server.scoping import DEFAULT
from sandlot_server.sessions.driver.services import Services

ERROR_DOMAIN = "sandlot.dev"
_MAX_MESSAGE_BYTES = 1200  # a status travels twice in the trailers, which clients cap at 8 KiB
_LARGE_REQUEST_BYTES = 16 << 10  # a larger one may hold enough messages to hold up the event loop
_CODES = {code.value[0]: code for code in grpc.StatusCode}

Context = grpc.aio.ServicerContext[Any, Any]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call:
    caller: Caller
    metadata: dict[str, Any]

    @property
    def project(self) -> str:
        return self.caller.project

    @property
    def named_project(self) -> str | None:
        """None if the main token names none, for the calls in which it then sees all."""
        is_named = self.caller.role != OPERATOR or str(self.metadata.get(PROJECT_HEADER, "")).strip()
        return self.project if is_named else None


def service_handler(
    service: ServiceDescriptor,
    servicer: object,
    auth: Authenticator,
    mask: Callable[[str], str],
    services: Services,
) -> grpc.GenericRpcHandler:
    handlers = {
        method.name: _Method(method, getattr(servicer, method.name), auth, mask, services).handler()
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


@dataclass(frozen=True)
class _Method:
    descriptor: MethodDescriptor
    function: Callable[[Any, Call], Any]
    auth: Authenticator
    mask: Callable[[str], str]
    services: Services

    @cached_property
    def _name(self) -> str:
        return f"{self.descriptor.containing_service.full_name}/{self.descriptor.name}"

    def handler(self) -> Any:
        kinds = [
            "stream" if streams else "unary"
            for streams in (self.descriptor.client_streaming, self.descriptor.server_streaming)
        ]
        return getattr(grpc, f"{kinds[0]}_{kinds[1]}_rpc_method_handler")(self._handle)

    async def _parse(self, data: bytes, project: str) -> Message:
        kind = self.descriptor.input_type
        if len(data) > 2 * MAX_FIELDS:
            await anyio.to_thread.run_sync(refuse_oversized, data, kind)
        try:
            request = message_factory.GetMessageClass(kind).FromString(data)
        except DecodeError:
            raise InvalidArgument("MALFORMED_REQUEST", f"The request is not a {kind.full_name}.") from None
        if len(data) > _LARGE_REQUEST_BYTES:
            await anyio.to_thread.run_sync(refuse_unknown, request)
        else:
            refuse_unknown(request)
        ids.scope(request, project)
        return request

    async def _parse_each(self, pieces: AsyncIterator[bytes], project: str) -> AsyncIterator[Message]:
        async for piece in pieces:
            yield await self._parse(piece, project)

    async def _handle(self, sent: bytes | AsyncIterator[bytes], context: Context) -> bytes | None:
        metadata = dict(tuple(context.invocation_metadata() or ()))
        streaming, project = False, DEFAULT
        try:
            with self.services.telemetry.call(self._name, metadata):
                caller = await self.auth.identify(metadata)
                project = caller.project
                request = (
                    await self._parse(sent, project)
                    if isinstance(sent, bytes)
                    else self._parse_each(sent, project)
                )
                caller.authorize(self.descriptor.name, request if isinstance(request, Message) else None)
                result = self.function(request, Call(caller, metadata))
                # A short call is over before a revocation is due, and what it began would go on anyway.
                is_short = not (
                    self.descriptor.server_streaming
                    or self.descriptor.client_streaming
                    or self.descriptor.name == "Exec"
                )
                with nullcontext() if is_short or caller.role == OPERATOR else self.auth.while_valid(caller):
                    if not self.descriptor.server_streaming:
                        return _serialize(await result, project)
                    async with aclosing(result):
                        async for reply in result:
                            if not await _write(context, _serialize(reply, project)):
                                break
                            streaming = True
                return None
        except Exception as error:
            status = self._status(first_cause(error), project)
        if streaming and "x-envoy-original-path" in metadata:
            await _write(context, self._in_band(status, metadata))
        trailers = (("grpc-status-details-bin", status.SerializeToString()),)
        return await context.abort(_CODES[status.code], status.message, trailers)

    def _status(self, error: BaseException, project: str) -> status_pb2.Status:
        if not isinstance(error, SandlotError):
            logger.error("a call failed", exc_info=error, extra={"method": self.descriptor.name})
            error = SandlotError("INTERNAL", "The server failed; its log has the cause. Please report it.")
        message = re.sub(rf"(?<![\w/-]){re.escape(project)}~", "", self.mask(error.message))
        message = message.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        status = status_pb2.Status(code=error.code, message=message)
        status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN))
        return status

    def _in_band(self, status: status_pb2.Status, metadata: dict[str, Any]) -> bytes:
        """Envoy hides the status of a transcoded stream that has begun."""
        if self.descriptor.name == "WatchEvents" and (kind := lines.wanted(metadata)):
            return lines.of_failure(status, kind).SerializeToString()
        if "error" in self.descriptor.output_type.fields_by_name:
            reply_type: Any = message_factory.GetMessageClass(self.descriptor.output_type)
            return _serialize(reply_type(error=status), DEFAULT)
        # A download has no place for an error. A broken message makes Envoy cut it, so it cannot look whole.
        return b"\xff"


def _serialize(reply: Message | bytes, project: str) -> bytes:
    if isinstance(reply, bytes):
        return reply
    if project != DEFAULT:
        ids.make_bare(reply)
    return reply.SerializeToString()


async def _write(context: Context, data: bytes) -> bool:
    """False if the caller has left."""
    try:
        await context.write(data)
    except (grpc.aio.BaseError, grpc.aio.InternalError):
        return False
    return True
