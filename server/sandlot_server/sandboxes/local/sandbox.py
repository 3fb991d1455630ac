"""A sandbox whose workspace and HOMEs are folders of this machine. Subclasses start its processes."""

import contextlib
import logging
import secrets
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from pathlib import Path

import anyio
from anyio.abc import ByteStream, SocketStream

from sandlot import v1 as pb
from sandlot_server.concurrency import in_background
from sandlot_server.errors import FailedPrecondition, InvalidArgument, first_cause
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import Command, Findings, Home, Process, Site, Survey
from sandlot_server.sandboxes.local import git_config
from sandlot_server.sandboxes.local.files import LocalFiles
from sandlot_server.sandboxes.local.paths import Mapped, remove_folder
from sandlot_server.sandboxes.local.process import LocalProcess
from sandlot_server.sandboxes.local.survey import take_survey

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_MAX_CONNECTIONS = 256  # to one exposed service, so that a sandbox cannot use up the server's descriptors


def _home_folder(site: Site, sandbox_id: str, session_id: str) -> Path:
    if "/" in session_id or session_id.startswith("."):
        raise InvalidArgument("BAD_ID", f"{session_id[:200]!r} is not a session's id.")
    return site.folder(sandbox_id) / (f"homes/{session_id}" if session_id else "home")


class LocalSandbox(ABC):
    stops_setuid = False  # whether its commands are kept from making setuid files

    def __init__(self, site: Site, record: pb.Sandbox, hidden: Collection[Path] = ()) -> None:
        self.site = site
        self.record = record
        self.workspace = record.mount_path or record.workspace
        self.paths = Mapped(record.workspace, self.workspace)
        self.files = LocalFiles(Path(record.workspace), hidden, self.workspace)
        self._processes: set[Process] = set()
        self._stopped = False
        self._homes_with_identity: set[str] = set()

    @abstractmethod
    async def _start(self, command: Command, cwd: str, home: str) -> Process:
        """Sees to it that `_gone` is called once the process has been killed."""

    async def _new_socket(self) -> socket.socket:
        """A TCP socket in the sandbox's network."""
        return socket.socket()

    async def memory_kills(self) -> int:
        return 0

    def has_strays(self) -> bool:
        """Whether something that a command started in the background is still running."""
        return any(isinstance(process, LocalProcess) and process.has_strays() for process in self._processes)

    def _gone(self, process: Process) -> None:
        self._processes.discard(process)

    def _new_mark(self) -> str:
        return f"{self.record.external_id}-{secrets.token_hex(8)}"

    def _require_running(self) -> None:
        if self._stopped:
            raise FailedPrecondition("SANDBOX_SUSPENDED", "The sandbox has just been suspended. Try again.")

    async def home(self, session_id: str) -> Home:
        folder = _home_folder(self.site, self.record.id, session_id)
        if not folder.is_dir():
            self._require_running()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Home(str(folder), LocalFiles(folder))

    async def survey(self, survey: Survey) -> Findings:
        return await anyio.to_thread.run_sync(take_survey, survey, self.paths, abandon_on_cancel=True)

    async def spawn(self, command: Command) -> Process:
        await anyio.lowlevel.checkpoint_if_cancelled()
        commands.check(command)
        self._require_running()
        home = await self.home(command.session_id)
        if home.path not in self._homes_with_identity:
            await anyio.to_thread.run_sync(
                git_config.share_identity, self.site.environ, Path(self.record.workspace), Path(home.path)
            )
            self._homes_with_identity.add(home.path)
        process = await self._start(command, str(Path(self.workspace, command.cwd)), home.path)
        self._processes.add(process)
        if self._stopped:
            await process.aclose()
        self._require_running()
        return process

    async def stop(self) -> None:
        self._stopped = True
        async with anyio.create_task_group() as tasks:
            for process in list(self._processes):
                tasks.start_soon(process.kill)

    async def dial(self, port: int) -> ByteStream:
        self._require_running()
        with await self._new_socket() as dialer:
            dialer.setblocking(False)
            dialer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(BlockingIOError):
                dialer.connect((_LOOPBACK, port))
            await anyio.wait_writable(dialer)
            if failure := dialer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(failure, f"Nothing in the sandbox answers on port {port}")
            return await SocketStream.from_socket(dialer.dup())

    @contextlib.asynccontextmanager
    async def expose(self, serve: Callable[[ByteStream], Awaitable[None]]) -> AsyncIterator[int]:
        self._require_running()
        with await self._new_socket() as bound:
            bound.bind((_LOOPBACK, 0))
            bound.listen(128)
            bound.setblocking(False)
            async with in_background(lambda: _accept(bound, serve)):
                yield bound.getsockname()[1]


async def _accept(listener: socket.socket, serve: Callable[[ByteStream], Awaitable[None]]) -> None:
    room = anyio.Semaphore(_MAX_CONNECTIONS)

    async def handle(accepted: socket.socket) -> None:
        try:
            with accepted:
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                try:
                    stream = await SocketStream.from_socket(accepted.dup())
                except ValueError:  # the caller has left already
                    return
            async with stream:
                await serve(stream)
        except Exception as error:
            hung_up = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)
            if not isinstance(first_cause(error), hung_up):
                log.exception("exposed service failed")
        finally:
            room.release()

    async with anyio.create_task_group() as tasks:
        while True:
            await room.acquire()
            try:
                await anyio.wait_readable(
                    listener
                )  # asyncio's own accept raises if it is cancelled just then
                tasks.start_soon(handle, listener.accept()[0])
            except OSError:  # out of descriptors, or the caller gave up
                room.release()
                await anyio.sleep(0.1)


class LocalProvider(ABC):
    def __init__(self, site: Site) -> None:
        self.site = site
        self._live: dict[str, LocalSandbox] = {}

    @abstractmethod
    async def _open(self, sandbox: pb.Sandbox) -> LocalSandbox: ...

    @abstractmethod
    async def _clear_remains(self, sandbox: pb.Sandbox) -> None:
        """Ends what a server that was killed left of it."""

    def check_workspace(self, sandbox: pb.Sandbox) -> None:  # noqa: B027 - most can protect any
        """Refuses a workspace in which it cannot protect the server's files."""

    async def create(self, sandbox: pb.Sandbox) -> str:
        return f"sandlot-{secrets.token_hex(12)}"

    async def connect(self, sandbox: pb.Sandbox) -> LocalSandbox | None:
        workspace = Path(sandbox.workspace)
        if not workspace.is_dir() or workspace.resolve() != workspace:
            return None
        if sandbox.id not in self._live:
            self._live[sandbox.id] = await self._open(sandbox)
        return self._live[sandbox.id]

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        if live := self._live.pop(sandbox.id, None):
            await live.stop()
        else:
            await self._clear_remains(sandbox)

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        if live := self._live.pop(sandbox.id, None):
            await live.stop()

    async def delete_home(self, sandbox: pb.Sandbox, session_id: str) -> None:
        await anyio.to_thread.run_sync(remove_folder, _home_folder(self.site, sandbox.id, session_id))
