"""What Sandlot itself says to an agent: always in a `<sandlot-NAME>` block, apart from the user's text."""

import re
from collections.abc import Collection

from sandlot import v1 as pb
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


async def handover(store: Store, session_id: str, left_out_turns: Collection[str]) -> str:
    """The latest part of the conversation, for an agent that has no memory of it."""
    entries: list[str] = []
    room, before = HANDOVER_CHARS, 0
    while room > 0 and (
        page := await store.list_resources(session_id, Kind.ITEM, after=before, limit=100, newest_first=True)
    ):
        before = page[-1].first_sequence
        for item in (resource.latest.item_completed for resource in page):
            if room > 0 and item.turn_id not in left_out_turns and (entry := _describe(item)):
                entries.append(entry)
                room -= len(entry)
    if room <= 0:
        entries[-1] = "(Earlier parts are left out.)"
    introduction = "You are continuing a conversation of which you have no memory. This is a record of it:"
    return block("handover", "\n\n".join([introduction, *reversed(entries)])) if entries else ""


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


async def record_of_turn(store: Store, session_id: str, turn_id: str) -> list[str]:
    """Its prompt, and then the latest part of what was said and done."""
    entries: list[str] = []
    after = 0
    while page := await store.list_resources(session_id, Kind.ITEM, after=after, limit=100, turn_id=turn_id):
        after = page[-1].first_sequence
        entries += filter(None, (_describe(resource.latest.item_completed) for resource in page))
        while sum(map(len, entries)) > HANDOVER_CHARS:
            entries[1:3] = ["(Earlier steps are left out.)"]
    return entries


def _describe(item: pb.Item) -> str:
    if item.parent_item_id:
        return ""
    match item.WhichOneof("kind"):
        case "user_message" if not item.user_message.generated:
            return f"User: {shorten(item.user_message.text, _ENTRY_CHARS)}"
        case "agent_message":
            return f"Assistant: {shorten(item.agent_message.text, _ENTRY_CHARS)}"
        case "tool_call":
            call, status = item.tool_call, pb.Item.Status.Name(item.status).lower()
            what = call.command.line or call.title or call.name
            return f"Tool call ({status}): {shorten(what, 500)}\n{shorten(call.output, 500)}".rstrip()
    return ""


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
