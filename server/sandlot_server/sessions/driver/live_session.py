"""A session in memory: its machine, its log, and the one way to give the machine an input."""

import random
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter
from sandlot_server.concurrency import Wakeup
from sandlot_server.errors import SandlotError
from sandlot_server.policy.own_tools import is_own_tool
from sandlot_server.sessions.driver import secrets
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.items import Items, OpenItem
from sandlot_server.sessions.log.session_events import SessionEvents
from sandlot_server.sessions.log.writer import Log
from sandlot_server.sessions.machine import effects, inputs, notes, step, storage
from sandlot_server.sessions.machine.state import State, Tool
from sandlot_server.sessions.machine.transition import Now
from sandlot_server.store.contract import DRAFT_PREFIX, Amounts, Batch, Spend

_MAX_MODEL_CHARS = 256


class LiveSession(ABC):
    def __init__(self, services: Services, state: State) -> None:
        session = state.session
        self.services = services
        self.state = state  # anyone may read it, and only a step changes it
        self.id = session.id
        self.closed = False  # it takes no more inputs
        self.parent: LiveSession | None = None  # while that session waits for this one's task
        self.children: dict[str, LiveSession] = {}
        self.waiters: dict[str, Callable[[Any], None]] = {}  # for a Reply, by its id
        masker = secrets.masker_for(services, session, state.note)
        self.log = Log(services.store, session.id, session.last_sequence, masker)
        self.log.after_emit, self.log.outbox = services.telemetry.follow(session), services.outbox
        self.log.before_commit = self._add_state
        self.items = Items(self.log, self._tool_called)
        self._session_events = SessionEvents(self.log)
        self._effects: deque[effects.Signal | effects.Job] = deque()
        self._is_stored = True
        self.wake_ns = step.wake_ns(state)  # as it is stored
        self._failure: Exception | None = None
        self._stepped = Wakeup()

    @abstractmethod
    def _perform(self, effect: effects.Signal | effects.Job) -> None: ...

    @abstractmethod
    def start_task(self, work: Callable[[], Awaitable[object]]) -> None:
        """One that ends with the session."""

    @abstractmethod
    async def before_edits(self, calls: list[pb.ToolCall]) -> None:
        """The agent is about to hear that these are allowed."""

    @property
    def adapter(self) -> Adapter:
        return self.services.catalog.get(self.state.session.agent)

    @property
    def is_warm(self) -> bool:
        """It waits for a session to take it over."""
        return self.state.session.started_warm and self.id.startswith(DRAFT_PREFIX)

    def become(self, session: pb.Session, fingerprint: bytes, notices: Iterable[pb.Notice]) -> None:
        """For a warm one, whose log is committed. `notices` are those of its start."""
        self.id = session.id
        self.log.begin_anew(session.id)
        self.submit(inputs.Adopt(session, fingerprint))
        self.log.after_emit = self.services.telemetry.follow(self.state.session)
        for notice in notices:
            self.announce(notice)

    def submit(self, given: inputs.Input) -> list[pb.Event]:
        """Makes one step, and returns its events as they will be stored. Raises if a command is refused."""
        now, transition = Now(time.time_ns(), anyio.current_time(), random.getrandbits(64)), None
        try:
            transition = step.step(self.state, given, now, self.services.machine_config)
            self._is_stored = False
            events = [event for write in transition.writes if (event := self._write(write))]
            if transition.must_store:
                self.log.commit_soon()
            self._perform_in_order(transition.effects)
        except Exception as error:
            if transition or not isinstance(error, SandlotError):  # the state may be half changed
                self._failure = self._failure or error
            raise
        finally:
            self._stepped.notify()
        return events

    async def ask(self, reply_id: str, given: inputs.Input) -> Any:
        """Returns the Reply's value once it is stored. A caller that leaves withdraws its question."""
        values: list[Any] = []
        self.waiters[reply_id] = values.append
        try:
            self.submit(given)
            await self.until(lambda: values)
        finally:
            if self.waiters.pop(reply_id, None):
                self.submit(inputs.Withdrawn(reply_id))
        await self.log.committed()
        return values[0] if values else None

    def notice(self, kind: pb.Notice.Kind.ValueType, message: str) -> None:
        self.announce(pb.Notice(kind=kind, message=message))

    def announce(self, notice: pb.Notice) -> None:
        self.log.emit(self.state.turn_id, notice=notice)

    def secrets(self) -> dict[str, str]:
        """Decrypts them, and masks from here on the key of the present agent too."""
        self.log.masker = secrets.masker_for(self.services, self.state.session, self.state.note)
        return self.services.vault.unseal_secrets(self.state.note.sealed_secrets)

    def keep_masking(self, values: Iterable[str], new_secrets: dict[str, str] | None = None) -> None:
        """For good, since the agent's memory and its files may hold them."""
        if change := secrets.changed(self.services, self.state.note, set(values), new_secrets):
            self.submit(change)
            self.log.masker = secrets.masker_for(self.services, self.state.session, self.state.note)

    async def until(self, condition: Callable[[], object]) -> None:
        await self._stepped.until(lambda: self.closed or condition())

    def _tool_called(self, entry: OpenItem) -> None:
        call, adapter = entry.item.tool_call, self.adapter
        # An agent that is not known to keep its word may run a call without asking.
        will_ask = is_own_tool(self.state.session, call) or (
            adapter.verified and call.category in adapter.asks_about
        )
        tool = Tool.SUBAGENT if call.category == call.SUBAGENT else Tool.NOT_RUN if will_ask else Tool.RUNNING
        self.submit(inputs.ToolCalled(entry.origin, entry.item.id, tool))

    def _write(self, write: effects.Write) -> pb.Event | None:
        match write:
            case effects.Emit(event):
                return self.log.add(event)
            case effects.EmitSession(only_state):
                self._session_events.emit(self.state.session, only_state=only_state)
            case effects.EmitRewind(rewind, note):
                note.sequence = self.log.emit(session_rewound=rewind).sequence
                self.log.note(notes.rewind_note(rewind.id), notes.encode(note))
            case effects.Note(name, value):
                self.log.note(name, value)
            case effects.Spend(used, model, unpriced):
                tokens = used.input_tokens, used.cached_input_tokens, used.output_tokens, unpriced
                amounts = Amounts(*tokens, used.tool_calls, used.working_time.ToNanoseconds(), used.cost_usd)
                session, model = self.state.session, self.log.masker.text(model)[:_MAX_MODEL_CHARS]
                self.log.spend(
                    Spend(
                        time.time_ns(),
                        self.state.meter.payer,
                        session.agent,
                        model,
                        dict(session.labels),
                        amounts,
                    )
                )
            case effects.CloseItems(turn_id, stop_reason, going_on):
                self.items.close_turn(turn_id, stop_reason, going_on)
            case effects.CloseAllItems(stop_reason, keep, unknown, denied):
                self.items.close_all(stop_reason, keep, unknown, denied)
        return None

    def _perform_in_order(self, new: list[effects.Signal | effects.Job]) -> None:
        """A signal can lead to a further step, whose effects then wait for those that came first."""
        is_nested = bool(self._effects)
        self._effects += new
        while self._effects and not (is_nested or self.closed):
            self._perform(self._effects[0])
            self._effects.popleft()

    def _add_state(self, batch: Batch) -> None:
        if self._failure:
            raise self._failure
        if not self._is_stored:
            # Sealed, since it holds text that the log has only masked.
            batch.notes[notes.STATE_NOTE] = self.services.vault.seal(storage.encode(self.state))
            if (wake_ns := step.wake_ns(self.state)) != self.wake_ns:
                batch.set_wake_time(wake_ns)
            self._is_stored, self.wake_ns = True, wake_ns
