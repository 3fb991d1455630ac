"""Speaks Pi's RPC mode: the handshake, and Pi's runs as one turn of Sandlot's."""

import itertools
from collections.abc import Callable

from sandlot import v1 as pb
from sandlot_server.agents.contract import Answers, Json, Output, Prompt, Setup
from sandlot_server.agents.pi.launch import EFFORTS, UNLISTED, VENDORS, model_of, resume_token
from sandlot_server.agents.pi.work import Work

DEFAULT_EFFORT = "medium"

_NOISE = frozenset(
    {
        "agent_end",
        "auto_retry_end",
        "entry_appended",
        "message_start",
        "queue_update",
        "session_info_changed",
        "summarization_retry_attempt_start",
        "summarization_retry_finished",
        "thinking_level_changed",
        "turn_end",
        "turn_start",
    }
)
_DIALOGS = ("confirm", "editor", "input", "select")
_MCP_PROBLEMS = "MCP servers need attention:"


class PiTranslator:
    def __init__(self, setup: Setup, out: Output) -> None:
        self._setup = setup
        self._out = out
        self._work = work = Work(out, setup.session)
        self._ids = itertools.count(1)
        self._waiting: dict[str, tuple[Callable[[Json], None], Callable[[str], None]]] = {}
        self._token = ""

        self._prompted = False  # from `prompt` to `finish`
        self._unsent: list[Prompt] = []
        self._sending = False
        self._held = False  # the run took no input, as while it compacts
        self._running = False

        self._handlers: dict[str, Callable[[Json], None]] = {
            "message_update": work.message_update,
            "message_end": work.message_end,
            "tool_execution_start": work.tool_start,
            "tool_execution_update": work.tool_update,
            "tool_execution_end": work.tool_end,
            "compaction_start": work.compaction_start,
            "compaction_end": self._compaction_end,
            "agent_start": self._run_started,
            "agent_settled": self._run_settled,
            "auto_retry_start": self._retry,
            "summarization_retry_scheduled": self._retry,
            "extension_ui_request": self._ui_request,
            "extension_error": self._extension_error,
            "response": self._response,
        }

    def receive(self, message: Json) -> None:
        if handler := self._handlers.get(message["type"]):
            handler(message)
        elif message["type"] not in _NOISE:
            self._out.unmapped("an unknown event")

    def _call(
        self,
        command: Json,
        on_data: Callable[[Json], None] = lambda _: None,
        on_error: Callable[[str], None] | None = None,
    ) -> None:
        command_id = str(next(self._ids))
        self._waiting[command_id] = on_data, on_error or self._fail
        self._out.send({"id": command_id, **command})

    def _response(self, message: Json) -> None:
        on_data, on_error = self._waiting.pop(message["id"])
        if message["success"]:
            on_data(message.get("data") or {})
        else:
            on_error(message["error"])

    def _fail(self, error: str) -> None:
        self._out.fail(_rejection(error))

    # The handshake

    def start(self) -> None:
        if not (endpoint := self._setup.endpoint):
            self._set_effort({})
            return

        # Not `--model`, which takes any model whose name is similar.
        def choose(provider: str, on_error: Callable[[str], None] | None = None) -> None:
            command = {"type": "set_model", "provider": provider, "modelId": model_of(self._setup)}
            self._call(command, self._set_effort, on_error)

        choose(VENDORS[endpoint.api].provider, lambda _: choose(UNLISTED))

    def _set_effort(self, _: Json) -> None:
        command = {"type": "set_thinking_level", "level": self._setup.session.effort or DEFAULT_EFFORT}
        self._call(command, lambda _: self._call({"type": "get_state"}, self._check_state))

    def _check_state(self, state: Json) -> None:
        session = self._setup.session
        self._token = resume_token(state["sessionFile"], session.cwd)
        if self._setup.resume_token and not state["messageCount"]:
            self._out.forget("Pi has no record of the conversation.")
        elif session.effort and session.effort != state["thinkingLevel"]:
            model = _model(state["model"], "")
            message = f"{model.id} does not take the effort {session.effort}. Use {', '.join(model.efforts)}."
            self._out.fail(pb.TurnError(kind=pb.TurnError.START_FAILED, message=message))
        else:
            if self._setup.resume_token:
                self._out.remember(self._token)
            self._out.ready()

    def list_models(self) -> None:
        def offer(data: Json) -> None:
            if endpoint := self._setup.endpoint:
                provider = VENDORS[endpoint.api].provider or UNLISTED
                models = [_model(model, "") for model in data["models"] if model["provider"] == provider]
            else:
                models = [_model(model, f"{model['provider']}/") for model in data["models"]]
            self._out.offer_models(models)

        self._call({"type": "get_available_models"}, offer)

    # The turn

    def prompt(self, prompt: Prompt) -> None:
        self._prompted, self._work.cancelled, self._work.ending = True, False, (pb.Turn.COMPLETED, None)
        self.steer(prompt)

    def steer(self, prompt: Prompt) -> None:
        self._unsent.append(prompt)
        self._advance()

    def interrupt(self) -> None:
        self._work.cancelled = True
        self._abort_if_cancelled()
        self._advance()

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        self._work.resolve(key, allowed, message)

    def answer(self, key: str, answers: Answers) -> None:
        self._work.answer(key, answers)

    def _advance(self) -> None:
        """Takes the next step. Input that misses one of Pi's runs starts another."""
        if not self._prompted or self._sending:
            return
        work = self._work
        stopped = work.cancelled or (not self._running and work.ending[0] != pb.Turn.COMPLETED)
        if self._unsent and not (stopped or self._held):
            self._send(self._unsent.pop(0))
        elif not self._running:
            self._prompted, self._unsent = False, []
            work.end_turn()
            self._out.finish(*((pb.Turn.CANCELLED, None) if work.cancelled else work.ending))

    def _send(self, prompt: Prompt) -> None:
        def accepted(data: Json) -> None:
            self._sending = False
            self._running |= data["disposition"] == "started"
            self._abort_if_cancelled()
            self._advance()

        def rejected(error: str) -> None:
            self._sending = False
            if self._running:
                self._unsent.insert(0, prompt)
                self._held = True
            else:
                self._work.ending = pb.Turn.FAILED, _rejection(error)
            self._advance()

        images = [
            {"type": "image", "mimeType": image.media_type, "data": image.base64} for image in prompt.images
        ]
        text = f" {prompt.text}" if prompt.text.startswith("/") else prompt.text  # or it would be a command
        self._sending = True
        command = {"type": "prompt", "message": text, "images": images, "streamingBehavior": "steer"}
        self._call(command, accepted, rejected)

    def _abort_if_cancelled(self) -> None:
        """Repeated at each step, because an abort does nothing to a run that is still being prepared."""
        if self._work.cancelled:
            self._call({"type": "clear_queue"})
            self._call({"type": "abort"})

    # Events

    def _run_started(self, _: Json) -> None:
        self._running = True
        self._out.remember(self._token)
        self._abort_if_cancelled()

    def _run_settled(self, _: Json) -> None:
        self._running = self._held = False
        self._advance()

    def _compaction_end(self, message: Json) -> None:
        self._work.compaction_end(message)
        self._held = False
        self._advance()

    def _retry(self, message: Json) -> None:
        text = f"Retry {message['attempt']} of {message['maxAttempts']}: {message['errorMessage']}"
        self._out.notice(pb.Notice.RETRY, text)

    def _extension_error(self, message: Json) -> None:
        self._out.notice(pb.Notice.WARNING, f"An extension of Pi failed: {message['error']}")

    def _ui_request(self, message: Json) -> None:
        if message["method"] in _DIALOGS:
            self._work.dialog(message["id"], message["title"])
        elif message["method"] == "notify":  # the other methods draw on a terminal
            text = message["message"]
            if text.startswith(_MCP_PROBLEMS):
                problems = text.removeprefix(_MCP_PROBLEMS).removesuffix("Run /mcp to fix.").strip()
                for problem in problems.split("\n  "):
                    self._out.notice(pb.Notice.MCP_SERVER_FAILED, f"The MCP server {problem}")
            else:
                is_info = message.get("notifyType", "info") == "info"
                self._out.notice(pb.Notice.INFO if is_info else pb.Notice.WARNING, text)


def _rejection(error: str) -> pb.TurnError:
    no_key = error.startswith(("No API key", "Authentication failed"))
    kind = pb.TurnError.AUTH if no_key else pb.TurnError.AGENT_ERROR
    return pb.TurnError(kind=kind, message=f"Pi said: {error}")


def _model(model: Json, prefix: str) -> pb.Model:
    # The two highest levels must be named in the model's map; the others are there unless it says null.
    levels = {"xhigh": None, "max": None, **(model.get("thinkingLevelMap") or {})}
    efforts = [level for level in EFFORTS if levels.get(level, level)] if model["reasoning"] else ["off"]
    return pb.Model(id=prefix + model["id"], title=model["name"], efforts=efforts)
