"""Sandboxes' records and lifetimes."""

import contextlib
import logging
import uuid
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Self, cast

import anyio

from sandlot import v1 as pb
from sandlot._locations import agents_dir
from sandlot_server.concurrency import honouring_shields, in_background
from sandlot_server.config.schema import CheckpointsConfig, SandboxesConfig
from sandlot_server.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, SandlotError
from sandlot_server.sandboxes.checkpoints.engine import folder_of
from sandlot_server.sandboxes.contract import MOUNT_PATH, Command, OwnFiles, Remote, Sandbox, Site
from sandlot_server.sandboxes.local.paths import remove_folder
from sandlot_server.sandboxes.local.sandbox import LocalProvider
from sandlot_server.sandboxes.one_shot import run_command
from sandlot_server.sandboxes.registry import Registry
from sandlot_server.sandboxes.remote.provider import RemoteProvider
from sandlot_server.scoping import SCOPED_ID, project_of
from sandlot_server.store.contract import Leases, Records, records_of
from sandlot_server.workspaces import folders, settings
from sandlot_server.workspaces.access import Access, grant_access, login_warning
from sandlot_server.workspaces.checkpoints import Gate, NoCheckpoint, Repository
from sandlot_server.workspaces.guard import Guard
from sandlot_server.workspaces.rentals import Rentals
from sandlot_server.workspaces.usage import Usage

log = logging.getLogger(__name__)

_KIND = "sandbox"


class Arrival(NamedTuple):
    replica: str
    workspace: str
    remade_ns: int  # when the workspace was last made anew, its files being out of reach; 0 if never


