"""boxd's gRPC API, from the messages that its SDK ships. A machine that is idle for too long hibernates."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import grpc
from boxd._generated import api_pb2 as api
from boxd._generated import api_pb2_grpc

from tests.support.hosted.cloud import KEY, Cloud


class StandIn(Cloud):
    @property
    def environ(self):
        return {"BOXD_API_KEY": KEY, "BOXD_BASE_URL": self.url, "BOXD_NO_UPDATE_NOTICE": "1"}

    @contextlib.asynccontextmanager
    async def listening(self):
        # With threads, since grpc.aio cannot serve two event loops in one process.
        server = grpc.server(ThreadPoolExecutor(16))
        api_pb2_grpc.add_BoxdApiServicer_to_server(_Api(self), server)
        self.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield
        finally:
            await anyio.to_thread.run_sync(server.stop(0).wait)


class _Api(api_pb2_grpc.BoxdApiServicer):
    def __init__(self, cloud):
        self._cloud = cloud

    def _check_key(self, context):
        if dict(context.invocation_metadata())["authorization"] != f"Bearer {KEY}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "invalid or expired API key")

    def _box(self, request, context):
        self._check_key(context)
        return self._cloud.boxes.get(request.vm_id) or context.abort(
            grpc.StatusCode.NOT_FOUND, "no such machine"
        )

    def _status(self, box):
        return "running" if box.running else "hibernated" if box.expired else "stopped"

    def Whoami(self, request, context):
        self._check_key(context)
        return api.WhoamiResponse()

    def _create(self, request, context, image):
        self._check_key(context)
        assert request.spec.isolated
        cpus, _, gib = request.spec.size.partition("x")
        box = self._cloud.add(
            request.name,
            labels=dict(request.spec.labels),
            offline=list(request.spec.egress) == ["none"],
            image=image,
            cpus=int(cpus or 0),
            memory_mib=int(gib or 0) * 1024,
        )
        return api.CreateVmResponse(vm_id=box.id, name=request.name, status="running")

    def CreateVm(self, request, context):
        return self._create(request, context, request.spec.base.snapshot)

    def GetVm(self, request, context):
        box = self._box(request, context)
        return api.GetVmResponse(vm_id=box.id, name=box.id, status=self._status(box))

    def _start(self, request, context, status):
        box = self._box(request, context)
        if self._status(box) != status:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"the machine is not {status}")
        box.expired = False
        self._cloud.start(box)

    def StartVm(self, request, context):
        self._start(request, context, "stopped")
        return api.StartVmResponse()

    def WakeVm(self, request, context):
        self._start(request, context, "hibernated")
        return api.WakeVmResponse()

    def StopVm(self, request, context):
        self._cloud.portal.call(self._cloud.stop, self._box(request, context))
        return api.StopVmResponse()

    def DestroyVm(self, request, context):
        self._cloud.portal.call(self._cloud.destroy, self._box(request, context))
        return api.DestroyVmResponse()

    def SetAutoHibernateTimeout(self, request, context):
        self._box(request, context).lifetime = request.timeout_secs
        return api.SetAutoHibernateTimeoutResponse()

    def Exec(self, requests, context):
        first, portal = next(requests), self._cloud.portal
        box = self._box(first, context)
        box.deadline = time.time() + (box.lifetime or float("inf"))
        command = portal.call(self._cloud.run, box, ["sh", "-c", first.command])
        context.add_callback(command.kill)

        def feed():
            with contextlib.suppress(grpc.RpcError):
                for chunk in requests:
                    portal.call(command.write, chunk.data)

        threading.Thread(target=feed, daemon=True).start()
        output = command.output()

        async def more():
            return await anext(output, None)

        try:
            while piece := portal.call(more):
                yield api.ExecChunk(data=piece[1], is_stderr=piece[0] == "stderr")
        except ConnectionError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        yield api.ExecChunk(exit_code=command.process.returncode)
