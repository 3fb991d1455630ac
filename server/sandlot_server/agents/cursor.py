"""Cursor's CLI, through ACP and its own methods for questions, plans and to-do lists.

It needs an account, so this follows its published protocol and is tested against a scripted agent only.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from sandlot import v1 as pb
from sandlot_server.agents import acp
from sandlot_server.agents.acp.fields import table, tables, text
from sandlot_server.agents.acp.translator import AcpTranslator
from sandlot_server.agents.contract import (
    Answers,
    Feature,
    Json,
    Launch,
    Output,
    Prompt,
    RepositoryUse,
    Setup,
)

_GO_AHEAD = "<sandlot-plan>The plan is approved. Carry it out.</sandlot-plan>"
# Each describes a tool call that is in the log already.
_IGNORED = ("cursor/task", "cursor/generate_image")


class CursorTranslator(AcpTranslator):
    def __init__(self, setup: Setup, out: Output) -> None:
        super().__init__(setup, out)
        self._planning = setup.session.mode == pb.Session.PLAN
        self._approved = False
        self._todos: dict[str, Json] = {}
        self.handshake.login = {"methodId": "cursor_login"}
        # A loaded session may be in either mode.
        self.handshake.mode = "plan" if self._planning else "agent" if setup.resume_token else ""
        self.handlers["cursor/ask_question"] = self._ask_question
        self.handlers["cursor/create_plan"] = self._create_plan
        # These are documented as notifications, and also come as requests.
        for method in ("cursor/update_todos", *_IGNORED):
            self.handlers[method] = partial(self._acknowledge, method)

    def notified(self, method: str, params: Json) -> None:
        if method == "cursor/update_todos":
            if not params.get("merge"):
                self._todos.clear()
            for todo in tables(params.get("todos")):
                self._todos.setdefault(text(todo.get("id"), todo.get("content")), {}).update(todo)
            self.items.plan(list(self._todos.values()))
        elif method not in _IGNORED:
            super().notified(method, params)

    def read_call(self, fields: Json) -> pb.ToolCall:
        arguments = table(fields.get("rawInput"))
        server, tool = text(arguments.get("providerIdentifier")), text(arguments.get("toolName"))
        return super().read_call(fields | {"name": f"mcp__{server}__{tool}"} if server and tool else fields)

    def finish(self, reason: pb.Turn.StopReason.ValueType, error: pb.TurnError | None = None) -> None:
        """Accepting a plan only saves it: the work takes another mode and another prompt."""
        if not self._approved:
            super().finish(reason, error)
            return
        self._approved = self._planning = False
        finish = super().finish

        def carry_out(_: Json) -> None:
            if reason != pb.Turn.COMPLETED:
                finish(reason, error)
            elif self.requests.cancelling:
                finish(pb.Turn.CANCELLED)
            else:
                self.prompt(Prompt(_GO_AHEAD))

        self.handshake.mode = "agent"
        params = {"sessionId": self.handshake.session_id, "modeId": "agent"}
        self.rpc.request("session/set_mode", params, carry_out, self.prompt_failed)

    def _acknowledge(self, method: str, request_id: Any, params: Json) -> None:
        self.rpc.respond(request_id, {})
        self.notified(method, params)

    def _ask_question(self, request_id: Any, params: Json) -> None:
        questions = tables(params.get("questions"))

        def respond(answers: Answers) -> Json:
            if not answers:
                return {"outcome": {"outcome": "skipped"}}
            chosen = [
                {
                    "questionId": question.get("id"),
                    "selectedOptionIds": [_options(question)[label] for label in answer.choices],
                }
                for question, answer in zip(questions, answers, strict=True)
            ]
            return {"outcome": {"outcome": "answered", "answers": chosen}}

        parts = [
            pb.Question.Part(
                text=text(question.get("prompt")),
                header=text(params.get("title")),
                choices=[pb.Question.Choice(label=label) for label in _options(question)],
                multiple=question.get("allowMultiple") is True,
            )
            for question in questions
        ]
        item_key = self.items.key_of(params.get("toolCallId"))
        if not (parts and all(part.choices for part in parts)):
            self.rpc.respond(request_id, respond(None))
            self.out.unmapped("a question with nothing to choose from, which was skipped")
        elif key := self.requests.hold(request_id, item_key, respond):
            self.out.ask_question(key, item_key, parts)

    def _create_plan(self, request_id: Any, params: Json) -> None:
        def respond(allowed: bool, message: str) -> Json:
            self._approved = allowed and self._planning
            return {
                "outcome": {"outcome": "accepted"} if allowed else {"outcome": "rejected", "reason": message}
            }

        call = {"toolCallId": params.get("toolCallId"), "name": "create_plan", "title": params.get("name")}
        item_key, _ = self.items.awaiting_permission(call)
        if key := self.requests.hold(request_id, item_key, respond):
            self.out.propose_plan(key, item_key, text(params.get("plan"), params.get("overview")))


def _options(question: Json) -> dict[str, Any]:
    """Their ids, by label."""
    return {
        text(option.get("label"), option.get("id")): option.get("id")
        for option in tables(question.get("options"))
    }


ADAPTER = replace(
    acp.ADAPTER,
    id="cursor",
    title="Cursor",
    launch=lambda setup: Launch([*setup.command, "acp"], {"NO_OPEN_BROWSER": "1"}),
    translator=CursorTranslator,
    native=acp.ADAPTER.native - {Feature.USAGE, Feature.COST, Feature.SUBAGENTS, Feature.EFFORT}
    | {Feature.PLAN_MODE},
    asks_about=frozenset({pb.ToolCall.COMMAND, pb.ToolCall.MCP}),
    command=("cursor-agent",),
    key_variable="CURSOR_API_KEY",
    login_paths=(".config/cursor/auth.json",),
    repository=RepositoryUse(
        reads_itself=("AGENTS.md", "CLAUDE.md", ".cursorrules", ".cursor/rules"),
        commands=(".claude/commands", ".cursor/commands"),
        settings=(
            *(f".cursor/{name}" for name in ("mcp.json", "hooks.json", "cli.json", "commands")),
            *(f"{folder}/skills" for folder in (".cursor", ".agents", ".claude", ".codex")),
            *(f"{folder}/agents" for folder in (".cursor", ".claude", ".codex")),
            *(f".claude/{name}" for name in ("settings.json", "settings.local.json", "commands")),
        ),
        always_loads_settings=True,
    ),
    verified=False,
    note=(
        "Needs a Cursor account and its cursor-agent program. Tested only against a scripted agent. "
        "Cursor's own settings decide what it asks permission for."
    ),
)
