"""What each of Claude Code's tools does, in Sandlot's terms."""

import json
import re

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.agents.mapping import change_from_hunks, change_from_texts, plan_step, workspace_path

REMEMBERED_FILES = 16
REMEMBERED_FILE_CHARACTERS = 256 * 1024

# A tool's category, and the argument that says most about a call.
_TOOLS = {
    "Bash": (pb.ToolCall.COMMAND, "command"),
    "Monitor": (pb.ToolCall.COMMAND, "command"),
    "Edit": (pb.ToolCall.EDIT, "file_path"),
    "Write": (pb.ToolCall.EDIT, "file_path"),
    "NotebookEdit": (pb.ToolCall.EDIT, "notebook_path"),
    "Read": (pb.ToolCall.READ, "file_path"),
    "Glob": (pb.ToolCall.READ, "pattern"),
    "Grep": (pb.ToolCall.READ, "pattern"),
    "WebFetch": (pb.ToolCall.WEB, "url"),
    "WebSearch": (pb.ToolCall.WEB, "query"),
    "Agent": (pb.ToolCall.SUBAGENT, "description"),
    "Task": (pb.ToolCall.SUBAGENT, "description"),
    "Workflow": (pb.ToolCall.SUBAGENT, "name"),
    "Skill": (pb.ToolCall.OTHER, "skill"),
}
_EXIT_CODE = re.compile(r"Exit code (\d+)\n?")


class Tools:
    def __init__(self, cwd: str) -> None:
        self._cwd = cwd
        # A request to change a file does not say what the file holds, but the agent has read it first.
        # None stands for a text that is not kept.
        self._seen: dict[str, str | None] = {}

    def describe(self, name: str, arguments: Json) -> pb.ToolCall:
        """The arguments are the model's, and may be of any shape."""
        fallback = pb.ToolCall.MCP if name.startswith("mcp__") else pb.ToolCall.OTHER
        category, main_argument = _TOOLS.get(name, (fallback, ""))
        subject = _text(arguments, main_argument)
        call = pb.ToolCall(name=name, category=category, input_json=json.dumps(arguments, ensure_ascii=False))
        if main_argument.endswith("_path") and subject:
            subject = workspace_path(subject, self._cwd)
            call.paths.append(subject)
            if name in ("Edit", "Write"):
                call.file_changes.append(self._preview(name, subject, arguments))
        elif main_argument == "pattern":
            call.paths.append(workspace_path(_text(arguments, "path"), self._cwd))
        if category == pb.ToolCall.COMMAND and subject:
            call.command.line = call.title = subject
        else:
            call.title = f"{name} {subject}".strip()
        return call

    def add_result(self, call: pb.ToolCall, text: str, detail: object, failed: bool) -> bool:
        """Fills in how a call ended, and says whether it failed. `detail` is its `tool_use_result`."""
        call.output = text
        if failed:
            if call.name == "Bash" and (exited := _EXIT_CODE.match(text)):
                call.command.exit_code, call.output = int(exited[1]), text[exited.end() :]
            return True
        if not isinstance(detail, dict):
            return False
        if call.name == "Bash":
            # It passes off exit code 1 from grep, diff and the like as a success with an explanation.
            call.command.exit_code = 1 if detail.get("returnCodeInterpretation") else 0
            if "persistedOutputPath" not in detail:
                call.output = "\n".join(filter(None, (detail.get("stdout"), detail.get("stderr"))))
            return call.command.exit_code != 0
        if call.paths and call.name == "Read":
            file = detail.get("file", {})
            if detail.get("type") == "text":
                self._remember(
                    call.paths[0], file["content"] if file["numLines"] == file["totalLines"] else None
                )
        elif call.paths and "structuredPatch" in detail:
            self._add_change(call, detail)
        elif call.paths and "updated_file" in detail:
            before, after = detail["original_file"], detail["updated_file"]
            call.file_changes.append(change_from_texts(call.paths[0], before, after, self._cwd))
        return False

    def _preview(self, name: str, path: str, arguments: Json) -> pb.FileChange:
        """Exact if the file's text is known; otherwise it shows only the text that the call names."""
        before = self._seen.get(path)
        if name == "Write":
            if before is None and path in self._seen:
                before = ""
            return change_from_texts(path, before, _text(arguments, "content"), self._cwd)
        old, new = _text(arguments, "old_string"), _text(arguments, "new_string")
        if not old:
            return change_from_texts(path, before, new, self._cwd)
        if before is None or old not in before:
            return change_from_texts(path, f"{old}\n", f"{new}\n", self._cwd)
        return change_from_texts(
            path, before, _edited(before, old, new, arguments.get("replace_all")), self._cwd
        )

    def _add_change(self, call: pb.ToolCall, detail: Json) -> None:
        path, before, after = call.paths[0], detail.get("originalFile"), detail.get("content")
        if before is not None and "oldString" in detail:
            after = _edited(before, detail["oldString"], detail["newString"], detail.get("replaceAll"))
        self._remember(path, after)
        # Its own patch turns tabs into spaces, so it serves only where the texts are missing or large.
        if detail.get("type") == "create":
            change = change_from_texts(path, None, after, self._cwd)
        elif before is not None and self._seen[path] is not None:
            change = change_from_texts(path, before, after, self._cwd)
        else:
            hunks = "".join(map(_hunk, detail["structuredPatch"]))
            change = change_from_hunks(path, pb.FileChange.MODIFIED, hunks, self._cwd)
        del call.file_changes[:]
        call.file_changes.append(change)

    def _remember(self, path: str, text: str | None) -> None:
        self._seen.pop(path, None)
        self._seen[path] = text if len(text or "") <= REMEMBERED_FILE_CHARACTERS else None
        kept = [known for known, content in self._seen.items() if content is not None]
        self._seen.update(dict.fromkeys(kept[:-REMEMBERED_FILES]))


def todo_list(arguments: Json) -> pb.Item:
    steps = [plan_step(todo["content"], todo["status"]) for todo in arguments["todos"]]
    return pb.Item(plan=pb.Plan(steps=steps))


def question_parts(arguments: Json) -> list[pb.Question.Part]:
    return [
        pb.Question.Part(
            text=question["question"],
            header=question.get("header", ""),
            choices=[
                pb.Question.Choice(label=option["label"], description=option.get("description", ""))
                for option in question.get("options", ())
            ],
            multiple=question.get("multiSelect", False),
            free_text=True,
        )
        for question in arguments["questions"]
    ]


def _text(arguments: Json, name: str) -> str:
    value = arguments.get(name)
    return value if isinstance(value, str) else ""


def _edited(text: str, old: str, new: str, everywhere: object) -> str:
    return text.replace(old, new, -1 if everywhere else 1)


def _hunk(hunk: Json) -> str:
    header = f"@@ -{hunk['oldStart']},{hunk['oldLines']} +{hunk['newStart']},{hunk['newLines']} @@"
    return "".join(f"{line}\n" for line in (header, *hunk["lines"]))
