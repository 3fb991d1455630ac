"""Sandlot with its default settings, driven in the same terms as the peer."""

import json
from contextlib import asynccontextmanager
from functools import partial

import grpc
import psutil

from sandlot import v1 as pb
from sandlot.v1.agent_service_pb2_grpc import AgentServiceStub
from tests.bench import before
from tests.bench.streams import GrpcReader, SseReader
from tests.support.released import Released
from tests.support.server import FAKE, Server


class Sandlot:
    def __init__(self, server, via):
        self.server, self.via = server, via
        self.process = psutil.Process(server.process.pid)
        self.metadata = (("authorization", f"Bearer {server.token}"),)
        self.channels = []
        self.stub = self.connect()

    def connect(self):
        """A connection of its own, as each of the peer's watchers has."""
        options = [("grpc.use_local_subchannel_pool", 1)]
        self.channels.append(grpc.aio.insecure_channel(self.server.address, options))
        return AgentServiceStub(self.channels[-1])

    async def create(self, cwd, agent=FAKE, **fields):
        request = pb.CreateSessionRequest(session=pb.Session(agent=agent, cwd=str(cwd), **fields))
        return SandlotSession(self, (await self.stub.CreateSession(request, metadata=self.metadata)).id)

    async def session(self, cwd):
        """Returns once the agent is up, as the peer's does."""
        session = await self.create(cwd)
        call = self.stub.WatchEvents(pb.WatchEventsRequest(session_id=session.id), metadata=self.metadata)
        async for batch in call:
            if any(event.session_updated.state == pb.Session.IDLE for event in batch.events):
                call.cancel()
                return session
        raise AssertionError("the agent did not start")


class SandlotSession:
    def __init__(self, sandlot, session_id):
        self._sandlot, self.id = sandlot, session_id

    def call(self, method, stub=None, **fields):
        request = getattr(pb, f"{method}Request")(session_id=self.id, **fields)
        return getattr(stub or self._sandlot.stub, method)(request, metadata=self._sandlot.metadata)

    async def prompt(self, text):
        await self.call("CreateTurn", turn={"prompt": text})

    async def run(self, text, **fields):
        async for batch in self.call("RunTurn", turn={"prompt": text}, **fields):
            last = batch
        turn = last.events[-1].turn_ended
        assert turn.stop_reason == pb.Turn.COMPLETED, turn
        return turn

    async def watch(self, **fields):
        sandlot = self._sandlot
        if sandlot.via == "http":
            port, path = (
                int(sandlot.server.http_url.rpartition(":")[2]),
                f"/v1/sessions/{self.id}/events:watch",
            )
            return await SseReader.open(port, path, dict(sandlot.metadata), b'"turnEnded"', _text_of)
        call = self.call("WatchEvents", sandlot.connect(), **fields)
        await call.wait_for_connection()
        return GrpcReader(call)


def _text_of(data):
    batch = json.loads(data)
    events = batch.get("result", batch).get("events", ())
    return "".join(event["itemDelta"]["text"] for event in events if "itemDelta" in event)


@asynccontextmanager
async def run_sandlot(via="grpc", config="", *, released=False, **options):
    kind = partial(Released, before.PYTHON) if released else Server
    server = kind(config, http=via == "http", listen="127.0.0.1:0", **options)
    try:
        sandlot = Sandlot(server.start(), via)
        yield sandlot
        for channel in sandlot.channels:
            await channel.close()
    finally:
        server.discard()
