"""The agent's own tools. Their docstrings are what the model reads."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic_ai import Tool

from sandlot import v1 as pb
from sandlot_server.agents import question_tool
from sandlot_server.agents.builtin.loop.link import Link, Refused
from sandlot_server.agents.mapping import change_from_texts, plan_step, workspace_path

MAX_OUTPUT_CHARS = 30_000
MAX_FILE_BYTES = 4 << 20
_Count = Annotated[int, Field(gt=0)]


class Step(BaseModel):
    step: str
    status: Literal["pending", "in_progress", "completed"]


def shortened(text: str) -> str:
    if (excess := len(text) - MAX_OUTPUT_CHARS) <= 0:
        return text
    half = MAX_OUTPUT_CHARS // 2
    return f"{text[:half]}\n[{excess} characters left out]\n{text[-half:]}"


def new_call(name: str, category: pb.ToolCall.Category.ValueType, title: str, arguments: Any) -> pb.ToolCall:
    input_json = json.dumps(arguments, ensure_ascii=False, default=str)
    return pb.ToolCall(name=name, category=category, title=title[:200], input_json=input_json)


class Tools:
    def __init__(self, link: Link, cwd: str, home: str) -> None:
        self._link = link
        self._cwd = cwd
        self._home = home
        self.plan_key = ""  # of the turn's to-do list

    def all(self) -> list[Tool[None]]:
        return [
            Tool(self.shell),
            Tool(self.read_file),
            Tool(self.write_file, sequential=True),
            Tool(self.edit_file, sequential=True),
            Tool(self.update_plan),
            Tool.from_schema(
                self._ask_user, question_tool.NAME, question_tool.DESCRIPTION, question_tool.SCHEMA
            ),
        ]

    async def shell(self, command: str, timeout_seconds: Annotated[int, Field(gt=0, le=600)] = 120) -> str:
        """Runs a shell command in the working directory, and returns its output. Use it to search, too.

        Each command has a new shell with no input. What it leaves running is ended.
        """
        call = new_call("shell", pb.ToolCall.COMMAND, command.partition("\n")[0], {"command": command})
        call.command.line, call.command.cwd = command, self._cwd
        async with self._link.tool_call(call):
            result = await self._link.sandbox(
                "run", line=command, seconds=timeout_seconds, max_output_bytes=MAX_OUTPUT_CHARS
            )
            call.output, call.command.exit_code = result["output"], result["exit_code"]
            if result["timed_out"]:
                raise Refused(f"{call.output}\n[It was ended after {timeout_seconds} s.]")
            if result["exit_code"]:
                raise Refused(f"{call.output}\n[Exit code {result['exit_code']}]")
        return call.output or "[No output]"

    async def read_file(self, path: str, first_line: _Count = 1, max_lines: _Count = 2000) -> str:
        """Returns lines of a text file."""
        path = self._expanded(path)
        call = self._file_call("read_file", pb.ToolCall.READ, path, first_line=first_line)
        async with self._link.tool_call(call):
            if (data := await self._link.read(path, MAX_FILE_BYTES)) is None:
                raise Refused(f"There is no file {path}.")
            lines = data.splitlines(keepends=True)[first_line - 1 :]
            call.output = shortened(b"".join(lines[:max_lines]).decode(errors="replace"))
            if len(lines) > max_lines:
                call.output += f"[{len(lines) - max_lines} more lines]"
        return call.output or "[Empty]"

    async def write_file(self, path: str, content: str) -> str:
        """Creates a text file, with its folders, or replaces it."""
        path = self._expanded(path)
        call = self._file_call("write_file", pb.ToolCall.EDIT, path, content=content)
        return await self._change(call, path, lambda _: content)

    async def edit_file(self, path: str, old_string: str, new_string: str, replace_all: bool = False) -> str:
        """Replaces exact text in a file. Unless `replace_all`, `old_string` must be there just once."""

        def edited(text: str | None) -> str:
            if text is None:
                raise Refused(f"There is no file {path}.")
            old, new = old_string, new_string
            # Models leave carriage returns out. A file may have both endings.
            if "\r" not in old + new and "\r\n" in text and old.replace("\n", "\r\n") in text:
                old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
            count = text.count(old) if old else 0
            if count == 0 or (count > 1 and not replace_all):
                raise Refused(f"old_string is in {path} {count} times. Read the file, and be exact.")
            return text.replace(old, new)

        path = self._expanded(path)
        call = self._file_call(
            "edit_file", pb.ToolCall.EDIT, path, old_string=old_string, new_string=new_string
        )
        return await self._change(call, path, edited)

    async def update_plan(self, plan: list[Step]) -> str:
        """Shows the user your to-do list. Use it for work of several steps, and give the whole list."""
        steps = [plan_step(each.step, each.status) for each in plan]
        self.plan_key = self.plan_key or self._link.new_key()
        self._link.item(self.plan_key, pb.Item(plan=pb.Plan(steps=steps)))
        return "The list is shown."

    async def _ask_user(self, **arguments: Any) -> str:
        try:
            question_tool.parts_of(arguments)
        except ValueError as error:
            raise Refused(str(error)) from None
        return str(await self._link.request("ask", arguments=arguments))

    def _expanded(self, path: str) -> str:
        """As the shell reads it. Else a write would make a folder named ~ in the workspace."""
        return self._home + path[1:] if path.startswith("~/") else path

    def _file_call(
        self, name: str, category: pb.ToolCall.Category.ValueType, path: str, **arguments: Any
    ) -> pb.ToolCall:
        shown = workspace_path(path, self._cwd)
        call = new_call(
            name, category, f"{name.removesuffix('_file').title()} {shown}", {"path": path, **arguments}
        )
        call.paths.append(shown)
        return call

    async def _change(self, call: pb.ToolCall, path: str, change: Callable[[str | None], str]) -> str:
        failure = None
        try:
            before = await self._text(path)
            after = change(before)
            call.file_changes.append(change_from_texts(path, before, after, self._cwd))
        except Refused as error:
            failure = error  # told only after permission, since it says something of the file
        async with self._link.tool_call(call):
            if failure:
                raise failure
            if await self._text(path) != before:
                raise Refused(f"{path} changed while this waited for permission. Read it again.")
            await self._link.sandbox("write", path=path, data=after.encode())
            call.output = f"Saved {call.paths[0]}."
        return call.output

    async def _text(self, path: str) -> str | None:
        data = await self._link.read(path, MAX_FILE_BYTES)
        try:
            return None if data is None else data.decode()
        except UnicodeDecodeError:
            raise Refused(f"{path} is not UTF-8 text. Use the shell on it.") from None
