"""What a fork gets of its source's workspace: the checkpoints and, for a folder of its own, the files."""

from contextlib import aclosing, suppress

from sandlot import v1 as pb
from sandlot_server.errors import NotFound
from sandlot_server.sessions import notes
from sandlot_server.sessions.services import Services
from sandlot_server.workspaces import archives
from sandlot_server.workspaces.checkpoints import NoCheckpoint, Repository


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
    async with (
        services.workspaces.hold(source.sandbox_id) as old,
        services.workspaces.hold(fork.sandbox_id) as new,
        aclosing(archives.pack(old.files, ".")) as pieces,
    ):
        await archives.unpack(new.files, ".", pieces, services.scratch, services.limits.max_archive_bytes)
        with suppress(NotFound):
            # That of a git worktree, through which the fork's commits would change the original.
            if (await new.files.stat(".git")).kind != "directory":
                await new.files.delete(".git")
    if checkpoint:
        repository = await _repository(services, fork)
        await repository.restore(checkpoint.decode())


async def _repository(services: Services, session: pb.Session) -> Repository:
    return await services.workspaces.checkpoints(session.sandbox, session.id, services.checkpoints)
