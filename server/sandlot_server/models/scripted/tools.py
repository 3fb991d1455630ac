"""Which of an agent's own tools a directive becomes.

Each verb lists its ways, best first; the first whose tools are all on offer is taken. Agents spell one
argument differently, so a way gives every spelling, and those that the tool's schema lacks are dropped.
"""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from sandlot_server.models.scripted.conversation import Call, Conversation, Json, SystemText, Tool, UserText
from sandlot_server.models.scripted.directives import Directive

TOOL_VERBS = frozenset({"RUN", "WRITE", "EDIT", "READ", "ASK", "TODO", "PLAN", "AGENT", "TOOL"})

QUESTION = "Which colour?"
OPTIONS = {"Red": "The warm one", "Blue": "The cool one"}
TODOS = {"Look": "completed", "Fix": "in_progress", "Check": "pending"}

_PATH_ARGUMENTS = ("file_path", "filePath", "path")
_WORKING_FOLDER = re.compile(r"(?:[Ww]orking directory: |<cwd>)(/[^\n<]*)")
_PLAN_FILE = re.compile(r"(?<!\S)/\S*/plans/[\w-]+\.md")

Way = list[tuple[str, Json | str]]  # calls, made one after the other


def calls_for(directive: Directive, conversation: Conversation) -> list[Call]:
    """Empty if the agent offers no tool for it."""
    if directive.verb == "TOOL":
        name, arguments = directive.arguments
        return _named_call(name, arguments or "{}", conversation)
    for way in _ways(directive, conversation):
        calls = [call for name, given in way if (call := _offered_call(name, given, conversation))]
        if len(calls) == len(way):
            return calls
    return []


def corrected(call: Call, input_json: str, conversation: Conversation) -> Call:
    arguments = json.loads(input_json)
    if line := arguments.get("command") or arguments.get("cmd"):  # which some agents take inside a script
        return calls_for(Directive("RUN", (line,)), conversation)[0]
    return Call(call.tool, arguments)


def plan_as_text(plan: str, conversation: Conversation) -> str:
    """How an agent with no tool for it proposes a plan."""
    plan = _unescape(plan)
    if any("<proposed_plan>" in text for text in _instructions(conversation)):
        return f"<proposed_plan>\n{plan}\n</proposed_plan>"
    return plan


def tool_names(conversation: Conversation) -> list[str]:
    return [_full_name(tool) for tool in conversation.tools]


def _ways(directive: Directive, conversation: Conversation) -> list[Way]:
    match directive.verb, *directive.arguments:
        case "RUN", line:
            return _run(line)
        case "READ", path:
            quoted = "'" + path.replace("'", "'\\''") + "'"
            return _any_of("Read read read_file", _at(path)) + _run(f"cat {quoted}")
        case "WRITE", path, text:
            return _write(path, _unescape(text).removesuffix("\n") + "\n")
        case "EDIT", path, old, new:
            return _edit(path, _unescape(old), _unescape(new))
        case "ASK", kind:
            return _ask(kind)
        case ("TODO",):
            return _todo()
        case "PLAN", text:
            path = _last_mention(_PLAN_FILE, conversation)
            write: Way = [("Write", {"file_path": path, "content": _unescape(text)})]
            return [[*write, ("ExitPlanMode", {})]] if path else []
        case "AGENT", directives:
            return _delegate(directives.replace(" ;; ", "\n"), conversation)
    return []


def _run(line: str) -> list[Way]:
    arguments = {"command": line, "cmd": line, "description": "Scripted command"}
    return _any_of("Bash bash exec_command shell_command run_shell_command shell", arguments)


def _write(path: str, text: str) -> list[Way]:
    direct = _any_of("Write write write_file create_file", {**_at(path), "content": text})
    return direct + _patch(f"*** Add File: {path}\n{_marked('+', text)}")


def _edit(path: str, old: str, new: str) -> list[Way]:
    change = {"oldText": old, "newText": new}
    arguments = {
        **_at(path),
        **change,
        "edits": [change],
        "old_string": old,
        "new_string": new,
        "old_str": old,
        "new_str": new,
        "oldString": old,
        "newString": new,
        "instruction": "Scripted edit",
    }
    read_first: Way = [("Read", _at(path)), ("Edit", arguments)]
    patch = _patch(f"*** Update File: {path}\n@@\n{_marked('-', old)}{_marked('+', new)}")
    return [read_first, *_any_of("edit replace edit_file", arguments), *patch]


def _patch(change: str) -> list[Way]:
    patch = f"*** Begin Patch\n{change}*** End Patch\n"
    return [
        [("apply_patch", patch)],
        [("apply_patch", {"patchText": patch, "input": patch})],
        [("exec_command", {"cmd": f"apply_patch <<'END_OF_PATCH'\n{patch}END_OF_PATCH"})],
    ]


def _ask(kind: str) -> list[Way]:
    options = {} if kind == "text" else OPTIONS
    several = kind == "multi"
    question = {
        "id": "colour",
        "header": "Colour",
        "question": QUESTION,
        "options": [{"label": label, "description": about} for label, about in options.items()],
        "multiSelect": several,
        "multi_select": several,
        "multiple": several,
    }
    names = "ask_user AskUserQuestion question request_user_input"
    brief = {"title": QUESTION, "options": list(options)}
    return [
        *_any_of(names, {"questions": [question], **question}),
        [("request_user_input_async", {"questions": [brief]})],
    ]


