"""EnvironmentService."""

from collections.abc import AsyncGenerator

from google.protobuf.empty_pb2 import Empty

from sandlot import v1 as pb
from sandlot_server.rpc.core import Core
from sandlot_server.rpc.dispatch import Call
from sandlot_server.scoping import bare
from sandlot_server.sessions.log.ids import chosen_scoped_id
from sandlot_server.sessions.reading import paging


class EnvironmentService:
    def __init__(self, core: Core) -> None:
        self._registry = core.registry
        self._limits = core.services.limits
        self._environments = core.services.environments
        self._library = core.services.environments.library

    async def _shown(self, environment_id: str) -> pb.Environment:
        environment = await self._library.shown(environment_id)
        if build := await self._environments.builds.latest(environment_id):
            environment.latest_build.CopyFrom(build)
        return environment

    async def CreateEnvironment(self, request: pb.CreateEnvironmentRequest, call: Call) -> pb.Environment:
        request.environment.id = chosen_scoped_id(call.project, request.environment.id, "env")
        await self._library.create(request.environment)
        return await self._shown(request.environment.id)

    async def ListEnvironments(
        self, request: pb.ListEnvironmentsRequest, call: Call
    ) -> pb.ListEnvironmentsResponse:
        later = [each for each in await self._library.ids(call.project) if bare(each) > request.page_token]

        async def entries() -> AsyncGenerator[tuple[str, pb.Environment], None]:
            for each in later:
                yield bare(each), await self._shown(each)

        page, token = await paging.collect(request, entries())
        return pb.ListEnvironmentsResponse(environments=page, next_page_token=token)

    async def GetEnvironment(self, request: pb.GetEnvironmentRequest, _: Call) -> pb.Environment:
        return await self._shown(request.id)

    async def UpdateEnvironment(self, request: pb.UpdateEnvironmentRequest, _: Call) -> pb.Environment:
        await self._library.update(request.id, request.environment, request.update_mask.paths)
        return await self._shown(request.id)

    async def DeleteEnvironment(self, request: pb.DeleteEnvironmentRequest, _: Call) -> Empty:
        await self._registry.spawn(lambda: self._environments.delete(request.id))()
        return Empty()

    def BuildEnvironment(
        self, request: pb.BuildEnvironmentRequest, _: Call
    ) -> AsyncGenerator[pb.BuildEnvironmentResponse, None]:
        return self._environments.build(request.id, self._limits.heartbeat_seconds)

    async def CancelBuild(self, request: pb.CancelBuildRequest, _: Call) -> Empty:
        await self._environments.builds.cancel((await self._library.shown(request.id)).id)
        return Empty()
