"""Chooses the reply from the request and how often it has come, so resumes and forks need no state."""

from collections.abc import Iterable, Sequence
from itertools import chain

from sandlot_server.models.scripted import faults, tools
from sandlot_server.models.scripted.arrivals import Arrivals
from sandlot_server.models.scripted.conversation import (
    Call,
    Conversation,
    Failure,
    Image,
    Reply,
    SystemText,
    Text,
    Thought,
    Usage,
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


def reply_to(conversation: Conversation, script: Script, arrivals: Arrivals) -> Reply:
    """Raises Failure or Refusal if the reply is an HTTP error, and Interruption if there is none at all."""
    prompts = find_prompts(conversation.entries) or [Prompt("")]
    latest = max((at for at, prompt in enumerate(prompts) if prompt.typed), default=0)
    try:
        directives = script.directives_for(prompts[latest].typed) or [_say(HELP)]
    except BadDirective as error:
        raise Failure(400, f"The scripted model cannot follow this prompt: {error}") from None
    faults.check_input(conversation)

    if prompts[-1].resumed and Directive("WAVER") in directives:  # a real model may not repeat itself exactly
        directives = [
            Directive("RUN", (f"{it.arguments[0]} && true",)) if it.verb == "RUN" else it for it in directives
        ]
    stages = _stages(directives, conversation)
    follow_ups = len(prompts) - 1 - latest
    if follow_ups < len(stages):
        steps = stages[follow_ups]
    else:
        steps = [step for step in stages[-1] if not isinstance(step, Call)]

    results = len(prompts[-1].results)
    if prompts[-1].resumed:
        results = max(
            0, results - sum(isinstance(step, Call) for stage in stages[:follow_ups] for step in stage)
        )
    # Without the tools, an agent's side call for a title would count as the same call.
    reply = Reply(call=hash((prompts[latest].typed, results, *(it.name for it in conversation.tools))))
    arrival = arrivals.add(reply.call)
    earlier, due = _split(steps, results)
    if correction := prompts[-1].correction:
        due = [
            tools.corrected(step, correction, conversation) if isinstance(step, Call) else step
            for step in due
        ]
    for step in earlier + due:
        if isinstance(step, Directive) and step.verb == "USAGE":
            reply.usage = Usage(*map(int, step.arguments)) if step.arguments[0] else None
    for step in due:
        if isinstance(step, Call):
            reply.blocks.append(step)
        elif step.verb in faults.CALL_VERBS:
            faults.check_call(step, arrival, attempt_number(prompts[latest:]))
        elif step.verb in faults.STREAM_VERBS:
            if faults.interrupts(step, arrival):
                _add_text(reply, faults.interruption(step), "\n" if step.verb == "HANG" else "")
        elif step.verb == "MAX_TOKENS":
            reply.at_output_limit = True
            break
        elif step.verb == "SLOW":
            reply.delay = float(step.arguments[0])
        elif step.verb == "THINK":
            reply.blocks.append(Thought(in_pieces(step.arguments[0])))
        elif step.verb == "CALLS":
            _add_text(reply, [f"CALLS {arrival.number}"])
        elif step.verb not in ("USAGE", "WAVER", *faults.LASTING_VERBS):
            _add_text(reply, _speak(step, conversation, prompts))
    if not reply.blocks or (isinstance(reply.blocks[-1], Thought) and not reply.at_output_limit):
        reply.blocks.append(Text(["Done."]))
    return reply


def _add_text(reply: Reply, deltas: Iterable[str], separator: str = "\n") -> None:
    if reply.blocks and isinstance(last := reply.blocks[-1], Text):
        reply.blocks[-1] = Text(chain(last.deltas, separator, deltas))
    else:
        reply.blocks.append(Text(deltas))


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


def _split(steps: list[Step], results: int) -> tuple[list[Step], list[Step]]:
    """The steps up to the last call that has its result, and those from there up to the next call."""
    replies: list[list[Step]] = [[]]
    for step in steps:
        replies[-1].append(step)
        if isinstance(step, Call):
            replies.append([])
    at = min(results, len(replies) - 1)
    return list(chain(*replies[:at])), replies[at] or ([Directive("RESULT")] if results else [])


def _speak(directive: Directive, conversation: Conversation, prompts: list[Prompt]) -> Iterable[str]:
    entries = conversation.entries
    match directive.verb, *directive.arguments:
        case "FLOOD", count:
            return (f"{number} " for number in range(int(count)))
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


def _say(text: str) -> Directive:
    return Directive("SAY", (text,))