def _todo() -> list[Way]:
    steps = [
        dict.fromkeys(("content", "activeForm", "description", "step"), text)
        | {"id": str(number), "status": status, "priority": "medium"}
        for number, (text, status) in enumerate(TODOS.items(), 1)
    ]
    one_by_one: Way = [("TaskCreate", {"subject": text, "description": text}) for text in TODOS]
    one_by_one += [("TaskUpdate", {"taskId": step["id"], "status": step["status"]}) for step in steps[:2]]

    def only(*keys: str) -> list[Json]:
        """For the tools whose schemas may not be on show."""
        return [{key: step[key] for key in keys} for step in steps]

    return [
        [("TodoWrite", {"todos": only("content", "activeForm", "status")})],
        [("update_plan", {"plan": only("step", "status")})],
        *_any_of("todowrite write_todos", {"todos": steps}),
        one_by_one,
    ]


def _delegate(prompt: str, conversation: Conversation) -> list[Way]:
    task = {"description": "Scripted task", "prompt": prompt}
    number = sum(isinstance(entry, UserText) for entry in conversation.entries)
    spawn = {"message": prompt, "task_name": f"scripted_{number}", "fork_turns": "none"}
    # Codex's spawn returns at once. Its older `wait_agent` needs the new agent's id, so that is not called.
    can_wait = any(tool.name == "list_agents" for tool in conversation.tools)
    wait: Way = [("wait_agent", {"timeout_ms": 600_000})] if can_wait else []
    return [
        *_any_of("Agent Task", {**task, "subagent_type": "general-purpose"}),
        [("task", {**task, "subagent_type": "general"})],
        [("spawn_agent", spawn), *wait],
    ]


def _any_of(names: str, arguments: Json) -> list[Way]:
    return [[(name, arguments)] for name in names.split()]


def _at(path: str) -> Json:
    return dict.fromkeys(_PATH_ARGUMENTS, path)


def _marked(sign: str, text: str) -> str:
    return "".join(f"{sign}{line}\n" for line in text.removesuffix("\n").split("\n"))


def _unescape(text: str) -> str:
    return re.sub(r"\\([n\\])", lambda found: "\n" if found[1] == "n" else "\\", text)


def _offered_call(name: str, arguments: Json | str, conversation: Conversation) -> Call | None:
    for tool in conversation.tools:
        if tool.name == name and tool.takes_text == isinstance(arguments, str):
            return Call(
                tool, arguments if isinstance(arguments, str) else _fit(arguments, tool, conversation)
            )
    runner = _code_runner(conversation)
    if runner and f"`{name}`" in runner.description:
        return _through_code(runner, name, arguments)
    return Call(Tool(name), arguments) if _is_deferred(name, conversation) else None


def _is_deferred(name: str, conversation: Conversation) -> bool:
    """Claude Code only names its rarer tools, one a line, and runs a call to one all the same."""
    lists = (text for text in _instructions(conversation) if "via ToolSearch" in text)
    return any(name in text.split("\n") for text in lists)


def _named_call(name: str, arguments: str, conversation: Conversation) -> list[Call]:
    """`mcp__SERVER__TOOL` finds that tool under any agent's name for it."""
    short = name.removeprefix("mcp__").replace("__", "_", 1)
    spellings = (name, short, f"mcp_{short}", name.replace("-", "_"))
    for tool in conversation.tools:
        if tool.name == name or _full_name(tool) in spellings:
            return [Call(tool, arguments if tool.takes_text else json.loads(arguments))]
    if runner := _code_runner(conversation):
        return [_through_code(runner, name.replace("-", "_"), json.loads(arguments))]
    # An agent may have tools that it does not list.
    return [Call(Tool(name), json.loads(arguments))] if conversation.tools else []


def _full_name(tool: Tool) -> str:
    is_mcp = tool.namespace.startswith("mcp__")
    return f"{tool.namespace.removesuffix('__')}__{tool.name}" if is_mcp else tool.name


def _code_runner(conversation: Conversation) -> Tool | None:
    """Codex gives newer models one JavaScript tool, which calls the others."""
    return next((tool for tool in conversation.tools if tool.name == "exec" and tool.takes_text), None)


def _through_code(runner: Tool, name: str, arguments: Json | str) -> Call:
    return Call(runner, f"text(await tools.{name}({json.dumps(arguments)}))")


def _fit(arguments: Json, tool: Tool, conversation: Conversation) -> Json:
    fitted: Json = _declared(arguments, tool.schema)
    for key in fitted.keys() & _PATH_ARGUMENTS:
        wanted = tool.schema.get("properties", {}).get(key, {}).get("description", "").lower()
        if "absolute" in wanted:
            fitted[key] = posixpath.join(_last_mention(_WORKING_FOLDER, conversation).strip(), fitted[key])
    return fitted


def _declared(value: Any, schema: Json) -> Any:
    if isinstance(value, list):
        return [_declared(item, schema.get("items", {})) for item in value]
    if isinstance(value, dict) and "properties" in schema:
        known = schema["properties"]
        return {key: _declared(item, known[key]) for key, item in value.items() if key in known}
    return value


def _instructions(conversation: Conversation) -> Iterator[str]:
    return (entry.text for entry in conversation.entries if isinstance(entry, SystemText | UserText))


def _last_mention(pattern: re.Pattern[str], conversation: Conversation) -> str:
    mentions: list[str] = [found for text in _instructions(conversation) for found in pattern.findall(text)]
    return mentions[-1] if mentions else ""
