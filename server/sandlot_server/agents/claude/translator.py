"""Claude Code's `stream-json` conversation: prompts and results, and control requests in both directions."""

import itertools
import uuid
from collections.abc import Callable
from functools import partial

from sandlot import v1 as pb
from sandlot_server.agents.claude.calls import Calls
from sandlot_server.agents.claude.messages import Messages
from sandlot_server.agents.claude.outcome import CANCELLED, failure_text, outcome_of
from sandlot_server.agents.claude.tools import question_parts
from sandlot_server.agents.claude.usage import Usage
from sandlot_server.agents.contract import (
    MCP_CALL_SECONDS,
    OWN_MCP_SERVER,
    Answers,
    Ending,
    Json,
    Output,
    Prompt,
    Setup,
)
from sandlot_server.agents.stream_json import blocks_of, user_line

# These repeat what other lines say, or are meant for a terminal's status bar.
_NOISE = frozenset(
    {
        "auth_status",
        "background_tasks_changed",
        "commands_changed",
        "keep_alive",
        "model_refusal_no_fallback",
        "permission_denied",
        "rate_limit_event",
        "session_state_changed",
        "task_progress",
        "thinking_tokens",
        "tool_progress",
        "tool_use_summary",
        "ui_invalidate",
    }
)
_LEAVE_PLAN_MODE = {"type": "setMode", "mode": "default", "destination": "session"}


