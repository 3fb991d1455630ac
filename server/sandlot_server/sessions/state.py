"""What a session holds in memory while it is in use. The log is the truth; this can be rebuilt from it."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Json
from sandlot_server.errors import FailedPrecondition
from sandlot_server.sessions.driver.secrets import keep_masked, masker_for
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.items import Items
from sandlot_server.sessions.log.writer import Log
from sandlot_server.sessions.machine import notes, usage
from sandlot_server.sessions.wakeup import Wakeup


class Outcome(NamedTuple):
    stop_reason: pb.Turn.StopReason.ValueType
    error: pb.TurnError | None = None


def failure(kind: pb.TurnError.Kind.ValueType, message: str, *, retryable: bool = False) -> Outcome:
    reason = pb.Turn.LIMIT_REACHED if kind == pb.TurnError.LIMIT else pb.Turn.FAILED
    return Outcome(reason, pb.TurnError(kind=kind, message=message, retryable=retryable))


DELEGATED_TURN = "task"  # the id of the turn in which a child does its task
COMPLETED = Outcome(pb.Turn.COMPLETED)
CANCELLED = Outcome(pb.Turn.CANCELLED)
SERVER_RESTART = failure(
    pb.TurnError.SERVER_RESTART, "The server stopped while the turn ran.", retryable=True
)


@dataclass
class RunningTurn:
    turn: pb.Turn
    announced: bool = False  # its prompt is in the transcript
    stop: Outcome | None = None  # how it will end, whatever the agent says
    prompting: bool = False  # the agent has a prompt that it has not finished
    answer: Outcome | None = None  # how the agent finished its latest prompt
    steering: list[str] = field(default_factory=list)  # not yet given to the agent
    closing: bool = False
    children: int = 0  # how many tasks it and its descendants have delegated
    delegating: int = 0  # calls of the delegate tool that are under way


class SessionState:
    def __init__(self, services: Services, session: pb.Session, note: notes.SessionNote) -> None:
        self.services = services
        self.session = session
        self.note = note
        self.changed = Wakeup()
        self.queue: deque[pb.Turn] = deque()
        self.running: RunningTurn | None = None
        self.background_stop = ""  # why the work that goes on between turns must end
        self.parent: SessionState | None = None  # while that session waits for this one
        self.delegate: Callable[[Json], Awaitable[tuple[str, bool]]] | None = None  # set by the registry
        self.before_edits: Callable[[Sequence[pb.ToolCall]], Awaitable[None]]  # set by its Checkpoints
        self.log = Log(services.store, session.id, session.last_sequence, masker_for(services, session, note))
        self.log.after_emit, self.log.outbox = services.telemetry.follow(session), services.outbox
        self.items = Items(self.log, self._count_tool_call)
        self.meter = usage.Meter(self.log, services.prices, session.usage)

    @property
    def adapter(self) -> Adapter:
        return self.services.catalog.get(self.session.agent)

    @property
    def turn_id(self) -> str:
        return self.running.turn.id if self.running else ""

    def secrets(self) -> dict[str, str]:
        """Decrypts them, and masks from here on the key of the present agent too."""
        self.log.masker = masker_for(self.services, self.session, self.note)
        return self.services.vault.unseal_secrets(self.note.sealed_secrets)

    def set_secrets(self, secrets: dict[str, str]) -> None:
        try:
            self.keep_masking(set(self.secrets().values()) - set(secrets.values()))
        except FailedPrecondition:  # the former ones cannot be masked now, but they were in the snapshot
            self.note.stale_home = True
        self.note.sealed_secrets = self.services.vault.seal_secrets(secrets)
        self.session.secret_names[:] = sorted(secrets)
        self.secrets()
        self.save_note()

    def keep_masking(self, values: Iterable[str]) -> None:
        """For good, since the agent's memory and its files may hold them."""
        if keep_masked(self.services, self.note, set(values)):
            self.log.masker = masker_for(self.services, self.session, self.note)
            self.save_note()

    def save_note(self) -> None:
        self.log.note(notes.SESSION_NOTE, notes.encode(self.note))

    def publish(self) -> None:
        self.session.usage.CopyFrom(self.meter.session)
        event = self.log.emit(session_updated=self.session)
        event.session_updated.last_sequence = event.sequence
        event.session_updated.update_time.CopyFrom(event.time)

    def announce(self, notice: pb.Notice) -> None:
        self.log.emit(self.turn_id, notice=notice)

    def stop_turn(self, outcome: Outcome) -> None:
        """The first reason given is the one that counts."""
        if self.running and not self.running.stop and not self.running.closing:
            self.running.stop = outcome
            self.changed.notify()

    def check_budgets(self, *, or_reached: bool = False) -> None:
        """Stops the running turn, or else the work that earlier turns left running, if a budget says so."""
        meter = self.meter
        own = [usage.Allowance(self.running.turn.budget, meter.turn)] if self.running else []
        budgets = [("turn", each.budget, each.used) for each in own or meter.allowances.values()]
        for owner, budget, used in (*budgets, ("session", self.session.budget, meter.session)):
            if objection := usage.objection(budget, used, meter.gaps, or_reached=or_reached):
                if self.running:
                    self.stop_turn(failure(pb.TurnError.LIMIT, f"The {owner}'s {objection}"))
                else:
                    self.background_stop = f"The {owner}'s {objection}"
                    self.changed.notify()
                return

    def may_call_model(self) -> bool:
        self.check_budgets(or_reached=True)
        return not (self.running.stop if self.running else self.background_stop)

    def time_budget_deadline(self) -> float:
        left = math.inf
        for budget, used in (
            (self.running.turn.budget if self.running else pb.Budget(), self.meter.turn),
            (self.session.budget, self.meter.session),
        ):
            if budget.HasField("max_working_time"):
                left = min(
                    left, (budget.max_working_time.ToNanoseconds() - used.working_time.ToNanoseconds()) / 1e9
                )
        return anyio.current_time() + left

    def _count_tool_call(self, origin: str) -> None:
        self.meter.count_tool_call(origin)
        self.check_budgets()


def end_turn(state: SessionState, turn: pb.Turn, outcome: Outcome) -> None:
    turn.state, turn.stop_reason = pb.Turn.ENDED, outcome.stop_reason
    turn.end_time.GetCurrentTime()
    if outcome.error:
        turn.error.CopyFrom(outcome.error)
    state.log.emit(turn.id, turn_ended=turn)
