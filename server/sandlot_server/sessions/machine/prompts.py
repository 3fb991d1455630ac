"""What Sandlot itself says to an agent: always in a `<sandlot-NAME>` block, apart from the user's text."""

import re
from collections.abc import Collection

from sandlot import v1 as pb
from sandlot_server.sessions.machine.notes import Conversation
from sandlot_server.store.contract import Kind, Store

HANDOVER_CHARS = 40_000
_ENTRY_CHARS = 4_000


def block(name: str, text: str) -> str:
    # Quoted text must not be able to end the block.
    return f"<sandlot-{name}>\n{re.sub(r'<(?=/?sandlot-)', '&lt;', text)}\n</sandlot-{name}>"


PLAN_MODE = block(
    "plan",
    "You are in plan mode. Investigate as you need, but change nothing. End with your plan as your last "
    "message; you will be told when it is approved.",
)
PLAN_APPROVED = block("plan", "The plan is approved, and plan mode is over. Carry the plan out now.")
COMPACT = block(
    "compact",
    "Your context is about to be replaced by your reply to this message, so call no tool, and reply with "
    "only a summary of the whole conversation. Keep what the user asked for and ruled out, what was found, "
    "decided and changed, with exact names and paths, and what is left to do.",
)


def plan_feedback(message: str) -> str:
    return block("plan", f"The plan was not approved. Change nothing yet, and revise it:\n{message}")


def attached_files(paths: list[str]) -> str:
    return block("attachments", "The user attached these files:\n" + "\n".join(paths))


def output_request(schema_json: str) -> str:
    return block(
        "output",
        f"Your last message must be only one JSON value, and meet this JSON Schema:\n{schema_json}",
    )


def output_correction(mistake: str) -> str:
    return block(
        "output", f"Your last message was not accepted: {mistake}\nReply with only the corrected JSON value."
    )


async def handover(store: Store, session_id: str, conversation: Conversation, this_turn: str) -> str:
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


async def untold(store: Store, session_id: str, conversation: Conversation) -> str:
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


def repetition(attempt: int) -> str:
    return block(
        "retry", f"This is attempt {attempt} at the task below. The last broke off before any tool ran."
    )


def continuation(attempt: int, task: str, done: list[str]) -> str:
    introduction = (
        f"This is attempt {attempt} at a task: the last broke off because of a technical failure. What was "
        "done has had its effects, so do not start again. Check the state of any step that did not complete, "
        "and carry on from there."
    )
    return block("retry", "\n\n".join([introduction, f"The task: {task}", "So far:", *done]))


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
        case "user_message" if not item.user_message.generated and item.id not in left_out:
            return f"User: {shorten(item.user_message.text, _ENTRY_CHARS)}"
        case "agent_message":
            return f"Assistant: {shorten(item.agent_message.text, _ENTRY_CHARS)}"
        case "tool_call":
            call, status = item.tool_call, pb.Item.Status.Name(item.status).lower()
            what = call.command.line or call.title or call.name
            output = "(Its output is left out.)" if item.id in left_out else shorten(call.output, 500)
            return f"Tool call ({status}): {shorten(what, 500)}\n{output}".rstrip()
    return ""


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
