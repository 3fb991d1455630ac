"""Real Envoy in front of a gRPC server that does what a test tells it: for the faults and the exact
messages that the real server cannot be made to produce on demand."""

import asyncio
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
from anyio.from_thread import start_blocking_portal
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2

from sandlot import v1 as pb
from sandlot_server.config import Config
from sandlot_server.config.address import Address
from sandlot_server.gateway.supervisor import run_gateway
from sandlot_server.rpc import lines
from sandlot_server.sessions.reading.watching import Served
from sandlot_server.store.contract import StoredEvent
from tests.support.http import HttpStub, methods


@dataclass
class Call:
    name: str
    requests: list
    metadata: dict


class Upstream(grpc.GenericRpcHandler):
    """Answers every call with `replies`: messages, raw bytes, a status code to fail with, or ... to hang."""

    def __init__(self):
        self.calls = []
        self.replies = [b""]
        self.health = health_pb2.HealthCheckResponse.SERVING

    def service(self, details):
        name = details.method.rpartition("/")[2]

        async def handle(requests, context):
            received = [request async for request in requests]
            if name == "Check":
                return await context.write(health_pb2.HealthCheckResponse(status=self.health))
            parse = message_factory.GetMessageClass(methods()[name].input_type).FromString
            self.calls.append(Call(name, [*map(parse, received)], dict(details.invocation_metadata)))
            for reply in self.replies:
                if reply is ...:
                    await asyncio.Future()
                if isinstance(reply, grpc.StatusCode):
                    await context.abort(reply, "It failed.")
                kind = lines.wanted(self.calls[-1].metadata)
                await context.write(_as_lines(reply, kind) if kind else reply)
            return None

        return grpc.stream_stream_rpc_method_handler(handle, response_serializer=_serialize)


def _as_lines(reply, kind):
    """As the server sends WatchEvents to the front."""
    batch = pb.EventBatch.FromString(_serialize(reply))
    if batch.HasField("error"):
        return lines.of_failure(batch.error, kind)
    events = [StoredEvent(event.sequence, "", 0, event.SerializeToString()) for event in batch.events]
    return lines.of_batch(Served(batch.cursor, events), kind)


def _serialize(reply):
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


@dataclass
class Front:
    url: str
    upstream: Upstream
    stub: HttpStub
    run_dir: Path

    @property
    def http(self):
        return self.stub.client


@contextmanager
def front(listen="127.0.0.1:0", config=None, *, serving=True):
    async def serve():
        server = grpc.aio.server(handlers=[upstream], options=[("grpc.max_receive_message_length", -1)])
        server.add_insecure_port(f"unix:{path}")
        await server.start()
        return server

    with ExitStack() as stack:
        # Not pytest's folder, whose path can be too long for a socket.
        run_dir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path, upstream = run_dir / "grpc.sock", Upstream()
        portal = stack.enter_context(start_blocking_portal())
        if serving:
            stack.callback(portal.call, portal.call(serve).stop, 0)
        gateway = run_gateway(
            listen=Address.parse(listen),
            upstream=path,
            config=config or Config(),
            run_dir=run_dir,
            required=True,
        )
        url = stack.enter_context(portal.wrap_async_context_manager(gateway))
        yield Front(url, upstream, stack.enter_context(HttpStub(url)), run_dir)