class Workspaces:
    replica = ""  # this server's name, if there are several
    leases: Leases | None = None  # likewise

    def __init__(
        self,
        config: SandboxesConfig,
        data_dir: Path,
        records: Records,
        environ: Mapping[str, str],
        idle_seconds: float = 600,
        own_files: OwnFiles = OwnFiles(),  # noqa: B008 - a tuple
    ) -> None:
        self.on_destroy: list[Callable[[str], None]] = []  # told the id of each sandbox that is destroyed
        self._usage = Usage(idle_seconds)
        self._exits = contextlib.AsyncExitStack()
        self._config = config
        self._records = records
        self.site = Site(data_dir.resolve(), agents_dir().resolve(), environ, config, own_files)
        self._registry = Registry(config, self.site)
        self._rentals = Rentals(records, self._registry, self._find)
        self.guard = Guard(self.site)
        self._live: dict[str, Sandbox] = {}
        self._started_on: dict[str, int | None] = {}  # by sandbox: the inode of its workspace
        self._locks: weakref.WeakValueDictionary[str, anyio.Lock] = weakref.WeakValueDictionary()
        self._gates: weakref.WeakValueDictionary[tuple[str, str], Gate] = weakref.WeakValueDictionary()
        # An empty file for each sandbox that this machine has started, to find them after a crash.
        self._started = self.site.folder(".started")

    async def __aenter__(self) -> Self:
        self._started.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._started.mkdir(exist_ok=True)
        await self._suspend_all()
        self._exits.push_async_callback(self._close)
        await self._exits.enter_async_context(in_background(self._suspend_idle_forever))
        await self._exits.enter_async_context(in_background(self.guard.poll_forever))
        sweep = partial(self._rentals.sweep_forever, is_alone=not self.replica)
        await self._exits.enter_async_context(in_background(sweep))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exits.aclose()

    async def _close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._suspend_all()
            await self._registry.aclose()

    async def _suspend_idle_forever(self) -> None:
        while True:
            sandbox_id = await self._usage.next_idle()
            try:
                await self._suspend_if_unused(sandbox_id)
            except Exception as error:
                log.warning("could not stop a sandbox", extra={"sandbox_id": sandbox_id, "error": str(error)})

    async def _suspend_if_unused(self, sandbox_id: str) -> None:
        """One that stands by itself runs until it is told to stop."""
        async with self._lock(sandbox_id):
            record = await self._find(sandbox_id)
            if record and record.owner_session_id and not self._usage.in_use(sandbox_id):
                with anyio.CancelScope(shield=True):
                    await self._stop(record)

    async def _suspend_all(self) -> None:
        async def suspend(marker: Path) -> None:
            try:
                await self.suspend(marker.name)
            except NotFound:
                marker.unlink(missing_ok=True)
            except Exception as error:  # its marker stays, so the next start tries again
                log.warning(
                    "could not stop a sandbox", extra={"sandbox_id": marker.name, "error": str(error)}
                )

        async with anyio.create_task_group() as tasks:
            for marker in self._started.iterdir():
                tasks.start_soon(suspend, marker)

    def _lock(self, sandbox_id: str) -> anyio.Lock:
        return self._locks.setdefault(sandbox_id, anyio.Lock(fast_acquire=True))

    async def _find(self, sandbox_id: str) -> pb.Sandbox | None:
        stored = (
            await self._records.get_record(_KIND, sandbox_id) if SCOPED_ID.fullmatch(sandbox_id) else None
        )
        return None if stored is None else pb.Sandbox.FromString(stored)

    async def _load(self, sandbox_id: str) -> pb.Sandbox:
        if record := await self._find(sandbox_id):
            return record
        raise no_such_sandbox(sandbox_id)

    async def _save(self, record: pb.Sandbox) -> None:
        await self._records.put_record(_KIND, record.id, record.SerializeToString())

    async def _with_state(self, record: pb.Sandbox) -> pb.Sandbox:
        if record.state != pb.Sandbox.GONE and (live := self._live.get(record.id)):
            record.state = pb.Sandbox.RUNNING
            record.memory_kills = await live.memory_kills()
        return record

    async def outside(self) -> Sandbox:
        """The server's own machine, for a program of Sandlot's that must not be within an agent's reach."""
        (folder := self.site.folder(".outside")).mkdir(mode=0o700, exist_ok=True)
        record = pb.Sandbox(id=folder.name, external_id="sandlot-outside", workspace=str(folder))
        sandbox = await self._registry.get("host").connect(record)
        assert sandbox
        return sandbox

    async def take_over(self, session: pb.Session) -> bool:
        """Among replicas, makes the session this one's. True if another may have written to it until now."""
        return False

    async def arrive(self, sandbox_id: str, *, even_empty: bool = False) -> Arrival | None:
        """Among replicas, brings the sandbox to this one."""
        return None

    async def find_workspace(self, sandbox_id: str) -> Literal["same", "replaced", "gone"]:
        """Against the folder that it was started on, to which its processes and mounts stay tied."""
        record = await self._load(sandbox_id)
        if await self._is_local(record):
            inode = folders.inode_of(Path(record.workspace))
        else:
            async with self.hold(sandbox_id) as sandbox:
                inode = await _workspace_inode(sandbox)
        if inode is None:
            return "gone"
        return "same" if self._started_on.get(sandbox_id, inode) == inode else "replaced"

    async def remake_workspace(self, sandbox_id: str) -> None:
        """For one that the server made."""
        if await self._is_local(record := await self._load(sandbox_id)):
            folders.claim(self.site, record)
            return
        async with self.hold(sandbox_id) as sandbox:
            await run_command(sandbox, Command(["mkdir", "-p", record.workspace], {}, "/"), seconds=60)

    async def providers(self) -> Sequence[pb.Provider]:
        return [await self._registry.describe(name) for name in self._registry.names()]

    def provider_names(self) -> Sequence[str]:
        return self._registry.names()

    def check_provider(self, name: str) -> None:
        self._registry.require_allowed(name)

    async def provider(self, name: str) -> pb.Provider:
        """The default, if there is no name."""
        return await self._registry.describe(name or await self._registry.default())

    async def create(
        self,
        sandbox: pb.Sandbox,
        *,
        cwd: str = "",
        owner: str = "",
        built: bool = False,
        roots: Sequence[Path] | None = None,
    ) -> pb.Sandbox:
        """Checks and records it; `open` starts it. The same id with the same content is the same sandbox.

        With `built`, its files are an environment's, which must be at the same path wherever they are copied.
        `roots` narrow where `cwd` may be.
        """
        if sandbox.id and not SCOPED_ID.fullmatch(sandbox.id):
            raise InvalidArgument("BAD_ID", "A sandbox's id is up to 128 letters, digits, `-` and `_`.")
        if cwd and sandbox.workspace and cwd != sandbox.workspace:
            raise InvalidArgument("BAD_CWD", "cwd and sandbox.workspace differ. Set only one of them.")
        cwd = cwd or sandbox.workspace
        name = sandbox.provider or await self._registry.default()
        self._registry.require_allowed(name)
        provider = await self._registry.describe(name)
        record = settings.validate(sandbox, provider, self._config)
        record.id = sandbox.id or f"sbx_{uuid.uuid4().hex[:20]}"
        record.owner_session_id = owner
        record.mount_path = MOUNT_PATH if built and provider.cached_builds else ""
        if not provider.local_workspace:
            record.workspace = cwd
            cast(Remote, self._registry.get(name)).settle(record)
        elif cwd:
            record.workspace = str(
                settings.resolve_workspace(cwd, provider, self.site, project_of(record.id), roots)
            )
            if isinstance(local := self._registry.get(name), LocalProvider):
                local.check_workspace(record)
        else:
            record.workspace = str(folders.managed_workspace(self.site, record.id))
        async with self._lock(record.id):
            if sandbox.id and (existing := await self._find(record.id)):
                record = _same_or_refuse(existing, record)
            else:
                folders.require_free(self.site, record.id)
                record.state = pb.Sandbox.SUSPENDED
                record.create_time.GetCurrentTime()
                await self._save(record)  # first, so that a crash leaves no folder that nothing knows of
            if provider.local_workspace and not record.external_id:
                try:
                    folders.claim(self.site, record)
                except OSError:
                    folders.remove(self.site, record)
                    await self._records.delete_record(_KIND, record.id)
                    raise
        return await self._with_state(record)

    async def create_started(self, sandbox: pb.Sandbox, roots: Sequence[Path] | None = None) -> pb.Sandbox:
        """A new one that cannot start is not kept."""
        is_retry = await self._find(sandbox.id) is not None
        record = await self.create(sandbox, roots=roots)
        try:
            await self._connect(record.id)
        except Exception:
            if not is_retry:
                with contextlib.suppress(SandlotError):
                    await self.destroy(record.id)
            raise
        return await self.get(record.id)

    async def get(self, sandbox_id: str) -> pb.Sandbox:
        return await self._with_state(await self._load(sandbox_id))

    async def require_native_programs(self, sandbox_id: str, agent_id: str) -> None:
        name = (await self._load(sandbox_id)).provider
        if (await self._registry.describe(name)).no_native_programs:
            raise InvalidArgument(
                "UNSUPPORTED_FEATURE",
                f"The sandbox provider {name!r} runs no native programs, so it cannot run {agent_id!r}. "
                "Use the agent `builtin`, or another provider.",
            )

    def repository_of(self, workspace: Path) -> tuple[Path, Sequence[Path]]:
        """The root of a local workspace's repository, and the server's own folders in it. It blocks."""
        root = folders.repository_root(self.site, workspace)
        return root, [self.site.data_dir] if self.site.data_dir.is_relative_to(root) else []

    async def agents_folder(self, sandbox_id: str) -> str:
        """Where agents are installed inside it. Empty if it can use the server's own copies."""
        if await self._is_local(record := await self._load(sandbox_id)):
            return ""
        return cast(Remote, self._registry.get(record.provider)).agents_folder

    async def _is_local(self, record: pb.Sandbox) -> bool:
        return (await self.provider(record.provider)).local_workspace

    async def list(self, after: str = "", limit: int = 100) -> Sequence[pb.Sandbox]:
        """In the order of their ids."""
        stored = await self._records.list_records(_KIND, after, limit)
        return [await self._with_state(pb.Sandbox.FromString(value)) for _, value in stored]

    async def of_project(self, project: str, after: str = "") -> AsyncGenerator[pb.Sandbox, None]:
        async for _, value in records_of(self._records, _KIND, project, after):
            yield await self._with_state(pb.Sandbox.FromString(value))

    async def open(self, sandbox_id: str, session_id: str = "") -> Sandbox:
        """Starts it for a live session, until `release`. The result is good until it is next suspended."""
        self._usage.claim(sandbox_id, session_id)
        return await self._connect(sandbox_id)

    @contextlib.asynccontextmanager
    async def hold(self, sandbox_id: str) -> AsyncIterator[Sandbox]:
        """Starts it for one piece of work, during which an idle session does not suspend it."""
        with self._usage.held(sandbox_id):
            yield await honouring_shields(lambda: self._connect(sandbox_id))

    @contextlib.asynccontextmanager
    async def for_command(
        self, sandbox_id: str, notify: Callable[[pb.Notice], None]
    ) -> AsyncIterator[tuple[Sandbox, Access]]:
        """Holds it for a caller's command. Suspending the sandbox cancels the block, which then raises."""
        async with self.hold(sandbox_id) as sandbox:
            with self._usage.interruptible(sandbox_id):
                async with self.access(sandbox_id, notify) as access:
                    await self.watch(sandbox_id, command := object(), notify)
                    try:
                        yield sandbox, access
                    finally:
                        await self.guard.end(sandbox_id, command)

    async def watch(self, sandbox_id: str, holder: Hashable, notify: Callable[[pb.Notice], None]) -> None:
        """Until `guard.end`, what git would run on this machine is put back if it changes."""
        if await self._is_local(record := await self._load(sandbox_id)):
            async with self.hold(sandbox_id) as sandbox:
                await self.guard.begin(record, sandbox, holder, notify)

    async def _connect(self, sandbox_id: str) -> Sandbox:
        async with self._lock(sandbox_id):
            if live := self._live.get(sandbox_id):
                return live
            record = await self._load(sandbox_id)
            self._registry.require_allowed(record.provider)
            provider = self._registry.get(record.provider)
            (self._started / sandbox_id).touch()
            if not record.external_id:
                with anyio.CancelScope(shield=True):  # what was made must be recorded
                    if isinstance(provider, RemoteProvider):
                        await self._rentals.rent(provider, record, self._save)
                    else:
                        record.external_id = await provider.create(record)
                        await self._save(record)
            if connected := await provider.connect(record):
                self._live[sandbox_id] = connected
                self._started_on[sandbox_id] = await _workspace_inode(connected)
            state = pb.Sandbox.SUSPENDED if connected else pb.Sandbox.GONE
            if record.state != state:
                record.state = state
                await self._save(record)
            if connected:
                return connected
            raise FailedPrecondition(
                "SANDBOX_GONE",
                f"Sandbox {sandbox_id} is gone: {record.provider} no longer has it, or its workspace "
                f"{record.workspace} was removed. Restore the folder, or use a new sandbox.",
            )

    async def suspend(self, sandbox_id: str) -> pb.Sandbox:
        """Repeatable."""
        async with self._lock(sandbox_id):
            record = await self._load(sandbox_id)
            with anyio.CancelScope(shield=True):
                await self._stop(record)
            return record

    async def _stop(self, record: pb.Sandbox) -> None:
        await self._usage.interrupt(record.id)
        marker = self._started / record.id
        if self._live.pop(record.id, None) or (record.external_id and marker.exists()):
            await self._registry.get(record.provider).suspend(record)
        self._started_on.pop(record.id, None)
        await self.guard.stopped(record.id)
        marker.unlink(missing_ok=True)

    async def destroy(self, sandbox_id: str) -> None:
        """Repeatable. A workspace that the caller gave is left as it is."""
        async with self._lock(sandbox_id):
            if not (record := await self._find(sandbox_id)):
                return
            with anyio.CancelScope(shield=True):
                if record.external_id and not await self._is_local(record):
                    # Not suspended first: that can cost a snapshot, and fails for one that is broken.
                    self._live.pop(sandbox_id, None)
                    (self._started / sandbox_id).unlink(missing_ok=True)
                await self._stop(record)
                if record.external_id:
                    await self._registry.get(record.provider).destroy(record)
                await self._remove_files(record)
                await self._records.delete_record(_KIND, sandbox_id)
                self._usage.unclaim(sandbox_id)
                self.guard.forget(sandbox_id)
                for tell in self.on_destroy:
                    tell(sandbox_id)

    async def checkpoints(
        self, sandbox: pb.Sandbox, session_id: str, config: CheckpointsConfig
    ) -> Repository:
        """Raises NoCheckpoint if there can be none."""
        if not config.enabled:
            raise NoCheckpoint("The server's config file turns them off (checkpoints.enabled).", lasting=True)
        hold = None if await self._is_local(sandbox) else lambda: self.hold(sandbox.id)
        gate = self._gates.setdefault((sandbox.id, session_id), Gate())
        return Repository(self.site, sandbox, session_id, config, gate, hold)

    async def require(self, sandbox_id: str) -> None:
        """Raises NotFound, also if it is being deleted."""
        async with self._lock(sandbox_id):
            await self._load(sandbox_id)

    async def _remove_files(self, record: pb.Sandbox, session_id: str = "") -> None:
        """All that this machine keeps of a sandbox, or only one session's checkpoints."""
        gates = {key: gate for key, gate in self._gates.items() if key == (record.id, session_id or key[1])}
        try:
            for gate in gates.values():
                await anyio.to_thread.run_sync(gate.close)
            if session_id:
                await anyio.to_thread.run_sync(remove_folder, folder_of(self.site, record.id, session_id))
            else:
                await anyio.to_thread.run_sync(folders.remove, self.site, record)
        finally:
            for key in gates:  # an id can be used again
                del self._gates[key]

    async def give(self, sandbox_id: str, former_owner: str, owner: str) -> None:
        async with self._lock(sandbox_id):
            record = await self._load(sandbox_id)
            record.owner_session_id = owner
            await self._save(record)
            self._usage.claim(sandbox_id, owner)
            self._usage.unclaim(sandbox_id, former_owner)

    async def release(self, sandbox_id: str, session_id: str) -> None:
        """That session was suspended. A sandbox with an owner sleeps once it and its children do."""
        self._usage.unclaim(sandbox_id, session_id)
        await self._suspend_if_unused(sandbox_id)

    async def forget(self, sandbox_id: str, session_id: str) -> None:
        """That session was deleted. Repeatable."""
        record = await self._find(sandbox_id)
        if record and record.owner_session_id == session_id:
            await self.destroy(sandbox_id)
        elif record and record.external_id:
            async with self._lock(sandbox_id):
                await self._registry.get(record.provider).delete_home(record, session_id)
                await self._remove_files(record, session_id)

    @contextlib.asynccontextmanager
    async def access(
        self,
        sandbox_id: str,
        notify: Callable[[pb.Notice], None],
        session_id: str = "",
        *,
        has_login: bool = False,
    ) -> AsyncIterator[Access]:
        """What a session's agent, or a command, is given to reach the outside."""
        sandbox = await self._connect(sandbox_id)
        record = await self._load(sandbox_id)
        provider = await self._registry.describe(record.provider)
        if has_login and pb.Sandbox.MODEL_ONLY in provider.networks:
            notify(login_warning(record))
        async with grant_access(sandbox, record, session_id, notify, self.site.environ) as access:
            yield access


def no_such_sandbox(sandbox_id: str) -> NotFound:
    return NotFound(
        "SANDBOX_NOT_FOUND", f"There is no sandbox {sandbox_id[:200]!r}. List the sandboxes, or create one."
    )


async def _workspace_inode(sandbox: Sandbox) -> int | None:
    with contextlib.suppress(NotFound):
        return (await sandbox.files.stat(".")).inode
    return None


def _same_or_refuse(existing: pb.Sandbox, asked: pb.Sandbox) -> pb.Sandbox:
    as_asked = pb.Sandbox()
    as_asked.CopyFrom(existing)
    for output in ("state", "create_time", "external_id"):
        as_asked.ClearField(output)
    if as_asked != asked:
        raise AlreadyExists(
            "SANDBOX_EXISTS",
            f"Sandbox {asked.id} exists with other settings. Choose another id, or delete it.",
        )
    return existing
