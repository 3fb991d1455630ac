"""Chooses the reply to a request from the request alone, so retries, resumes and forks need no state."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from sandlot_server.models.scripted import tools
from sandlot_server.models.scripted.conversation import (
    Block,
    Call,
    Conversation,
    Failure,
    Hang,
    Image,
    SystemText,
    Text,
    Thought,
    UserText,
    in_pieces,
)
from sandlot_server.models.scripted.directives import SYNTAX, BadDirective, Directive, Script, usage
from sandlot_server.models.scripted.prompts import Prompt, attempt_number, find_prompts

HELP = (
    "This is Sandlot's scripted model. It follows directives in the prompt, one a line: "
    f"{', '.join(map(usage, SYNTAX))}."
)

Step = Directive | Call


def reply_to(conversation: Conversation, script: Script) -> list[Block]:
    """Raises Failure if the reply is an HTTP error."""
    prompts = find_prompts(conversation.entries) or [Prompt("")]
    latest = max((at for at, prompt in enumerate(prompts) if prompt.typed), default=0)
    try:
        directives = script.directives_for(prompts[latest].typed) or [_say(HELP)]
    except BadDirective as error:
        raise Failure(400, f"The scripted model cannot follow this prompt: {error}") from None

    stages = _stages(directives, conversation)
    follow_ups = len(prompts) - 1 - latest
    if follow_ups < len(stages):
        steps = stages[follow_ups]
    else:
        steps = [step for step in stages[-1] if not isinstance(step, Call)]

    blocks: list[Block] = []
    for step in _due(steps, len(prompts[-1].results)):
        if isinstance(step, Call):
            blocks.append(step)
        elif step.verb == "FLAKY":
            if attempt_number(prompts[latest:]) <= int(step.arguments[0]):
                raise Failure(int(step.arguments[1]), f"Scripted failure {step.arguments[1]}")
        elif step.verb == "THINK":
            blocks.append(Thought(in_pieces(step.arguments[0])))
        elif blocks and isinstance(blocks[-1], Text):
            blocks[-1] = Text(chain(blocks[-1].deltas, "\n", _speak(step, conversation, prompts)))
        else:
            blocks.append(Text(_speak(step, conversation, prompts)))
    if not blocks or isinstance(blocks[-1], Thought):
        blocks.append(Text(["Done."]))
    return blocks


def _stages(directives: Sequence[Directive], conversation: Conversation) -> list[list[Step]]:
    """The steps that answer the prompt, then those for each follow-up."""
    stages: list[list[Step]] = [[]]
    for directive in directives:
        if directive.verb == "NEXT":
            stages.append([])
        elif directive.verb not in tools.TOOL_VERBS:
            stages[-1].append(directive)
        elif calls := tools.calls_for(directive, conversation):
            stages[-1] += calls
        elif directive.verb == "PLAN":
            stages[-1].append(_say(tools.plan_as_text(directive.arguments[0], conversation)))
            stages.append([])  # the verdict on the plan comes as a follow-up
        else:
            stages[-1].append(_say(f"NO_TOOL {directive.verb}"))
    return stages


def _due(steps: list[Step], results: int) -> list[Step]:
    """The steps after the calls that have their results, up to and including the next call."""
    replies: list[list[Step]] = [[]]
    for step in steps:
        replies[-1].append(step)
        if isinstance(step, Call):
            replies.append([])
    due = replies[min(results, len(replies) - 1)]
    return due or ([Directive("RESULT")] if results else [])


def _speak(directive: Directive, conversation: Conversation, prompts: list[Prompt]) -> Iterable[str]:
    entries = conversation.entries
    match directive.verb, *directive.arguments:
        case "FAIL", status, message:
            raise Failure(int(status), message or f"Scripted failure {status}")
        case "FLOOD", count:
            return (f"{number} " for number in range(int(count)))
        case ("HANG",):
            return _hang()
        case ("RESULT",):
            text = "RESULT " + "".join(prompts[-1].results[-1:])
        case ("RECALL",):
            earlier = [text for prompt in prompts[:-1] for text in (*prompt.quoted, prompt.typed) if text]
            text = " | ".join(earlier + prompts[-1].quoted)
        case ("SYSTEM",):
            text = "\n".join(entry.text for entry in entries if isinstance(entry, SystemText))
        case ("CONTEXT",):
            told = [entry.text for entry in entries if isinstance(entry, SystemText | UserText)]
            text = "\n".join([*told, *(tool.description for tool in conversation.tools)])
        case ("TOOLS",):
            text = " ".join(tools.tool_names(conversation))
        case ("MODEL",):
            text = conversation.model + (f" effort={conversation.effort}" if conversation.effort else "")
        case ("IMAGES",):
            text = ", ".join(f"{it.media_type} {it.size}" for it in entries if isinstance(it, Image))
        case _:
            text = directive.arguments[0]
    return in_pieces(text or "NOTHING")


def _hang() -> Iterator[str]:
    yield "Hanging"
    raise Hang


def _say(text: str) -> Directive:
    return Directive("SAY", (text,))
