"""Tells what a person typed from the text that agents and Sandlot put around it."""

import re
from dataclasses import dataclass, field

from sandlot_server.models.scripted.conversation import Entry, Image, SystemText, ToolResult, UserText

# Agents send these in the user's name: as elements anywhere in a text, or as whole texts.
_AGENT_ELEMENTS = re.compile(
    r"<(/?)(system-reminder|environment_context|user_instructions|turn_aborted|skill|subagent_notification"
    r"|task-notification|session_context|hook_context|local-command-[a-z]+|command-(?:name|message|args))>"
)
_AGENT_TEXTS = (
    "[Request interrupted by user",
    "[Image: source:",
    "# AGENTS.md instructions",
    "Base directory for this skill:",
    "Attached image(s) from tool result",
    "Continue from where you left off.",
    "System: Please continue.",
)
# A request for a summary quotes old prompts, whose directives must not fire again.
_QUOTING_ELEMENTS = re.compile(r"<(/?)(sandlot-[\w-]+|conversation)(?: [^<>\n]*)?>")
_ATTEMPT = re.compile(r"<sandlot-retry>\s*This is attempt ([0-9]{1,4})")
# How Claude Code passes on what is sent while a tool runs.
_STEERING = re.compile(
    r"The user sent (?:a new|the following) message[^\n]{0,80}:\n(.*?)"
    r"(?:\n\nIMPORTANT:|\n\nThis is how|\n\nPlease address|</system-reminder>|\Z)",
    re.DOTALL,
)


_RESUME = re.compile(r"<sandlot-resume>.*?The task: (.*?)\n\nSo far:(.*)</sandlot-resume>", re.DOTALL)
_ENDED_CALL = re.compile(r"(?m)^Tool call \((?:completed|failed|denied|outcome unknown)\): .*\n?((?:.+\n?)*)")
_CORRECTION = re.compile(r"The user corrected your call[^\n]*? with exactly this instead: (\{.*\})")


@dataclass
class Prompt:
    typed: str  # empty for a follow-up that Sandlot wrote
    quoted: list[str] = field(default_factory=list)  # the elements that Sandlot put around it
    results: list[str] = field(default_factory=list)  # of the tool calls made since
    resumed: bool = False  # then the results are those of the whole turn
    correction: str = ""  # the arguments with which the next call is to be made


def find_prompts(entries: list[Entry]) -> list[Prompt]:
    prompts: list[Prompt] = []
    for entry in entries:
        texts: list[str] = []
        match entry:
            case Image():
                continue
            case SystemText(text):
                notes = [text]
            case ToolResult(text):
                output, notes = _cut_out(_AGENT_ELEMENTS, text)
                if prompts:
                    prompts[-1].results.append(output)
                    prompts[-1].correction = ""
            case UserText(text):
                rest, notes = _cut_out(_AGENT_ELEMENTS, text)
                if _STEERING.match(rest):
                    notes.append(rest)
                elif not rest.startswith(_AGENT_TEXTS):
                    texts.append(rest)
        steering = [text for note in notes for text in _STEERING.findall(note)]
        for text in steering + texts:
            typed, quoted = _cut_out(_QUOTING_ELEMENTS, text)
            if record := next(filter(None, map(_RESUME.match, quoted)), None):
                _resume(prompts, record[1], record[2])
            elif typed or quoted:
                prompts.append(Prompt(typed, quoted))
    return prompts


def _resume(prompts: list[Prompt], task: str, record: str) -> None:
    """The same prompt goes on, from the calls that Sandlot's record shows as ended."""
    if all(prompt.typed != task.strip() for prompt in prompts):  # the agent was stopped before it saved that
        prompts.append(Prompt(task.strip()))
    latest = prompts[-1]
    latest.results, latest.resumed = _ENDED_CALL.findall(record), True
    latest.correction = "".join(_CORRECTION.findall(record)[:1])


def attempt_number(prompts: list[Prompt]) -> int:
    """Sandlot says which attempt it is when it retries a turn."""
    numbers = [_ATTEMPT.match(text) for prompt in prompts for text in prompt.quoted]
    return max((int(found[1]) for found in numbers if found), default=1)


def _cut_out(tags: re.Pattern[str], text: str) -> tuple[str, list[str]]:
    """The text outside the outermost elements, and those elements."""
    outside: list[str] = []
    elements: list[str] = []
    name, depth, start, end = "", 0, 0, 0
    for tag in tags.finditer(text):
        if depth == 0 and not tag[1]:
            name, depth, start = tag[2], 1, tag.start()
        elif depth and tag[2] == name:
            depth += -1 if tag[1] else 1
            if depth == 0:
                outside.append(text[end:start])
                end = tag.end()
                elements.append(text[start:end])
    return "\n".join([*outside, text[end:]]).strip(), elements
