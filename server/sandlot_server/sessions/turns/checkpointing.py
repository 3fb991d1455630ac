"""Notes, around each turn, what a rewind needs: a checkpoint of the workspace, and the agent's memory."""

import msgspec

from sandlot import v1 as pb
from sandlot_server.sessions import notes
from sandlot_server.sessions.state import SessionState
from sandlot_server.sessions.strategy import choices
from sandlot_server.workspaces.checkpoints.git import NoCheckpoint
from sandlot_server.workspaces.checkpoints.repository import Repository


class Checkpoints:
    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._repository: Repository | None = None
        self._before: notes.Moment | None = None  # the running turn
        self._given_up: NoCheckpoint | None = None  # until the session is next woken

    async def repository(self) -> Repository:
        session, services = self._state.session, self._state.services
        if session.parent_session_id:
            raise NoCheckpoint("The workspace is its parent's, whose turns show the changes.", lasting=True)
        if self._given_up:
            raise self._given_up
        if self._repository is None:
            self._repository = await services.workspaces.checkpoints(
                session.sandbox, session.id, services.checkpoints
            )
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
            checkpoint = await repository.take()
            state.log.note(notes.after_note(turn.id), checkpoint.encode())
            turn.file_changes.extend(await repository.changes(before.checkpoint, checkpoint))
        except NoCheckpoint as error:
            self._failed(error)

    def _failed(self, error: NoCheckpoint) -> None:
        self._given_up = error if error.lasting else None
        self._say(error.message)

    def _say(self, why_off: str) -> None:
        if self._state.session.checkpoints_off != why_off:
            self._state.session.checkpoints_off = why_off
            self._state.publish()
