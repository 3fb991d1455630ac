"""One step while it is being made: what the rules may look at, and where they put what comes out."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from sandlot import v1 as pb
from sandlot_server.config.schema import Limits
from sandlot_server.sessions.machine import effects, notes
from sandlot_server.sessions.machine.inputs import Input
from sandlot_server.sessions.machine.state import DELEGATED_TURN, Outcome, Phase, State, Turn


class Now(NamedTuple):
    wall_ns: int
    monotonic: float  # deadlines are in these seconds, and mean nothing after a restart
    random: int  # 64 bits, from which the step's ids and jitter come


class Abilities(NamedTuple):
    """What an agent does by itself."""

    steers: bool = False
    interrupts: bool = False
    corrects: bool = False
    plans: bool = False
    takes_system_prompt: bool = False
    saves_memory: bool = False  # in files, of which snapshots are taken
    forks: bool = False  # it can go on from a snapshot
    knows_prices: bool = False
    handles_refusals: bool = False
    one_turn_per_process: bool = False


class Config(NamedTuple):
    limits: Limits
    abilities: Callable[[str], Abilities]  # by the agent's id
    replica: str = ""  # this server's name among several


class Transition:
    def __init__(self, state: State, now: Now, config: Config) -> None:
        self.state, self.now, self.limits, self.replica = state, now, config.limits, config.replica
        self.writes: list[effects.Write] = []
        self.effects: list[effects.Signal | effects.Job] = []
        self.must_store = False  # even with no write; else the state is stored with the next one
        self.settings_changed = False
        self._config = config
        self._ids = 0

    @property
    def abilities(self) -> Abilities:
        return self._config.abilities(self.state.session.agent)

    def new_id(self, prefix: str) -> str:
        self._ids += 1
        return f"{prefix}_{hashlib.sha256(f'{self.now.random} {self._ids}'.encode()).hexdigest()[:16]}"

    def emit(self, turn_id: str, **payload: Any) -> None:
        self.writes.append(effects.Emit(pb.Event(turn_id=turn_id, **payload)))

    def notice(self, kind: pb.Notice.Kind.ValueType, message: str, **detail: Any) -> None:
        self.emit(self.state.turn_id, notice=pb.Notice(kind=kind, message=message, detail=detail or None))  # type: ignore[arg-type]

    def add_item(self, **fields: Any) -> None:
        """One that is complete at once, in the running turn."""
        item = pb.Item(**{"id": self.new_id("item"), **fields}, turn_id=self.state.turn_id)
        for payload, status in ("item_started", item.IN_PROGRESS), ("item_completed", item.COMPLETED):
            item.status = status
            self.emit(item.turn_id, **{payload: item})

    def save_note(self) -> None:
        self.writes.append(effects.Note(notes.SESSION_NOTE, notes.encode(self.state.note)))

    def run(self, turn: Turn, effect: effects.TurnJob | effects.Vet) -> None:
        turn.busy = True
        self.effects.append(effect)

    def tell_parent(self, message: Input) -> None:
        state = self.state
        if state.turn_id != DELEGATED_TURN or not state.session.parent_session_id:
            return
        if state.linked:
            self.effects.append(effects.ToParent(message))
        elif not state.parent_uninformed:  # once it is linked, it is told how things stand
            state.parent_uninformed = True
            self.effects.append(effects.WakeParent())

    def stop_turn(self, outcome: Outcome) -> bool:
        """The first reason given is the one that counts. Returns whether this is it."""
        turn = self.state.turn
        if turn is None or turn.stop or turn.is_ending:
            return False
        turn.stop, self.must_store = outcome, True
        if turn.phase is Phase.CHECKING and turn.busy:
            self.effects.append(effects.AbortCheck())
        return True

    def end_turn(self, turn: pb.Turn, outcome: Outcome) -> None:
        turn.state, turn.stop_reason = pb.Turn.ENDED, outcome.stop_reason
        turn.end_time.FromNanoseconds(self.now.wall_ns)
        if outcome.error:
            turn.error.CopyFrom(outcome.error)
        self.emit(turn.id, turn_ended=turn)
