"""Notes, around each turn, what a rewind needs: a checkpoint of the workspace, and the agent's memory."""

from collections.abc import Sequence

import msgspec

from sandlot import v1 as pb
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.state import SessionState
from sandlot_server.settings import choices
from sandlot_server.workspaces.checkpoints import NoCheckpoint, Repository


async def repository_of(services: Services, session: pb.Session) -> Repository:
    if session.parent_session_id:
        raise NoCheckpoint("The workspace is its parent's, whose turns show the changes.", lasting=True)
    return await services.workspaces.checkpoints(session.sandbox, session.id, services.checkpoints)


class Checkpoints:
    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._repository: Repository | None = None
        self._before: notes.Moment | None = None  # the running turn
        self._given_up: NoCheckpoint | None = None  # until the session is next woken
        state.before_edits = self.before_edits

    async def repository(self) -> Repository:
        if self._given_up:
            raise self._given_up
        if self._repository is None:
            self._repository = await repository_of(self._state.services, self._state.session)
        return self._repository

    def moment(self, checkpoint: str = "") -> notes.Moment:
        session, note = self._state.session, self._state.note
        settings = {name: getattr(session, name) for name in notes.AGENT_SETTINGS}
        own = {name: getattr(choices.own(session), name) for name in notes.AGENT_SETTINGS}
        snapshot = "" if note.ahead_of_snapshot else note.latest_snapshot
        return notes.Moment(checkpoint, settings, msgspec.structs.replace(note.conversation), snapshot, own)

    async def get_ahead(self) -> None:
        """The first checkpoint copies every file, so it is taken while a new session's agent starts."""
        if self._repository is None:
            try:
                await (await self.repository()).take()
            except NoCheckpoint as error:
                self._failed(error)

    async def before_turn(self, turn_id: str, moment: notes.Moment) -> None:
        """Adds a checkpoint to the moment at which the turn began, and notes it."""
        try:
            moment.checkpoint = await (await self.repository()).take()
            self._say("")
        except NoCheckpoint as error:
            self._failed(error)
        self._before = moment
        self._state.log.note(notes.before_note(turn_id), notes.encode(moment))

    async def before_edits(self, calls: Sequence[pb.ToolCall]) -> None:
        """Keeps the ignored files among those that allowed edits are about to change."""
        if self._state.parent:
            await self._state.parent.before_edits(calls)
        elif self._before and self._before.checkpoint:
            changes = [change for call in calls for change in call.file_changes]
            paths = {path for change in changes for path in (change.path, change.old_path)}
            paths.update(*(call.paths for call in calls))
            # The workspace's path may be another where the checkpoints are taken.
            inside = self._state.session.cwd.rstrip("/") + "/"
            try:
                repository = await self.repository()
                await repository.keep([path.removeprefix(inside) for path in paths if path])
            except NoCheckpoint as error:
                message = f"An ignored file that is edited now cannot be rewound. {error.message}"
                self._state.log.notice(self._state.turn_id, pb.Notice.WARNING, message)

    async def after_turn(self, turn: pb.Turn) -> None:
        """Fills in its `file_changes`."""
        state = self._state
        before, self._before = self._before, None
        if before is None:  # the turn began before a crash
            name = notes.before_note(turn.id)
            before = await notes.load(state.services.store, state.session.id, name, notes.Moment)
        if before is None or not before.checkpoint:
            return
        try:
            repository = await self.repository()
            move = await repository.finish(before.checkpoint)
            if move[0] != before.checkpoint:
                before.checkpoint = move[0]
                state.log.note(notes.before_note(turn.id), notes.encode(before))
            state.log.note(notes.after_note(turn.id), move[1].encode())
            turn.file_changes.extend(await repository.changes(move))
        except NoCheckpoint as error:
            self._failed(error)

    def _failed(self, error: NoCheckpoint) -> None:
        self._given_up = error if error.lasting else None
        self._say(error.message)

    def _say(self, why_off: str) -> None:
        if self._state.session.checkpoints_off != why_off:
            self._state.session.checkpoints_off = why_off
            self._state.publish()
