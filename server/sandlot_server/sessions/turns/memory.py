"""What a turn leaves in the agent's memory, when that is not simply all that happened.

An agent sends its whole history with every call, so one input that the model refuses would fail all later
turns. Its memory therefore goes back to before that turn, and the next prompt tells it the rest as text.
A compaction leaves only its summary. Neither needs anything of an adapter.
"""

from msgspec.structs import replace

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from sandlot_server.agents.features import support
from sandlot_server.models.relay.calls import Call
from sandlot_server.sessions.agent.slot import AgentSlot
from sandlot_server.sessions.machine import notes, prompts
from sandlot_server.sessions.state import COMPLETED, Outcome, SessionState
from sandlot_server.store.contract import Kind


class Memory:
    def __init__(self, state: SessionState, agent: AgentSlot, turn: pb.Turn) -> None:
        self._state = state
        self._agent = agent
        self._turn = turn
        self._before = agent.checkpoints.moment()
        self._refusal: Outcome | None = None  # how the latest prompt ended, if the model refused an input
        self._on_trial: notes.Conversation | None = None  # as text, in place of the agent's own memory

    def begin(self) -> None:
        """Once it is known which agent starts the turn."""
        self._before = self._agent.checkpoints.moment()

    async def missing(self, *, with_this_turn: bool) -> str:
        """The part of the conversation that the agent does not remember, as text for its prompt."""
        state = self._state
        source = state.services.store, state.session.id, state.note.conversation
        if state.note.conversation.needs_handover:
            return await prompts.handover(*source, "" if with_this_turn else self._turn.id)
        return await prompts.untold(*source)

    def answered(self, outcome: Outcome, latest: Call | None) -> None:
        """After each prompt. `latest` is its last model call, if the relay saw one."""
        self._refusal = outcome if _refuses_input(outcome, latest) else None
        conversation = self._state.note.conversation
        if outcome == COMPLETED and (conversation.needs_handover or conversation.untold_turns):
            conversation.needs_handover, conversation.untold_turns = False, ()
            self._state.save_note()

    async def try_as_text(self) -> bool:
        """Gets ready for another attempt, if what the model refused may be older than this turn."""
        state, earlier, refusal = self._state, self._before.conversation, self._refusal
        if not refusal or not earlier.begun or self._on_trial:
            return False
        has_images = any(each.media_type.startswith("image/") for each in self._turn.attachments)
        overflow = refusal.error and refusal.error.kind == pb.TurnError.CONTEXT_OVERFLOW
        suspect = overflow or earlier.untold_turns or (_blames_an_image(refusal) and not has_images)
        if not suspect or any(map(_is_the_models, await self._items())):
            return False
        message = "The model refused the request. It is sent again with the earlier turns as shortened text."
        state.log.notice(self._turn.id, pb.Notice.INFO, message)
        await self._agent.stop()
        # A turn that was cut short can have left an input that no model has accepted yet.
        page = await state.services.store.list_resources(
            state.session.id, Kind.ITEM, limit=100, newest_first=True
        )
        items = [each.latest.item_completed for each in reversed(page)]
        suspects = _unanswered(
            [it for it in items if it.turn_id not in (self._turn.id, *earlier.untold_turns)]
        )
        self._on_trial = replace(earlier.anew(needs_handover=True), left_out=(*earlier.left_out, *suspects))
        self._use(replace(self._on_trial), "")
        return True

    async def settle(self, outcome: Outcome) -> bool:
        """At the turn's end. Returns whether it has replaced the agent's memory, and taken the snapshot."""
        state, turn, earlier = self._state, self._turn, self._before.conversation
        if turn.compact and outcome == COMPLETED and (summary := state.items.last_message):
            state.items.add_whole(turn.id, pb.Item(compaction=pb.Compaction()))
            shorter = replace(state.note.conversation.anew(needs_handover=True), summary_item=summary.id)
            return await self._replace(shorter, "")
        if turn.compact:
            return await self._go_back(replace(earlier, left_out=(*earlier.left_out, turn.id)))
        if not (self._refusal or self._on_trial):
            return False

        items = await self._items()
        answered = any(map(_is_the_models, items))
        if self._on_trial and answered:
            message = "The model refuses the agent's own memory, so it goes on with the conversation as text."
            state.log.notice(turn.id, pb.Notice.CONTEXT_LOST, message)
            if not self._refusal:
                return False
            earlier = self._on_trial
        left_out = earlier.left_out
        if self._refusal:
            message = "The model refused an input of this turn. The agent forgets it, and remembers the rest."
            state.log.notice(turn.id, pb.Notice.INPUT_DROPPED, message)
            if not _blames_an_image(self._refusal):  # a record has no images anyway
                # A first call also had the record of earlier refused turns, which may be the cause.
                left_out += (*_unanswered(items), *(() if answered else earlier.untold_turns))
        untold = *earlier.untold_turns, turn.id
        return await self._go_back(replace(earlier, left_out=left_out, untold_turns=untold))

    async def _go_back(self, earlier: notes.Conversation) -> bool:
        state, before = self._state, self._before
        same_agent = before.settings["agent"] == state.session.agent
        if not earlier.begun:
            return await self._replace(replace(earlier, resume_token=""), "")
        if same_agent and support(state.adapter)[Feature.FORK] == pb.Agent.UNSUPPORTED:
            # It has no snapshots. If its memory is refused, the next turn goes on without it.
            if self._on_trial:
                await self._agent.stop()
            state.note.conversation = earlier
            state.save_note()
            return False
        if same_agent and before.latest_snapshot:
            return await self._replace(earlier, before.latest_snapshot)
        message = "The agent's own memory cannot be taken back. It gets the conversation as text."
        state.log.notice(self._turn.id, pb.Notice.CONTEXT_LOST, message)
        return await self._replace(earlier.anew(needs_handover=True), "")

    async def _replace(self, conversation: notes.Conversation, snapshot_turn: str) -> bool:
        """The memory becomes that turn's snapshot, or empty. A fork from this turn gets the same."""
        state, turn_id = self._state, self._turn.id
        await self._agent.stop()
        name = notes.snapshot_note(snapshot_turn)
        kept = await notes.load(state.services.store, state.session.id, name, notes.Snapshot)
        snapshot = replace(
            kept or notes.Snapshot(state.session.agent, conversation, {}), conversation=conversation
        )
        state.log.note(notes.snapshot_note(turn_id), notes.encode(snapshot))
        self._use(conversation, turn_id)
        return True

    def _use(self, conversation: notes.Conversation, snapshot_turn: str) -> None:
        note = self._state.note
        note.conversation, note.latest_snapshot = conversation, snapshot_turn
        note.stale_home, note.ahead_of_snapshot = True, False
        self._state.save_note()

    async def _items(self) -> list[pb.Item]:
        state = self._state
        await state.log.committed()
        return await prompts.items_of_turn(state.services.store, state.session.id, self._turn.id)


def _refuses_input(outcome: Outcome, latest: Call | None) -> bool:
    error = outcome.error or pb.TurnError()
    if error.kind == pb.TurnError.PROVIDER and not error.retryable:
        return latest is None or latest.status in (200, 400, 415, 422)  # a stream can turn into an error
    return error.kind == pb.TurnError.CONTEXT_OVERFLOW or outcome.stop_reason == pb.Turn.REFUSED


def _blames_an_image(outcome: Outcome) -> bool:
    return bool(outcome.error and "image" in outcome.error.message.lower())


def _is_the_models(item: pb.Item) -> bool:
    said = item.HasField("agent_message") or item.HasField("reasoning")
    return item.HasField("tool_call") or (said and item.status != pb.Item.FAILED)


def _unanswered(items: list[pb.Item]) -> list[str]:
    """The prompts and tool calls that the refused call may have been the first to send."""
    found: list[str] = []
    called = False
    for item in reversed(items):
        if item.HasField("tool_call") or (item.HasField("user_message") and not called):
            found.append(item.id)
            called |= item.HasField("tool_call")
        elif _is_the_models(item):
            break
    return found
