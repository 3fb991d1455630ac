"""Whose changes are in the workspace, at each point of a session's log.

That is not what the agent remembers: a rewind can keep the files, and undoing one keeps later turns' files.
"""

from collections.abc import AsyncIterator, Sequence

from sandlot import v1 as pb
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.reading.content import load_note, resources, scan
from sandlot_server.store.contract import Kind, Store
from sandlot_server.store.index import PAYLOAD_NUMBERS
from sandlot_server.workspaces.checkpoints import Move, NoCheckpoint

Turns = tuple[str, ...]  # ids, in the order in which their changes were made


class Timeline:
    def __init__(self, store: Store, session: pb.Session) -> None:
        self.now: Turns = ()
        self.before: dict[str, Turns] = {}  # each turn that ran, in order
        self._around: dict[str, tuple[Turns, Turns]] = {}  # before and after each rewind
        self._rewinds: dict[str, pb.Rewind] = {}
        self._changed_files: set[str] = set()
        self._store = store
        self._session = session

    @classmethod
    async def read(cls, store: Store, session: pb.Session) -> "Timeline":
        timeline = cls(store, session)
        async for event in _history(store, session):
            if event.HasField("session_rewound"):
                await timeline._add_rewind(event.session_rewound)
            else:
                timeline.before[event.turn_id] = timeline.now
                timeline.now += (event.turn_id,)
                if event.turn_ended.file_changes:
                    timeline._changed_files.add(event.turn_id)
        return timeline

    async def moves(self, turns: Sequence[str]) -> list[Move]:
        """What those turns did."""
        found = [await self._move(turn_id) for turn_id in turns]
        return [move for move in found if move and move[0] != move[1]]

    async def moves_back_to(self, turn_id: str) -> list[Move]:
        target = self.before.get(turn_id, self.now)
        back = await self.moves([each for each in self.now if each not in target])
        again = await self.moves([each for each in target if each not in self.now])
        return [*((after, before) for before, after in reversed(back)), *again]

    async def moves_to_undo(self, rewind_id: str, note: notes.RewindNote) -> list[Move]:
        """The rewind in reverse, after what later rewinds took from under it."""
        before, after = self._around.get(rewind_id, ((), ()))  # a crash may have cut it off
        again = await self.moves([each for each in before if each in after and each not in self.now])
        if restored := note.restored or await self._whole_target(rewind_id):
            return [*again, (restored, note.replaced.checkpoint)]
        raise NoCheckpoint("That rewind never ended, so it cannot be undone. Rewind to a turn instead.")

    async def _add_rewind(self, rewind: pb.Rewind) -> None:
        note, earlier = await self._rewind_note(rewind.id), self.now
        if note.replaced.checkpoint if note else rewind.file_changes:
            before, after = self._around.get(rewind.undo_id, (self.now, self.now))
            if rewind.turn_id:
                self.now = self.before.get(rewind.turn_id, self.now)
            elif note and not note.restored:
                self.now = before
            else:
                self.now = (*before, *(each for each in self.now if each not in {*before, *after}))
        self._around[rewind.id], self._rewinds[rewind.id] = (earlier, self.now), rewind

    async def _move(self, turn_id: str) -> Move | None:
        point = await self._restore_point(turn_id)
        after = await self._store.get_note(self._session.id, notes.after_note(turn_id))
        if point and point.checkpoint and after:
            return point.checkpoint, after.decode()
        if point is None and turn_id not in self._changed_files:
            return None  # it ended before it reached the agent
        raise NoCheckpoint(
            f"The turn {turn_id!r} has no checkpoints here, so its changes are not known. Name a later turn, "
            f"or rewind only the agent's memory, with keep_files. {self._session.checkpoints_off}".strip()
        )

    async def _whole_target(self, rewind_id: str) -> str:
        """A rewind of Sandlot 0.1 put a whole checkpoint back, and did not note which."""
        rewind = self._rewinds.get(rewind_id, pb.Rewind())
        undone = await self._rewind_note(rewind.undo_id)
        point = undone.replaced if undone else await self._restore_point(rewind.turn_id)
        return point.checkpoint if point else ""

    async def _restore_point(self, turn_id: str) -> notes.RestorePoint | None:
        return await load_note(self._store, self._session.id, notes.before_note(turn_id), notes.RestorePoint)

    async def _rewind_note(self, rewind_id: str) -> notes.RewindNote | None:
        return await load_note(self._store, self._session.id, notes.rewind_note(rewind_id), notes.RewindNote)


async def _history(store: Store, session: pb.Session) -> AsyncIterator[pb.Event]:
    """The rewinds, and the ends of turns that ran. No rewind is inside a turn, so those go unread."""

    async def rewinds(after: int, until: int) -> AsyncIterator[pb.Event]:
        async for stored in scan(store, session.id, after, until):
            if stored.payload == PAYLOAD_NUMBERS["session_rewound"]:
                yield pb.Event.FromString(stored.data)

    position, end = 0, session.last_sequence
    async for turn in resources(store, session.id, Kind.TURN):
        async for event in rewinds(position, turn.first_sequence - 1):
            yield event
        position = max(position, turn.latest.sequence if turn.latest.HasField("turn_ended") else end)
        if turn.latest.turn_ended.HasField("start_time"):
            yield turn.latest
    async for event in rewinds(position, end):
        yield event
