"""A conversation as text, for an agent that does not remember it."""

from collections.abc import Collection

from sandlot import v1 as pb
from sandlot_server.policy.own_tools import DELEGATE
from sandlot_server.sessions.machine.notes import Conversation
from sandlot_server.sessions.machine.prompts import block, shorten
from sandlot_server.store.contract import Kind, Store

HANDOVER_CHARS = 40_000
_ENTRY_CHARS = 4_000


async def unremembered(store: Store, session_id: str, conversation: Conversation, without_turn: str) -> str:
    if conversation.needs_handover:
        return await _handover(store, session_id, conversation, without_turn)
    return await _untold(store, session_id, conversation)


async def recent(store: Store, session_id: str) -> list[pb.Item]:
    page = await store.list_resources(session_id, Kind.ITEM, limit=100, newest_first=True)
    return [each.latest.item_completed for each in reversed(page)]


async def last_message(store: Store, session_id: str, turn_id: str) -> pb.Item | None:
    items = await items_of_turn(store, session_id, turn_id)
    return next((item for item in reversed(items) if item.agent_message.text), None)


async def _handover(store: Store, session_id: str, conversation: Conversation, this_turn: str) -> str:
    """The latest part of the conversation, for an agent that has no memory of it."""
    left_out = {*conversation.forgotten_turns, *conversation.left_out, this_turn}
    entries: list[str] = []
    summary = pb.Item()
    start = before = 0
    if found := await store.get_resource(session_id, Kind.ITEM, conversation.summary_item):
        summary, start = found.latest.item_completed, found.first_sequence
    room = HANDOVER_CHARS
    while room > 0 and (
        page := await store.list_resources(session_id, Kind.ITEM, after=before, limit=100, newest_first=True)
    ):
        before = page[-1].first_sequence
        for item in (each.latest.item_completed for each in page if each.first_sequence > start):
            if room > 0 and (entry := _describe(item, left_out)):
                entries.append(entry)
                room -= len(entry)
        if before <= start:
            break
    if room <= 0:
        entries[-1] = "(Earlier parts are left out.)"
    if found:
        entries.append(f"Summary of how it began:\n{shorten(summary.agent_message.text, HANDOVER_CHARS)}")
    introduction = "You are continuing a conversation of which you have no memory. This is a record of it:"
    return block("handover", "\n\n".join([introduction, *reversed(entries)])) if entries else ""


async def _untold(store: Store, session_id: str, conversation: Conversation) -> str:
    """The turns that were taken out of the agent's memory, without what the model refused."""
    entries = [
        entry
        for turn_id in conversation.untold_turns
        for entry in await record_of_turn(store, session_id, turn_id, conversation.left_out)
    ]
    introduction = (
        "The conversation went on after what you remember, until a request to you was rejected. This is a "
        "record of that part, without images or the input that may have been the cause. What was done has "
        "had its effects."
    )
    return (
        block("handover", shorten("\n\n".join([introduction, *entries]), HANDOVER_CHARS)) if entries else ""
    )


async def record_of_turn(
    store: Store, session_id: str, turn_id: str, left_out: Collection[str] = ()
) -> list[str]:
    """Its prompt, and then the latest part of what was said and done."""
    entries = [
        it for item in await items_of_turn(store, session_id, turn_id) if (it := _describe(item, left_out))
    ]
    while sum(map(len, entries)) > HANDOVER_CHARS:
        entries[1:3] = ["(Earlier steps are left out.)"]
    return entries


async def items_of_turn(store: Store, session_id: str, turn_id: str) -> list[pb.Item]:
    """Those that are complete, and are not a sub-agent's."""
    items: list[pb.Item] = []
    after = 0
    while page := await store.list_resources(session_id, Kind.ITEM, after=after, limit=100, turn_id=turn_id):
        after = page[-1].first_sequence
        items += (each.latest.item_completed for each in page)
    return [item for item in items if item.id and not item.parent_item_id]


def _describe(item: pb.Item, left_out: Collection[str]) -> str:
    """`left_out` has ids of turns and of items. Of a tool call that it names, only the output is left out."""
    if item.parent_item_id or item.turn_id in left_out:
        return ""
    match item.WhichOneof("kind"):
        case "user_message" if item.status == item.COMPLETED and not (
            item.user_message.generated or item.id in left_out
        ):
            return f"User: {shorten(item.user_message.text, _ENTRY_CHARS)}"
        case "agent_message":
            return f"Assistant: {shorten(item.agent_message.text, _ENTRY_CHARS)}"
        case "tool_call":
            call, status = item.tool_call, pb.Item.Status.Name(item.status).lower()
            status = "outcome unknown" if item.outcome_unknown else status
            what = call.command.line or call.title or call.name
            output = "(Its output is left out.)" if item.id in left_out else shorten(call.output, 500)
            kind = "Delegated task" if call.name == DELEGATE else "Tool call"
            return f"{kind} ({status}): {shorten(what, 500)}\n{output}".rstrip()
    return ""
