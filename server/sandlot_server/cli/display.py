"""Shows a session's events to a person: the agent's answer as the result, and its work as notes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sandlot import v1 as pb
from sandlot_server.cli.screen import DIFF_STYLES, Screen, change_summary, push_summary, usage_summary, word
from sandlot_server.cli.text import one_line, plain_output

MAX_OUTPUT_LINES = 20
MAX_DIFF_LINES = 80
MAX_LINE_CHARS = 400
MAX_PREVIEW_CHARS = 1 << 16  # of a call's deltas, kept to compare with its result

_STEP_MARKS = {pb.Plan.Step.COMPLETED: "[x]", pb.Plan.Step.IN_PROGRESS: "[>]"}
_MILD_NOTICES = (
    pb.Notice.INFO,
    pb.Notice.INSTALL,
    pb.Notice.HANDOVER,
    pb.Notice.ROUTE,
    pb.Notice.CHECK,
    pb.Notice.SETUP,
)


@dataclass
class _Shown:
    """An open item, and how much of it is on the screen."""

    item: pb.Item
    indent: str
    heading: str = ""
    diffs: set[str] = field(default_factory=set)
    steps: str = ""
    streamed: bool = False
    preview: str = ""
    partial_line: str = ""
    lines: int = 0


class Display:
    def __init__(self, screen: Screen, *, verbose: bool, prompts: bool = False, answer: bool = True) -> None:
        """`prompts` shows the user's messages too. Without `answer`, the agent's messages are notes."""
        self._screen = screen
        self._verbose = verbose
        self._prompts = prompts
        self._answer = answer
        self._open: dict[str, _Shown] = {}
        self._latest: _Shown | None = None

    def needs_whole(self, event: pb.Event) -> bool:
        """Whether what was cut from the event must be fetched before it is shown."""
        match event.WhichOneof("payload"):
            case "permission_requested":
                return event.permission_requested.state == pb.PermissionRequest.PENDING
            case "item_completed":
                return self._verbose or event.item_completed.HasField("agent_message")
            case "turn_ended":
                return self._verbose
        return event.HasField("question_asked")

    def show(self, event: pb.Event) -> None:
        match event.WhichOneof("payload"):
            case "item_started":
                self._item(event.item_started)
            case "item_updated":
                self._item(event.item_updated)
            case "item_completed":
                self._complete(self._item(event.item_completed))
            case "item_delta" if event.item_delta.item_id in self._open:
                shown, text = self._open[event.item_delta.item_id], event.item_delta.text
                if len(shown.preview) < MAX_PREVIEW_CHARS:
                    shown.preview += text
                self._text(shown, text)
            case "permission_requested" if event.permission_requested.state == pb.PermissionRequest.PENDING:
                self._request(event.permission_requested)
            case "permission_resolved":
                self._decision(event.permission_resolved)
            case "question_resolved":
                self._answers(event.question_resolved)
            case "tool_requested":
                call = event.tool_requested
                self._screen.note(
                    f"waits for the result of {call.name} {one_line(call.input_json)[:MAX_LINE_CHARS]}",
                    "yellow",
                    "  ",
                )
            case "notice":
                self._screen.note(
                    event.notice.message, "dim" if event.notice.kind in _MILD_NOTICES else "yellow"
                )
            case "unmapped" if self._verbose:
                self._screen.note(f"unmapped ({event.unmapped.reason}): {event.unmapped.text}", "dim")
            case "turn_ended":
                self._ending(event.turn_ended)
            case "session_pushed":
                self._screen.note(push_summary(event.session_pushed), "green")
            case "session_rewound":
                rewind = event.session_rewound
                self._screen.note(f"Rewound to just before {rewind.turn_id or rewind.undo_id}.", "yellow")

    def _request(self, request: pb.PermissionRequest) -> None:
        """All of what is asked for, right above the question."""
        shown = self._open.get(request.item_id) or _Shown(pb.Item(), "")
        if request.HasField("plan"):
            self._screen.note("The agent proposes a plan:", "bold")
            self._screen.note(request.plan, prefix="  │ ")
            return
        call = request.tool_call
        if self._latest is not shown or shown.lines or shown.heading != _heading(call):
            self._head(shown, call)
        self._diffs(shown, call.file_changes, whole=True)
        if not (call.command.line or call.file_changes) and call.input_json not in ("", "{}"):
            self._screen.note(call.input_json, prefix=shown.indent + "  │ ")

    def question(self, part: pb.Question.Part) -> None:
        self._latest = None
        self._screen.note(f"{part.header}: {part.text}" if part.header else part.text, "bold")
        for number, choice in enumerate(part.choices, 1):
            about = f" - {choice.description}" if choice.description else ""
            self._screen.note(f"  {number}. {one_line(choice.label + about)}")

    def _ending(self, turn: pb.Turn) -> None:
        self._latest = None
        for shown in self._open.values():
            if shown.item.turn_id == turn.id and shown.heading and not shown.indent:
                self._screen.note(f"Still running: {one_line(shown.heading)[:MAX_LINE_CHARS]}", "yellow")
        if self._verbose and turn.file_changes:
            self._diffs(_Shown(pb.Item(), "", heading="Changed:"), turn.file_changes, whole=True)
        elif paths := [one_line(change.path) for change in turn.file_changes]:
            more = f" and {len(paths) - 10:,} more" if len(paths) > 10 else ""
            self._screen.note(f"Changed: {', '.join(paths[:10])}{more}", "dim")
        if turn.stop_reason == turn.COMPLETED:
            self._screen.note(f"Completed: {usage_summary(turn.usage)}", "dim")
            return
        if turn.error.stderr_tail:
            self._screen.note(plain_output(turn.error.stderr_tail), "dim", "  │ ")
        ending = word(turn, "stop_reason").capitalize()
        if turn.stop_reason == turn.FAILED:
            ending += f" ({word(turn.error, 'kind')})"
        cause = f": {one_line(turn.error.message)}" if turn.error.message else "."
        self._screen.note(ending + cause, "yellow" if turn.stop_reason == turn.CANCELLED else "red")

    def _item(self, item: pb.Item) -> _Shown:
        if (shown := self._open.get(item.id)) is None:
            parent = self._open.get(item.parent_item_id)
            if parent and not parent.heading:
                self._head(parent, parent.item.tool_call)
            indent = (parent.indent if parent else "") + "    " if item.parent_item_id else ""
            shown = self._open[item.id] = _Shown(item, indent)
        shown.item = item
        # Some agents start a call before the model has written its arguments.
        if not shown.heading and (item.tool_call.command.line or item.tool_call.input_json not in ("", "{}")):
            self._head(shown, item.tool_call)
        steps = "\n".join(f"{_STEP_MARKS.get(s.status, '[ ]')} {one_line(s.text)}" for s in item.plan.steps)
        if steps != shown.steps:
            shown.steps, self._latest = steps, shown
            self._screen.note("To do", "bold", shown.indent)
            self._screen.note(steps, prefix=shown.indent + "  ")
        return shown

    def _complete(self, shown: _Shown) -> None:
        item = shown.item
        del self._open[item.id]
        match item.WhichOneof("kind"):
            case "user_message" if self._verbose or (self._prompts and not item.user_message.generated):
                self._screen.note(item.user_message.text, "bold", shown.indent + "> ")
                if item.status == item.CANCELLED:
                    self._screen.note(
                        "The turn ended before the model had this.", "yellow", shown.indent + "  "
                    )
            case "agent_message" | "reasoning":
                if not shown.streamed:
                    self._text(shown, item.agent_message.text or item.reasoning.text)
                self._flush(shown)
                self._screen.end_line()
            case "tool_call":
                self._outcome(shown)
            case "compaction":
                self._screen.note("The agent shortened its context.", "dim", shown.indent)

    def _outcome(self, shown: _Shown) -> None:
        item, call = shown.item, shown.item.tool_call
        if not shown.heading:
            self._head(shown, call)
        if item.status == item.COMPLETED:
            self._diffs(shown, call.file_changes, whole=self._verbose)
        telling = item.status == item.COMPLETED and call.category in (call.COMMAND, call.MCP)
        if telling or item.status == item.FAILED or self._verbose:
            self._rest_of_output(shown, call.output)
        self._flush(shown)
        if shown.lines > MAX_OUTPUT_LINES and not self._verbose:
            self._under(
                shown, f"... {shown.lines - MAX_OUTPUT_LINES:,} more lines (--verbose shows all)", "dim"
            )
        if call.command.exit_code:
            self._under(shown, f"exit code {call.command.exit_code}", "red")
        elif item.status in (item.FAILED, item.CANCELLED):
            self._under(shown, word(item, "status"), "red")

    def _rest_of_output(self, shown: _Shown, output: str) -> None:
        """Deltas are only a preview: Codex, for one, leaves out what a command prints at once."""
        if len(shown.preview) >= MAX_PREVIEW_CHARS or output.strip() in shown.preview:
            return
        if not output.startswith(shown.preview):
            self._flush(shown)
            self._under(shown, "the whole output:", "dim")
            shown.preview, shown.lines = "", 0
        self._text(shown, output[len(shown.preview) :])

    def _text(self, shown: _Shown, text: str) -> None:
        shown.streamed = True
        text, item = plain_output(text), shown.item
        if item.HasField("reasoning") and not self._verbose:
            return
        if shown.indent or item.HasField("tool_call"):
            *lines, rest = (shown.partial_line + text).split("\n")
            shown.partial_line = rest if self._verbose else rest[: MAX_LINE_CHARS + 1]
            for line in lines:
                self._line(shown, line)
            return
        self._latest = shown
        if self._answer and item.HasField("agent_message"):
            self._screen.result(text)
        else:
            self._screen.fragment(text, "dim")

    def _flush(self, shown: _Shown) -> None:
        if shown.partial_line:
            self._line(shown, shown.partial_line)
            shown.partial_line = ""

    def _line(self, shown: _Shown, line: str) -> None:
        if not self._verbose and len(line) > MAX_LINE_CHARS:
            line = line[:MAX_LINE_CHARS] + "..."
        if not shown.item.HasField("tool_call"):
            self._latest = shown
            self._screen.note(line, "dim", shown.indent)
            return
        shown.lines += 1
        if shown.lines <= MAX_OUTPUT_LINES or self._verbose:
            self._under(shown, line, rule="│ ")

    def _head(self, shown: _Shown, call: pb.ToolCall) -> None:
        shown.heading, self._latest = _heading(call), shown
        self._screen.note(shown.heading, "bold", shown.indent)

    def _under(self, shown: _Shown, text: str, style: str = "", rule: str = "") -> None:
        """Lines that belong to a call, whose heading is repeated if something came between."""
        if self._latest is not shown:
            self._latest = shown
            self._screen.note(shown.heading or _heading(shown.item.tool_call), "dim", shown.indent)
        self._screen.note(text, style, f"{shown.indent}  {rule}")

    def _diffs(self, shown: _Shown, changes: Iterable[pb.FileChange], *, whole: bool) -> None:
        for change in changes:
            lines = change.diff.replace("\r\n", "\n").removesuffix("\n").split("\n")
            lines = lines[2:] if lines[0].startswith("--- ") else lines
            # The preview and the result of one edit may differ in their context lines.
            essence = "\n".join([change.path, *(line for line in lines if line.startswith(("+", "-")))])
            if essence in shown.diffs:
                continue
            shown.diffs.add(essence)
            moved = f"{change.old_path} -> " if change.old_path else ""
            self._under(
                shown,
                one_line(f"{word(change, 'kind')} {moved}{change.path} {change_summary(change)}"),
                "dim",
            )
            for line in filter(None, lines if whole else lines[:MAX_DIFF_LINES]):
                self._under(shown, line, DIFF_STYLES.get(line[0], ""), "│ ")
            if len(lines) > MAX_DIFF_LINES and not whole:
                self._under(
                    shown, f"... {len(lines) - MAX_DIFF_LINES:,} more lines (--verbose shows all)", "dim"
                )

    def _decision(self, request: pb.PermissionRequest) -> None:
        allowed = request.decision in (request.ALLOW_ONCE, request.ALLOW_FOR_SESSION)
        if request.state == request.CANCELLED or (allowed and request.decider != request.CALLER):
            return
        text = "allowed" if allowed else "denied"
        if request.decision == request.ALLOW_FOR_SESSION:
            text += " for the session"
        if request.decider != request.CALLER:
            text += f" by {request.decided_by or word(request, 'decider')}"
        elif self._prompts:
            text += " by " + one_line(" for ".join(filter(None, [request.decided_by, request.on_behalf_of])))
        style = "green" if allowed else "red"
        if shown := self._open.get(request.item_id):
            self._under(shown, text, style)
        else:
            self._screen.note(text, style, "  ")

    def _answers(self, question: pb.Question) -> None:
        given = [", ".join(filter(None, [*answer.choices, answer.text])) for answer in question.answers]
        self._screen.note(
            one_line(": ".join(filter(None, [word(question, "state"), "; ".join(given)]))), "dim", "  "
        )


def _heading(call: pb.ToolCall) -> str:
    if call.command.line:
        return "$ " + call.command.line.strip("\n").replace("\n", "\n> ")
    title = one_line(call.title or call.name)
    return f"* Sub-agent: {title}" if call.category == call.SUBAGENT else f"* {title}"
