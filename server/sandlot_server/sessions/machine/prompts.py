"""What Sandlot itself says to an agent: always in a `<sandlot-NAME>` block, apart from the user's text."""

import re
from collections.abc import Sequence
from typing import Any

from sandlot import v1 as pb


def block(name: str, text: str) -> str:
    # Quoted text must not be able to end the block.
    return f"<sandlot-{name}>\n{re.sub(r'<(?=/?sandlot-)', '&lt;', text)}\n</sandlot-{name}>"


_REPEAT = "Make this call again, with exactly the same arguments:"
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


def attached_files(paths: Sequence[str]) -> str:
    return block("attachments", "\n".join(["The user attached these files:", *paths])) if paths else ""


def output_request(turn: pb.Turn) -> str:
    request = f"Your last message must be only one {_format(turn)} value, and meet this JSON Schema:"
    return turn.output_schema_json and block("output", f"{request}\n{turn.output_schema_json}")


def output_correction(turn: pb.Turn, mistake: str) -> str:
    request = f"Reply with only the corrected {_format(turn)} value."
    return block("output", f"Your last message was not accepted: {mistake}\n{request}")


def _format(turn: pb.Turn) -> str:
    return "YAML" if turn.output_format == pb.Turn.YAML else "JSON"


def check_feedback(verdict: str, command: str, output: str) -> str:
    introduction = f"Your work is checked with this command, which {verdict}. Find the cause and fix it."
    return block("check", f"{introduction}\n$ {command}\n{output}")


def instructions(text: str) -> str:
    return block("instructions", text or "The repository has no instructions any more.")


def examples(best: Sequence[pb.Example]) -> str:
    shown = [f"Task: {each.prompt}\nAnswer: {each.answer}" for each in best]
    introduction = "These similar tasks were answered well. Follow their manner, and do not carry them out."
    return block("examples", "\n\n".join([introduction, *shown])) if best else ""


def repetition(attempt: int) -> str:
    return block(
        "retry", f"This is attempt {attempt} at the task below. The last broke off before any tool ran."
    )


def continuation(attempt: int, task: str, done: Sequence[str]) -> str:
    introduction = (
        f"This is attempt {attempt} at a task: the last broke off because of a technical failure. What was "
        "done has had its effects, so do not start again. Check the state of any step that did not complete, "
        "and carry on from there."
    )
    return block("retry", "\n\n".join([introduction, f"The task: {task}", "So far:", *done]))


def resumption(task: str, done: Sequence[str], follow_up: str, waiting: Sequence[str]) -> str:
    introduction = (
        "You were stopped in the middle of the task below, and have been started again. Carry on from where "
        "you were. What was done has had its effects, so do not start again. If your own memory says that a "
        "call was interrupted or rejected, go by this record instead. A call that is cancelled here has not "
        "run. One whose outcome is unknown may have run in whole or in part: check before you repeat it."
    )
    last_told = [f"You were last told: {follow_up}"] if follow_up else []
    return block(
        "resume", "\n\n".join([introduction, f"The task: {task}", "So far:", *done, *last_told, *waiting])
    )


def held_answer(call: str, closed: Any) -> str:
    """What became of a request while the agent could not hear of it."""
    if isinstance(closed, pb.PermissionRequest):
        is_allowed = closed.decision in (closed.ALLOW_ONCE, closed.ALLOW_FOR_SESSION)
        if closed.HasField("plan"):
            return (
                "Your plan is approved. Carry it out."
                if is_allowed
                else f"Your plan was not approved. {closed.message}"
            )
        if closed.updated_input_json:
            instead = f"Call {closed.tool_call.name} with exactly this instead: {closed.updated_input_json}"
            return f"The user corrected your call, which has not run. {instead}"
        if is_allowed:
            return f"Approved, and not yet run. {_REPEAT} {call}"
        return f"Denied, so do not make this call again: {call}\n{closed.message}".rstrip()
    return f"A result is ready for you. {_REPEAT} {call}"


def unanswered(call: str) -> str:
    return f"Still waiting for an answer. {_REPEAT} {call}"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
