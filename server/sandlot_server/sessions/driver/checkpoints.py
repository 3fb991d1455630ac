"""A session's checkpoints of its workspace: around each turn, and back again for a rewind."""

from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition
from sandlot_server.scoping import folder_name
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine import inputs, notes
from sandlot_server.sessions.machine.state import Turn
from sandlot_server.workspaces.checkpoints import Move, NoCheckpoint, Repository

_NAMED_CONFLICTS = 10


async def repository_of(services: Services, session: pb.Session) -> Repository:
    if session.parent_session_id:
        raise NoCheckpoint("The workspace is its parent's, whose turns show the changes.", lasting=True)
    return await services.workspaces.checkpoints(session.sandbox, folder_name(session), services.checkpoints)


class Checkpoints:
    def __init__(self, live: LiveSession) -> None:
        self.lock = anyio.Lock(fast_acquire=True)  # held while one is taken
        self._live = live
        self._repository: Repository | None = None
        self._given_up: NoCheckpoint | None = None  # until the session is next woken

    async def repository(self) -> Repository:
        if self._given_up:
            raise self._given_up
        if self._repository is None:
            self._repository = await repository_of(self._live.services, self._live.state.session)
        return self._repository

    async def take_first(self) -> None:
        if self._repository is None and not self._live.state.awaits_checkout:
            await self.take()

    async def take(self) -> str:
        """Empty if there can be none."""
        try:
            async with self.lock:
                checkpoint = await (await self.repository()).take()
        except NoCheckpoint as error:
            self._failed(error)
            return ""
        if self._live.state.session.checkpoints_off:
            self._live.submit(inputs.CheckpointStatus(""))
        return checkpoint

    async def before_edits(self, calls: Sequence[pb.ToolCall]) -> None:
        """Keeps the ignored files among those that allowed edits are about to change."""
        state = self._live.state
        if state.turn and state.turn.rewind_point and state.turn.rewind_point.checkpoint:
            changes = [change for call in calls for change in call.file_changes]
            paths = {path for change in changes for path in (change.path, change.old_path)}
            paths.update(*(call.paths for call in calls))
            # The workspace's path may be another where the checkpoints are taken.
            inside = state.session.cwd.rstrip("/") + "/"
            try:
                await (await self.repository()).keep([path.removeprefix(inside) for path in paths if path])
            except NoCheckpoint as error:
                message = f"An ignored file that is edited now cannot be rewound. {error.message}"
                self._live.notice(pb.Notice.WARNING, message)

    async def after_turn(self, turn: Turn) -> list[pb.FileChange]:
        before, log = turn.rewind_point, self._live.log
        if before is None or not before.checkpoint:
            return []
        try:
            repository = await self.repository()
            move = await repository.finish(before.checkpoint)
            if move[0] != before.checkpoint:
                log.note(notes.before_note(turn.id), notes.encode(replace(before, checkpoint=move[0])))
            log.note(notes.after_note(turn.id), move[1].encode())
            return await repository.changes(move)
        except NoCheckpoint as error:
            self._failed(error)
            return []

    async def restore(self, move: Move) -> None:
        services = self._live.services
        async with services.rewind_locks.hold(self._live.state.session, services.workspaces):
            self.refuse_conflicts(await (await self.repository()).apply(move))

    def refuse_conflicts(self, conflicts: Sequence[str]) -> None:
        if conflicts:
            mask = self._live.log.masker.text
            named = ", ".join(f"{mask(path)!r:.120}" for path in conflicts[:_NAMED_CONFLICTS])
            more = len(conflicts) - _NAMED_CONFLICTS
            raise FailedPrecondition(
                "REWIND_CONFLICT",
                f"Nothing was rewound, because later work conflicts in {named}"
                f"{f' and {more:,} more files' if more > 0 else ''}. Set force to put the earlier files back "
                "all the same, which can be undone, or keep_files to rewind only the agent's memory.",
            )

    def _failed(self, error: NoCheckpoint) -> None:
        self._given_up = error if error.lasting else None
        self._live.submit(inputs.CheckpointStatus(error.message))
