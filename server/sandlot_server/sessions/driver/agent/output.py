"""The core's side of `agents.contract.Output`: what a translator says, applied under the session's rules."""

from collections.abc import Callable, Collection, Sequence
from weakref import WeakSet

import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json, Translator
from sandlot_server.sessions.driver.agent.model_calls import ModelCalls, knows_prices, outcome_after
from sandlot_server.sessions.log.items import OpenItem
from sandlot_server.sessions.machine import usage as metering
from sandlot_server.sessions.permissions.requests import ALLOWING, Requests
from sandlot_server.sessions.permissions.unasked import check_unasked
from sandlot_server.sessions.state import COMPLETED, Outcome, SessionState


class AgentOutput:
    def __init__(
        self,
        state: SessionState,
        requests: Requests,
        send: Callable[[Json], None],
        tell: Callable[[Callable[[Translator], None]], None],
        stop: Callable[[pb.TurnError | None], None],
    ) -> None:
        self.is_ready = False
        self.has_finished_a_prompt = False
        self.resume_refusal: str | None = None
        self.models: Sequence[pb.Model] | None = None
        self.message: Json | None = None  # the one being translated
        self.calls = ModelCalls(state)
        self.allowed_edits: list[pb.ToolCall] = []  # of which the agent is about to be told
        self._state = state
        self._items = state.items
        self._requests = requests
        self._send = send
        self._tell = tell
        self._stop = stop
        self._asked_about = WeakSet[OpenItem]()

    def send(self, message: Json) -> None:
        self._send(message)

    def ready(self) -> None:
        self.is_ready = True
        self._state.changed.notify()

    def remember(self, resume_token: str) -> None:
        conversation = self._state.note.conversation
        if isinstance(resume_token, str) and conversation.resume_token != resume_token:
            conversation.resume_token = resume_token
            self._state.save_note()

    def forget(self, reason: str) -> None:
        self.resume_refusal = reason
        self._stop(pb.TurnError(kind=pb.TurnError.START_FAILED, message=reason))

    def fail(self, error: pb.TurnError) -> None:
        self._stop(error)

    def put_item(self, key: str, item: pb.Item, parent: str = "") -> None:
        self._items.put(key, item, parent)

    def append(self, key: str, text: str) -> None:
        self._items.append(key, text)

    def complete_item(self, key: str, item: pb.Item | None = None, parent: str = "") -> None:
        entry, is_late = self._items.get(key), self._items.is_spent(key)
        if entry and self._requests.is_waiting:
            self._requests.cancel(lambda pending: pending.item is entry, reply=True)
        if item and self._state.running and self._state.running.stop and _was_cut_short(item):
            item = pb.Item(tool_call=item.tool_call, status=pb.Item.CANCELLED)
        if item and entry and (correction := self._requests.corrections.get(entry)):
            item = _corrected(item, *correction)
        self._items.complete(key, item, parent)
        ended = item if item and item.HasField("tool_call") else entry and entry.item
        if ended and ended.HasField("tool_call") and entry not in self._asked_about and not is_late:
            check_unasked(self._state, self._requests.examiner, ended, lambda: self._stop(None))

    def ask_permission(self, key: str, item_key: str, call: pb.ToolCall) -> None:
        if self._items.is_spent(item_key):  # the agent must get an answer all the same
            item_key = f"{item_key}/{key}"
        item = self._items.get(item_key) or self._items.put(item_key, pb.Item(tool_call=call))
        if item is None:
            self._tell(lambda translator: translator.resolve(key, False, "The turn is over."))
            return
        self._asked_about.add(item)
        if (allowance := self._state.meter.allowances.get(item.origin)) and (
            bound := metering.passed(allowance.budget, allowance.used)
        ):
            self._deny_in_background(key, item, f"The budget of turn {item.origin} is spent: {bound}.")
        elif self._state.background_stop:
            self._deny_in_background(key, item, self._state.background_stop)
        else:
            self._requests.ask_permission(key, item, call, self._resolver(key))

    def propose_plan(self, key: str, item_key: str, plan: str) -> None:
        item = self._items.get(item_key)
        self._requests.propose_plan(key, item.item.id if item else "", plan, self._resolver(key))

    def ask_question(self, key: str, item_key: str, parts: Sequence[pb.Question.Part]) -> None:
        def reply(question: pb.Question) -> None:
            self._tell(lambda translator: translator.answer(key, list(question.answers) or None))

        self._requests.ask_question(key, self._items.get(item_key), parts, reply)

    def withdraw(self, key: str) -> None:
        self._requests.cancel(lambda pending: pending.key == key, reply=False)

    def add_usage(self, usage: pb.Usage, model: str) -> None:
        if (counted := self._not_counted_by_relay(usage, model)) is not None:
            self._state.meter.add(counted, model)
            self._state.check_budgets()

    def settle_usage(self, usage: pb.Usage, model: str) -> None:
        if (counted := self._not_counted_by_relay(usage, model)) is not None:
            self._state.meter.settle(counted, model)
            self._state.check_budgets()

    def _not_counted_by_relay(self, usage: pb.Usage, model: str) -> pb.Usage | None:
        if not self._state.session.endpoint:
            return usage
        return self._state.meter.left_by_relay(usage, model) if knows_prices(self._state.adapter) else None

    def offer_models(self, models: Sequence[pb.Model]) -> None:
        self.models = list(models)
        self._state.changed.notify()

    def notice(self, kind: pb.Notice.Kind.ValueType, message: str) -> None:
        self._state.log.notice(self._state.turn_id, kind, message)

    def unmapped(self, reason: str) -> None:
        text = msgspec.json.encode(self.message).decode() if self.message is not None else ""
        self._state.log.emit(self._state.turn_id, unmapped=pb.Unmapped(reason=reason, text=text))

    def finish(
        self,
        stop_reason: pb.Turn.StopReason.ValueType,
        error: pb.TurnError | None = None,
        detached: Collection[str] = (),
    ) -> None:
        running = self._state.running
        if running is None or not running.prompting:
            return
        if error is None and stop_reason == pb.Turn.FAILED:
            error = pb.TurnError(
                kind=pb.TurnError.AGENT_ERROR, message="The agent failed, and did not say why."
            )
        elif error is None and stop_reason == pb.Turn.LIMIT_REACHED:
            error = pb.TurnError(kind=pb.TurnError.LIMIT, message="The agent or its model reached a limit.")
        running.prompting, self.has_finished_a_prompt = False, True
        running.answer = outcome_after(Outcome(stop_reason, error), self.calls.latest, self._state.adapter)
        meter = self._state.meter
        reported = meter.turn.HasField("input_tokens") or meter.turn.HasField("cost_usd")
        if running.answer == COMPLETED and not (reported or self._state.session.endpoint):
            meter.gaps.unreported = f"the agent {self._state.session.agent}"
        self._state.check_budgets()
        # At once, since the very next message may be the agent's own work outside the turn.
        turn_id, going_on = running.turn.id, self._items.with_descendants(detached)
        self._requests.cancel(
            lambda pending: pending.resource.turn_id == turn_id and pending.item not in going_on, reply=True
        )
        self._items.settle(turn_id, (running.stop or running.answer).stop_reason, going_on)
        self._state.changed.notify()

    def _deny_in_background(self, key: str, item: OpenItem, reason: str) -> None:
        item.denied = True
        self._state.log.notice("", pb.Notice.WARNING, f"A tool call in the background is denied. {reason}")
        self._tell(lambda translator: translator.resolve(key, False, reason))

    def _resolver(self, key: str) -> Callable[[pb.PermissionRequest], None]:
        def reply(request: pb.PermissionRequest) -> None:
            allowed = request.decision in ALLOWING
            if allowed and request.tool_call.category == pb.ToolCall.EDIT:
                self.allowed_edits.append(request.tool_call)
            message = request.message or ("" if allowed else "The user did not allow this.")
            self._tell(lambda translator: translator.resolve(key, allowed, message))

        return reply


def _corrected(item: pb.Item, stated: list[pb.FileChange], shown: list[pb.FileChange]) -> pb.Item:
    """An agent that was wrong about a file in its request may say the same again at the end."""
    if list(item.tool_call.file_changes) != stated:
        return item
    corrected = pb.Item(tool_call=item.tool_call, status=item.status)
    del corrected.tool_call.file_changes[:]
    corrected.tool_call.file_changes.extend(shown)
    return corrected


def _was_cut_short(item: pb.Item) -> bool:
    """Agents pass off a command that their own interrupt killed as a failure, or as a success."""
    command = item.tool_call.command
    return item.tool_call.HasField("command") and (
        item.status == item.FAILED or not command.HasField("exit_code")
    )
