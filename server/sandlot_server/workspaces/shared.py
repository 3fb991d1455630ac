"""Sandboxes among replicas. Only the holder of its lease touches one, and it moves when next started."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.config.schema import SandboxesConfig
from sandlot_server.errors import Elsewhere, FailedPrecondition, SandlotError
from sandlot_server.sandboxes.contract import OwnFiles, Remote, Sandbox
from sandlot_server.store.contract import Lease, Leases, Records
from sandlot_server.workspaces import folders
from sandlot_server.workspaces.manager import Arrival, Workspaces

log = logging.getLogger(__name__)

_REMADE = "remade workspace"  # by sandbox: a _Remade


class _Remade(msgspec.Struct):
    """The latest time that a workspace was made anew. Any copy on another replica is older."""

    replica: str
    time_ns: int


def _left_on(replica: str) -> str:
    """The kind of record that tells a replica of a sandbox that moved away: the sandbox as it was there."""
    return f"left on {replica}"


class SharedWorkspaces(Workspaces):
    leases: Leases

    def __init__(
        self,
        config: SandboxesConfig,
        data_dir: Path,
        records: Records,
        environ: Mapping[str, str],
        idle_seconds: float,
        own_files: OwnFiles,
        leases: Leases,
    ) -> None:
        super().__init__(config, data_dir, records, environ, idle_seconds, own_files)
        self.leases, self.replica = leases, leases.name
        self._started_as: dict[str, pb.Sandbox] = {}  # for stopping them with no database

    async def lease(self, sandbox_id: str) -> Lease:
        """Raises Elsewhere unless it is this replica's."""
        lease = await self.leases.claim(sandbox_id)
        if lease.holder != self.leases.name:
            raise Elsewhere(lease.address)
        return lease

    async def take_over(self, session: pb.Session) -> bool:
        lease = await self.lease(session.sandbox_id)
        if lease.home != self.leases.name and session.state != pb.Session.SUSPENDED:
            async with self._lock(session.sandbox_id):
                record = await self._find(session.sandbox_id)
                if record and record.id not in self._live:
                    await self._stop_if_possible(record)
        return True

    async def arrive(self, sandbox_id: str, *, even_empty: bool = False) -> Arrival:
        async with self._lock(sandbox_id):
            record = await self._load(sandbox_id)
            if (lease := await self.lease(sandbox_id)).home != self.leases.name:
                with anyio.CancelScope(shield=True):
                    await self._move_here(record, lease.home, even_empty)
                    await self.leases.make_home(sandbox_id)
        remade = await self._remade(sandbox_id)
        return Arrival(self.leases.name, record.workspace, remade.time_ns if remade else 0)

    async def create(
        self,
        sandbox: pb.Sandbox,
        *,
        cwd: str = "",
        owner: str = "",
        built: bool = False,
        roots: Sequence[Path] | None = None,
    ) -> pb.Sandbox:
        if sandbox.id:
            async with self._lock(sandbox.id):
                await self._erase_if_deleted(sandbox.id)  # or it would inherit an earlier one's files
        return await super().create(sandbox, cwd=cwd, owner=owner, built=built, roots=roots)

    async def suspend(self, sandbox_id: str) -> pb.Sandbox:
        await self.lease((await self._load(sandbox_id)).id)
        return await super().suspend(sandbox_id)

    async def destroy(self, sandbox_id: str) -> None:
        lease = await self.lease(sandbox_id)
        if lease.home != self.leases.name and (record := await self._find(sandbox_id)):
            await self._leave_behind(record, lease.home)
        await super().destroy(sandbox_id)
        await self._records.delete_record(_REMADE, sandbox_id)
        await self.leases.forget(sandbox_id)

    async def forget(self, sandbox_id: str, session_id: str) -> None:
        await self.lease(sandbox_id)
        await super().forget(sandbox_id, session_id)
        if not await self._find(sandbox_id):
            await self.leases.forget(sandbox_id)

    async def hand_over(self, keep: Collection[str]) -> None:
        """Stops every other sandbox, and frees its lease."""
        await self._suspend_all(keep)
        await self.leases.release(keep)

    async def abandon_all(self) -> None:
        """The leases have run out, and other replicas may be using these sandboxes by now."""
        async with anyio.create_task_group() as tasks:
            for record in list(self._started_as.values()):
                tasks.start_soon(self._abandon, record)

    async def tidy(self) -> None:
        """Stops what was abandoned and is still ours, and erases what another replica has deleted."""
        await self._suspend_all(keep=self._live)
        after = ""
        while page := await self._records.list_records(_left_on(self.leases.name), after):
            for after, _ in page:
                async with self._lock(after):
                    await self._erase_if_deleted(after)

    async def _suspend_all(self, keep: Collection[str] = ()) -> None:
        async def suspend(marker: Path) -> None:
            with suppress(SandlotError):  # the marker stays, so a later call tries again
                async with self._lock(marker.name):
                    if marker.name in keep:  # it was started meanwhile
                        return
                    if record := await self._find(marker.name):
                        await self._stop_if_possible(record)
                    else:
                        marker.unlink(missing_ok=True)

        if self.leases.lapsed.is_set():
            await self.abandon_all()
            return
        async with anyio.create_task_group() as tasks:
            for marker in self._started.iterdir():
                if marker.name not in keep:
                    tasks.start_soon(suspend, marker)

    async def _save(self, record: pb.Sandbox) -> None:
        await self.lease(record.id)
        await super()._save(record)

    async def _connect(self, sandbox_id: str) -> Sandbox:
        if sandbox_id not in self._started_as or (await self.lease(sandbox_id)).home != self.leases.name:
            await self.arrive(sandbox_id)
        sandbox = await super()._connect(sandbox_id)
        if sandbox_id not in self._started_as:
            self._started_as[sandbox_id] = await self._load(sandbox_id)
        return sandbox

    async def _stop(self, record: pb.Sandbox) -> None:
        lease, me = await self.leases.claim(record.id), self.leases.name
        if lease.holder == lease.home == me:
            self._started_as.pop(record.id, None)
            await super()._stop(record)
            return
        if (marker := self._started / record.id).exists():
            await self._abandon(await self._left_here(record.id) or record)
            marker.unlink(missing_ok=True)
        if lease.holder == me and record.external_id:  # its home may have died while it ran
            await self._registry.get(record.provider).suspend(record)

    async def _stop_if_possible(self, record: pb.Sandbox) -> None:
        with anyio.CancelScope(shield=True), _logging_failure(record):
            await self._stop(record)

    async def _abandon(self, record: pb.Sandbox) -> None:
        """Ends what runs on this machine. A sandbox that is elsewhere is left to the lease's next holder."""
        self._started_as.pop(record.id, None)
        self._live.pop(record.id, None)
        self._usage.unclaim(record.id)
        await self._usage.interrupt(record.id)
        with _logging_failure(record):
            provider = self._registry.get(record.provider)
            if not await self._is_local(record):
                await cast(Remote, provider).disconnect(record)
            elif record.external_id:
                await provider.suspend(record)

    async def _move_here(self, record: pb.Sandbox, home: str, even_empty: bool) -> None:
        """Repeatable, should a crash come before the lease names its new home."""
        if not await self._is_local(record):
            await self._stop(record)
            return
        own_folder = folders.managed_workspace(self.site, record.id)
        managed = Path(record.workspace).parts[-3:] == own_folder.parts[-3:]
        if not managed and not Path(record.workspace).is_dir():
            raise FailedPrecondition(
                "WORKSPACE_OUT_OF_REACH",
                f"The workspace {record.workspace} is out of this replica's reach, and the replica that had "
                "it is gone. Bring that one back, or give all replicas the folder.",
            )
        is_lost = managed and not await self._has_latest_files(record)
        if is_lost and not even_empty:
            raise folders.gone(record.workspace, "was left on another replica")
        await self._stop(record)
        await self._leave_behind(record, home)
        await self._erase_if_deleted(record.id)
        if earlier := await self._left_here(record.id):
            await self._discard(earlier)
        record.external_id = ""  # so that nothing that its former home still does can hit it
        if is_lost:
            record.workspace = str(own_folder)
            folders.claim(self.site, record)
            remade = _Remade(self.leases.name, time.time_ns())
            await self._records.put_record(_REMADE, record.id, msgspec.json.encode(remade))
        await self._save(record)

    async def _leave_behind(self, record: pb.Sandbox, home: str) -> None:
        if await self._is_local(record) and await self._records.get_record(_left_on(home), record.id) is None:
            await self._records.put_record(_left_on(home), record.id, record.SerializeToString())

    async def _has_latest_files(self, record: pb.Sandbox) -> bool:
        """Replicas whose data folders have the same path each see their own folder there."""
        workspace, remade = Path(record.workspace), await self._remade(record.id)
        in_own_folder = workspace == folders.managed_workspace(self.site, record.id)
        return workspace.is_dir() and not (in_own_folder and remade and remade.replica != self.leases.name)

    async def _remade(self, sandbox_id: str) -> _Remade | None:
        stored = await self._records.get_record(_REMADE, sandbox_id)
        return None if stored is None else msgspec.json.decode(stored, type=_Remade)

    async def _left_here(self, sandbox_id: str) -> pb.Sandbox | None:
        stored = await self._records.get_record(_left_on(self.leases.name), sandbox_id)
        return None if stored is None else pb.Sandbox.FromString(stored)

    async def _erase_if_deleted(self, sandbox_id: str) -> None:
        if earlier := await self._left_here(sandbox_id):
            current = await self._find(sandbox_id)
            if current is None or current.create_time != earlier.create_time:
                await self._remove_files(earlier)
                await self._discard(earlier)
                for tell in self.on_destroy:
                    tell(sandbox_id)

    async def _discard(self, earlier: pb.Sandbox) -> None:
        """Frees what the provider had on this machine for a sandbox that moved away, such as a container."""
        if earlier.external_id:
            await self._registry.get(earlier.provider).destroy(earlier)
        await self._records.delete_record(_left_on(self.leases.name), earlier.id)


@contextmanager
def _logging_failure(record: pb.Sandbox) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("could not stop a sandbox", extra={"sandbox_id": record.id, "error": str(error)})