class ClaudeTranslator:
    def __init__(self, setup: Setup, out: Output) -> None:
        self._setup = setup
        self._out = out
        # With a login, each such request would also fetch the account's limits.
        self._usage = Usage(out, partial(self._request, "get_usage") if setup.endpoint else None)
        self._messages = Messages(out, self._usage)
        self._calls = Calls(setup, out)
        self._numbers, self._prompt_numbers = itertools.count(1), itertools.count(1)
        self._our_requests: dict[str, Callable[[Json], None]] = {}
        self._its_requests: dict[str, Json] = {}
        self._is_ready = False
        self._session_id = setup.resume_token
        self._models: list[Json] = []
        self._compaction = ""  # the key of the one under way
        # It also starts turns by itself, so a result answers only the prompts that it has taken up.
        self._queued: set[str] = set()
        self._taken_up: set[str] = set()
        self._outcome: Ending | None = None
        self._api_error = ""
        self._interrupted = False

    def start(self) -> None:
        self._request("initialize", self._initialized)

    def prompt(self, prompt: Prompt) -> None:
        self._interrupted = False
        self.steer(prompt)

    def steer(self, prompt: Prompt) -> None:
        prompt_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._setup.run_id} {next(self._prompt_numbers)}"))
        self._queued.add(prompt_id)
        # `client_composed` keeps a leading / and an @path from meaning anything.
        self._out.send({**user_line(prompt), "uuid": prompt_id, "client_composed": True})

    def interrupt(self) -> None:
        self._interrupted = True
        self._its_requests.clear()
        self._request("interrupt", lambda _: self._finish_if_done(), cancel_queued=True)

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        if not allowed:
            self._respond(key, {"behavior": "deny", "message": message or "The user denied this."})
        elif self._its_requests.get(key, {}).get("tool_name") == "ExitPlanMode":
            self._respond(key, {"behavior": "allow", "updatedPermissions": [_LEAVE_PLAN_MODE]})
        else:
            self._respond(key, {"behavior": "allow", **self._its_requests.get(key, {}).get("correction", {})})

    def correct(self, key: str, arguments: Json) -> None:
        if request := self._its_requests.get(key):
            request.update(input=arguments, correction={"updatedInput": arguments})
            self._ask_or_refuse(key, request)

    def answer(self, key: str, answers: Answers) -> None:
        response: Json = {"behavior": "allow"}  # which, with no answers, tells the model that none came
        if answers is not None and key in self._its_requests:
            arguments = self._its_requests[key]["input"]
            by_question = {
                question["question"]: ", ".join(filter(None, [*answer.choices, answer.text]))
                for question, answer in zip(arguments["questions"], answers, strict=True)
            }
            response["updatedInput"] = {**arguments, "answers": by_question}
        self._respond(key, response)

    def list_models(self) -> None:
        models = [
            pb.Model(
                id=model["value"],
                title=model.get("displayName", ""),
                description=model.get("description", ""),
                efforts=model.get("supportedEffortLevels"),
            )
            for model in self._models
        ]
        self._out.offer_models(models)

    def receive(self, message: Json) -> None:
        match message["type"]:
            case "stream_event":
                if not message.get("parent_tool_use_id"):
                    self._messages.stream_event(message["event"])
            case "assistant":
                self._assistant(message)
            case "user":
                # Its text blocks are the agent's notes to the model, such as the body of a skill.
                for block in blocks_of(message["message"]["content"]):
                    if block["type"] == "tool_result":
                        self._calls.add_result(block, message.get("tool_use_result"), self._interrupted)
            case "system":
                self._system(message)
            case "command_lifecycle":
                self._prompt_moved(message["command_uuid"], message["state"])
            case "result":
                self._result(message)
            case "control_request":
                self._asked(message["request_id"], message["request"])
            case "control_cancel_request":
                if self._its_requests.pop(message["request_id"], None):
                    self._out.withdraw(message["request_id"])
                    self._finish_if_done()
            case "control_response":
                self._responded(message["response"])
            case kind if kind not in _NOISE:
                self._out.unmapped(f"unknown message type {kind}")

    # The handshake.

    def _initialized(self, response: Json) -> None:
        self._models = response.get("models", [])
        if self._setup.resume_token:
            self._usage.resume()
        # Sent here, because an argument or a file would show their secrets.
        if servers := {server.name: _mcp_config(server) for server in self._setup.session.mcp_servers}:
            self._request("mcp_set_servers", self._connected, servers=servers)
        else:
            self._connected({})

    def _connected(self, response: Json) -> None:
        for name, cause in response.get("errors", {}).items():
            self._out.notice(pb.Notice.MCP_SERVER_FAILED, f"The MCP server {name} did not start: {cause}")
        self._is_ready = True
        self._out.ready()

    # What it says.

    def _assistant(self, line: Json) -> None:
        parent = line.get("parent_tool_use_id") or ""
        if not parent:
            self._api_error = line.get("error", "")
        if "error" in line:  # a failure dressed as a message; the result repeats it
            return
        if parent:
            self._usage.count_sub_agent_call(line["message"], parent)
        for block in line["message"]["content"]:
            match block["type"]:
                case "text" | "thinking":
                    self._messages.whole_block(block, parent, aborted=bool(line.get("aborted")))
                case "tool_use":
                    self._calls.start(block["id"], block["name"], block["input"], parent)
                case kind if kind != "redacted_thinking":
                    self._out.unmapped(f"unknown content block {kind}")

    def _system(self, message: Json) -> None:
        match message["subtype"]:
            case "init":
                if self._session_id != message["session_id"]:
                    self._session_id = message["session_id"]
                    self._out.remember(self._session_id)
            case "status":
                if message.get("status") == "compacting" and not self._compaction:
                    self._compaction = f"compaction:{next(self._numbers)}"
                    self._out.put_item(self._compaction, pb.Item(compaction=pb.Compaction()))
                elif message.get("compact_result") == "failed":
                    self._compacted(pb.Item(compaction=pb.Compaction(), status=pb.Item.FAILED))
            case "compact_boundary":
                sizes = message["compact_metadata"]
                before, after = sizes.get("pre_tokens"), sizes.get("post_tokens")
                self._compacted(pb.Item(compaction=pb.Compaction(tokens_before=before, tokens_after=after)))
            case "task_started":
                self._calls.task_started(message)
            case "task_updated":
                self._calls.task_updated(message)
            case "task_notification":
                self._calls.task_ended(message)
            case "api_retry":
                cause = f"HTTP {message['error_status']}" if message.get("error_status") else "no answer"
                attempt = f"{message['attempt']} of {message['max_retries']}"
                self._out.notice(pb.Notice.RETRY, f"The model call failed ({cause}). Retry {attempt}.")
            case "informational" | "notification":
                kind = pb.Notice.WARNING if message.get("level") == "warning" else pb.Notice.INFO
                self._out.notice(kind, message.get("content") or message["text"])
            case subtype if subtype not in _NOISE:
                self._out.unmapped(f"unknown system message {subtype}")

    def _compacted(self, item: pb.Item) -> None:
        self._out.complete_item(self._compaction or f"compaction:{next(self._numbers)}", item)
        self._compaction = ""

    # The end of a turn.

    def _prompt_moved(self, prompt_id: str, state: str) -> None:
        if prompt_id not in self._queued or state == "queued":
            return
        self._queued.remove(prompt_id)
        if state == "started":
            self._taken_up.add(prompt_id)
        else:
            self._outcome = CANCELLED
            self._finish_if_done()

    def _result(self, result: Json) -> None:
        if not self._is_ready:
            self._start_failed(failure_text(result), resuming=bool(self._setup.resume_token))
            return
        self._messages.close_stream()
        self._usage.report_total(result)
        outcome = outcome_of(result, self._api_error)
        self._api_error = self._compaction = ""
        answered = self._taken_up | self._queued.intersection(result.get("user_message_uuids", ()))
        self._queued -= answered
        self._taken_up.clear()
        if answered and not self._queued:
            self._outcome = outcome
            self._finish_if_done()
            return
        if error := outcome[1]:
            self._out.notice(pb.Notice.WARNING, error.message)
        if not answered and not self._outcome:
            self._calls.close_todos("")

    def _finish_if_done(self) -> None:
        # A turn's end closes its requests, so it waits for those of sub-agents in the background.
        if self._outcome and not (self._queued or self._taken_up or self._its_requests):
            (stop_reason, error), self._outcome = self._outcome, None
            self._out.finish(stop_reason, error, self._calls.end_turn())

    def _start_failed(self, cause: str, *, resuming: bool = False) -> None:
        if resuming:
            self._out.forget(cause)
        else:
            self._out.fail(pb.TurnError(kind=pb.TurnError.START_FAILED, message=cause))

    # Control requests.

    def _asked(self, key: str, request: Json) -> None:
        if request["subtype"] != "can_use_tool":
            self._refuse(key, f"unknown control request {request['subtype']}")
            return
        self._its_requests[key] = request
        self._ask_or_refuse(key, request)

    def _ask_or_refuse(self, key: str, request: Json) -> None:
        try:
            self._ask(key, request)
        except (KeyError, TypeError, AttributeError) as error:
            del self._its_requests[key]
            self._refuse(key, f"malformed permission request: {error!r}")

    def _ask(self, key: str, request: Json) -> None:
        name, arguments, item_key = request["tool_name"], request["input"], request["tool_use_id"]
        call = self._calls.start(item_key, name, arguments, self._calls.key_of_task(request.get("agent_id")))
        if call is None:
            self.resolve(key, True, "")
        elif name == "AskUserQuestion":
            self._out.ask_question(key, item_key, question_parts(arguments))
        elif name == "ExitPlanMode":
            self._out.propose_plan(key, item_key, arguments.get("plan", ""))
        else:
            self._out.ask_permission(key, item_key, call)

    def _respond(self, key: str, response: Json) -> None:
        if self._its_requests.pop(key, None):
            self._send_response(key, subtype="success", response=response)
            self._finish_if_done()

    def _refuse(self, key: str, reason: str) -> None:
        """With no response it would wait for ever."""
        self._send_response(key, subtype="error", error=reason)
        self._out.unmapped(reason)

    def _send_response(self, key: str, **response: object) -> None:
        self._out.send({"type": "control_response", "response": {"request_id": key, **response}})

    def _request(self, subtype: str, on_success: Callable[[Json], None], **fields: object) -> None:
        key = f"sandlot-{next(self._numbers)}"
        self._our_requests[key] = on_success
        self._out.send(
            {"type": "control_request", "request_id": key, "request": {"subtype": subtype, **fields}}
        )

    def _responded(self, response: Json) -> None:
        on_success = self._our_requests.pop(response["request_id"])
        if response["subtype"] == "success":
            on_success(response.get("response") or {})
        elif self._is_ready:
            self._out.notice(pb.Notice.WARNING, f"Claude Code refused a request: {response['error']}")
        else:
            self._start_failed(response["error"])


def _mcp_config(server: pb.McpServer) -> Json:
    if server.url:
        return {
            "type": "http",
            "url": server.url,
            "headers": dict(server.headers),
            "timeout": MCP_CALL_SECONDS * 1000,
            "alwaysLoad": server.name == OWN_MCP_SERVER,  # or the model would have to search for its tools
        }
    command, *arguments = server.command
    return {"type": "stdio", "command": command, "args": arguments, "env": dict(server.env)}
