"""What replicas send each other can be neither read, changed, forged nor played again."""

import socket
from contextlib import asynccontextmanager, closing

import grpc
import pytest

from sandlot_server.rpc.sealing import Broken, Sealing
from tests.support import archives
from tests.support.cluster import PORTABLE, replica
from tests.support.cutter import Cutter
from tests.support.programs import free_port

FORWARD = "/sandlot.internal.Replica/Forward"


@asynccontextmanager
async def callee(key):
    """Gives a channel to it, and the requests that it has served."""
    served = []

    async def reverse(request, _):
        served.append(request)
        return request[::-1]

    service = grpc.method_handlers_generic_handler("T", {"M": grpc.unary_unary_rpc_method_handler(reverse)})
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", 100)])
    server.add_generic_rpc_handlers([Sealing(key, 100).handler([service])])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel, served
    finally:
        await server.stop(0)


class Tap:
    """A channel that notes, and may change, each message on its way out."""

    def __init__(self, channel, change=lambda number, frame: frame):
        self.sent, self._channel, self._change = [], channel, change

    def stream_stream(self, method):
        async def tapped(frames):
            async for frame in frames:
                self.sent.append(self._change(len(self.sent), frame))
                yield self.sent[-1]

        return lambda frames: self._channel.stream_stream(method)(tapped(frames))


async def call(channel, key, request):
    async def requests():
        yield request

    return [reply async for reply in Sealing(key, 100).call(channel, "/T/M", [], requests())]


@pytest.mark.anyio
async def test_only_a_fresh_and_unchanged_call_under_the_shared_key_is_served():
    request = bytes(range(250))  # longer than a message may be
    async with callee(b"shared") as (channel, served):
        recorded = Tap(channel)
        assert await call(recorded, b"shared", request) == [request[::-1]]
        with pytest.raises((Broken, grpc.RpcError)):
            await call(channel, b"another", request)
        for at in range(len(recorded.sent)):
            flipping = Tap(channel, lambda n, frame, at=at: bytes([frame[0] ^ (n == at)]) + frame[1:])
            with pytest.raises((Broken, grpc.RpcError)):
                await call(flipping, b"shared", request)
        with pytest.raises(grpc.RpcError):
            [reply async for reply in channel.stream_stream(FORWARD)(iter(recorded.sent))]
    assert served == [request]


@pytest.mark.system
def test_with_no_settings_the_wire_shows_no_token_secret_or_prompt(cluster, monkeypatch):
    wire, send = [], socket.socket.sendall
    monkeypatch.setattr(socket.socket, "sendall", lambda end, data: (wire.append(data), send(end, data))[1])
    address = f"127.0.0.1:{free_port()}"
    with (
        Cutter(address) as between,
        closing(replica(cluster.url, listen=address, flags=["--advertise", between.address])) as owner,
    ):
        session_id = owner.start().session(PORTABLE).id
        [other] = cluster.start(1)
        session = other.driver(session_id)
        session.update(secrets={"KEY": "a-secret-between-replicas"})
        assert session.ask("SAY a-prompt-between-replicas") == "a-prompt-between-replicas"
        assert archives.download(session)
    seen = b"".join(wire)
    assert between.connections and b"Forward" in seen
    assert b"between-replicas" not in seen and owner.token.encode() not in seen
