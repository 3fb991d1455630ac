"""SandboxService: sandboxes, and the commands, processes and files in them."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from google.api.httpbody_pb2 import HttpBody
from google.protobuf.empty_pb2 import Empty

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument, NotFound
from sandlot_server.projects import limits
from sandlot_server.rpc.core import Core
from sandlot_server.rpc.dispatch import Call
from sandlot_server.rpc.streams import body_length, download, last_event_id, peek
from sandlot_server.sandboxes.contract import SET_UP, Files
from sandlot_server.scoping import bare
from sandlot_server.sessions.commands import sandboxes
from sandlot_server.sessions.reading import paging
from sandlot_server.workspaces import archives, transfers
from sandlot_server.workspaces.background import Background
from sandlot_server.workspaces.manager import no_such_sandbox
from sandlot_server.workspaces.processes import Processes

Stream = AsyncGenerator


class SandboxService:
    def __init__(self, core: Core) -> None:
        self._services = core.services
        self._registry = core.registry
        self._workspaces = core.services.workspaces
        self.processes = Processes(self._workspaces, core.services.scratch, core.registry.spawn)

    async def _sandbox(self, sandbox_id: str, call: Call) -> pb.Sandbox:
        """Every call that names a sandbox comes through here, for its token's sake."""
        try:
            if (sandbox := await self._workspaces.get(sandbox_id)).owner_session_id == SET_UP:
                raise no_such_sandbox(sandbox_id)  # a command there could read the set-up's secrets
        except NotFound:
            call.caller.authorize_sandbox(pb.Sandbox())
            raise
        call.caller.authorize_sandbox(sandbox)
        return sandbox

    async def _for_command(self, sandbox_id: str, call: Call) -> pb.Sandbox:
        """The project's limits may have narrowed since it was made."""
        sandbox = await self._sandbox(sandbox_id, call)
        await limits.check_sandbox(self._workspaces, self._services.directory.get(call.project), sandbox)
        return sandbox

    async def _process(self, sandbox_id: str, process_id: str, call: Call) -> Background:
        return self.processes.get((await self._sandbox(sandbox_id, call)).id, process_id)

    @asynccontextmanager
    async def _files(self, sandbox_id: str, call: Call) -> AsyncIterator[Files]:
        async with self._workspaces.hold((await self._sandbox(sandbox_id, call)).id) as sandbox:
            yield sandbox.files

    async def ListProviders(self, request: pb.ListProvidersRequest, call: Call) -> pb.ListProvidersResponse:
        project, providers = self._services.directory.get(call.project), await self._workspaces.providers()
        for provider in providers:
            provider.allowed &= limits.has_provider(project, provider)
        page, token = paging.slice_of(request, providers)
        return pb.ListProvidersResponse(providers=page, next_page_token=token)

    async def CreateSandbox(self, request: pb.CreateSandboxRequest, call: Call) -> pb.Sandbox:
        project = self._services.directory.get(call.project)
        await limits.prepare_sandbox(self._workspaces, project, request.sandbox)
        roots = limits.workspace_roots(project)
        return await self._registry.spawn(lambda: self._workspaces.create_started(request.sandbox, roots))()

    async def ListSandboxes(self, request: pb.ListSandboxesRequest, call: Call) -> pb.ListSandboxesResponse:
        async def entries() -> Stream[tuple[str, pb.Sandbox], None]:
            async for sandbox in self._workspaces.of_project(call.project, request.page_token):
                if sandbox.owner_session_id != SET_UP:
                    yield bare(sandbox.id), sandbox

        page, token = await paging.collect(request, entries())
        return pb.ListSandboxesResponse(sandboxes=page, next_page_token=token)

    async def GetSandbox(self, request: pb.GetSandboxRequest, call: Call) -> pb.Sandbox:
        return await self._sandbox(request.sandbox_id, call)

    async def SuspendSandbox(self, request: pb.SuspendSandboxRequest, call: Call) -> pb.Sandbox:
        sandbox = await self._sandbox(request.sandbox_id, call)
        await self._registry.spawn(
            lambda: sandboxes.suspend_sandbox(self._registry, sandbox, force=request.force)
        )()
        return await self._workspaces.get(sandbox.id)

    async def DeleteSandbox(self, request: pb.DeleteSandboxRequest, call: Call) -> Empty:
        sandbox = await self._sandbox(request.sandbox_id, call)
        await self._registry.spawn(
            lambda: sandboxes.delete_sandbox(self._registry, sandbox, force=request.force)
        )()
        return Empty()

    async def Exec(self, request: pb.ExecRequest, call: Call) -> pb.ExecResponse:
        await self._for_command(request.sandbox_id, call)
        return await self.processes.exec(request)

    async def StartProcess(self, request: pb.StartProcessRequest, call: Call) -> pb.Process:
        sandbox = await self._for_command(request.sandbox_id, call)
        return (await self.processes.start(sandbox.id, request.process)).describe()

    async def ListProcesses(self, request: pb.ListProcessesRequest, call: Call) -> pb.ListProcessesResponse:
        sandbox = await self._sandbox(request.sandbox_id, call)
        [after] = paging.token_numbers(request)

        async def entries() -> Stream[tuple[int, pb.Process], None]:
            started = {each.start_time.ToMicroseconds(): each for each in self.processes.list(sandbox.id)}
            for time in sorted(time for time in started if time > after):
                yield time, started[time]

        page, token = await paging.collect(request, entries())
        return pb.ListProcessesResponse(processes=page, next_page_token=token)

    async def GetProcess(self, request: pb.GetProcessRequest, call: Call) -> pb.Process:
        return (await self._process(request.sandbox_id, request.process_id, call)).describe()

    async def DeleteProcess(self, request: pb.DeleteProcessRequest, call: Call) -> Empty:
        await self.processes.delete(await self._process(request.sandbox_id, request.process_id, call))
        return Empty()

    async def WriteProcessInput(self, request: pb.WriteProcessInputRequest, call: Call) -> pb.Process:
        process = await self._process(request.sandbox_id, request.process_id, call)
        offset = request.offset if request.HasField("offset") else None
        await process.write(request.data, offset, close=request.close)
        return process.describe()

    async def SignalProcess(self, request: pb.SignalProcessRequest, call: Call) -> pb.Process:
        process = await self._process(request.sandbox_id, request.process_id, call)
        await process.signal(request.signal)
        return process.describe()

    async def ResizeProcess(self, request: pb.ResizeProcessRequest, call: Call) -> pb.Process:
        process = await self._process(request.sandbox_id, request.process_id, call)
        await process.resize(request.terminal)
        return process.describe()

    async def WatchProcessOutput(
        self, request: pb.WatchProcessOutputRequest, call: Call
    ) -> Stream[pb.ProcessOutput, None]:
        process = await self._process(request.sandbox_id, request.process_id, call)
        offset = last_event_id(call)
        if offset is None and request.HasField("offset"):
            offset = request.offset
        async with aclosing(process.watch(offset, self._services.limits.heartbeat_seconds)) as outputs:
            async for output in outputs:
                yield output

    async def ReadProcessOutput(self, request: pb.ReadProcessOutputRequest, call: Call) -> pb.ProcessOutput:
        process = await self._process(request.sandbox_id, request.process_id, call)
        return process.read(request.offset if request.HasField("offset") else None)

    async def StatFile(self, request: pb.StatFileRequest, call: Call) -> pb.File:
        async with self._files(request.sandbox_id, call) as files:
            return transfers.describe(await files.stat(request.path or "."))

    async def ListFiles(self, request: pb.ListFilesRequest, call: Call) -> pb.ListFilesResponse:
        try:
            after = bytes.fromhex(request.page_token).decode(errors="surrogateescape")
        except ValueError:
            raise InvalidArgument("BAD_PAGE", "page_token is not one of this list.") from None
        async with self._files(request.sandbox_id, call) as files:
            found = await files.list(
                request.path or ".",
                recursive=request.recursive,
                after=after,
                limit=paging.page_size(request) + 1,
            )

        async def entries() -> Stream[tuple[str, pb.File], None]:
            for info in found:
                yield info.path.encode(errors="surrogateescape").hex(), transfers.describe(info)

        page, token = await paging.collect(request, entries())
        return pb.ListFilesResponse(files=page, next_page_token=token)

    async def ReadFile(self, request: pb.ReadFileRequest, call: Call) -> Stream[HttpBody, None]:
        async with self._files(request.sandbox_id, call) as files:
            # Never a type that a browser would render: an agent may have written it.
            async for piece in download("application/octet-stream", files.read(_required(request.path))):
                yield piece

    async def WriteFile(self, pieces: AsyncIterator[pb.WriteFileRequest], call: Call) -> pb.File:
        first, pieces = await peek(pieces)
        async with self._files(first.sandbox_id, call) as files:
            data = transfers.whole(pieces, body_length(call))
            await files.write(
                _required(first.path), data, mode=first.mode if first.HasField("mode") else None
            )
            return transfers.describe(await files.stat(first.path))

    async def MakeDirectory(self, request: pb.MakeDirectoryRequest, call: Call) -> pb.File:
        async with self._files(request.sandbox_id, call) as files:
            await files.mkdir(_required(request.path))
            return transfers.describe(await files.stat(request.path))

    async def MoveFile(self, request: pb.MoveFileRequest, call: Call) -> pb.File:
        async with self._files(request.sandbox_id, call) as files:
            await files.move(
                _required(request.path), _required(request.new_path), overwrite=request.overwrite
            )
            return transfers.describe(await files.stat(request.new_path))

    async def DeleteFile(self, request: pb.DeleteFileRequest, call: Call) -> Empty:
        async with self._files(request.sandbox_id, call) as files:
            await files.delete(_required(request.path), recursive=request.recursive)
        return Empty()

    async def DownloadArchive(self, request: pb.DownloadArchiveRequest, call: Call) -> Stream[HttpBody, None]:
        async with self._files(request.sandbox_id, call) as files:
            async for piece in download("application/x-tar", archives.pack(files, request.path or ".")):
                yield piece

    async def UploadArchive(
        self, pieces: AsyncIterator[pb.UploadArchiveRequest], call: Call
    ) -> pb.UploadArchiveResponse:
        first, pieces = await peek(pieces)
        async with self._files(first.sandbox_id, call) as files:
            data = (piece.archive.data async for piece in pieces)
            limit = self._services.limits.max_archive_bytes
            return await archives.unpack(files, first.path or ".", data, self._services.scratch, limit)


def _required(path: str) -> str:
    if not path:
        raise InvalidArgument("BAD_PATH", "A path is empty. Name something in the workspace.")
    return path
