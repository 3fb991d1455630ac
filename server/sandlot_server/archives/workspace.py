"""What a fork gets of its source's workspace: the checkpoints and, for a folder of its own, the files."""

from contextlib import aclosing
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition
from sandlot_server.scoping import folder_name
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine import notes
from sandlot_server.workspaces import archives
from sandlot_server.workspaces.checkpoints import NoCheckpoint, Repository
from sandlot_server.workspaces.folder_copy import FolderCopy
from sandlot_server.workspaces.git_links import make_independent


async def inherit_checkpoints(services: Services, source: pb.Session, fork: pb.Session) -> bool:
    """False if there are none."""
    try:
        await (await _repository(services, fork)).inherit(await _repository(services, source))
    except NoCheckpoint:
        return False
    return True


async def copy_files(services: Services, source: pb.Session, fork: pb.Session, turn_id: str) -> None:
    """As they were at the end of that turn or, with no turn, as they are. Ignored files have no past."""
    checkpoint = await services.store.get_note(source.id, notes.after_note(turn_id))
    if turn_id and not checkpoint:
        raise NoCheckpoint(
            "That turn has no checkpoint. Leave turn_id out, to copy the files as they are now."
        )
    is_local = (await services.workspaces.provider(source.sandbox.provider)).local_workspace
    await (_copy_folder if is_local else _copy_as_archive)(services, source, fork)
    if checkpoint:
        repository = await _repository(services, fork)
        await repository.restore(checkpoint.decode())


async def _copy_folder(services: Services, source: pb.Session, fork: pb.Session) -> None:
    await services.workspaces.arrive(source.sandbox_id)
    old, new, site = Path(source.sandbox.workspace), Path(fork.sandbox.workspace), services.workspaces.site
    copier = FolderCopy(services.limits.max_archive_bytes, site.hidden)

    def copy() -> None:
        copier.copy(old, new)
        make_independent(old, new, copier)

    try:
        await anyio.to_thread.run_sync(copy)
    except OSError as error:
        raise FailedPrecondition(
            "COPY_FAILED", f"{old} could not be copied: {error}. Mend that, or let the fork share the folder."
        ) from None


async def _copy_as_archive(services: Services, source: pb.Session, fork: pb.Session) -> None:
    async with (
        services.workspaces.hold(source.sandbox_id) as old,
        services.workspaces.hold(fork.sandbox_id) as new,
        aclosing(archives.pack(old.files, ".")) as pieces,
    ):
        await archives.unpack(new.files, ".", pieces, services.scratch, services.limits.max_archive_bytes)


async def _repository(services: Services, session: pb.Session) -> Repository:
    return await services.workspaces.checkpoints(session.sandbox, folder_name(session), services.checkpoints)
