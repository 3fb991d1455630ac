"""Speaks the app-server protocol: the handshake, and Codex's turns as one turn of Sandlot's."""

import hashlib
from collections.abc import Callable

from sandlot import v1 as pb
from sandlot_server.agents import question_tool
from sandlot_server.agents.codex.failures import describe, ending_of, rejection
from sandlot_server.agents.codex.launch import thread_settings
from sandlot_server.agents.codex.requests import Requests, developer_note
from sandlot_server.agents.codex.work import Thread, Work
from sandlot_server.agents.contract import Answers, Ending, Json, Output, Prompt, Setup
from sandlot_server.agents.json_rpc import JsonRpcPeer

Handler = Callable[[Json], None]

# Codex is asked not to send these: other messages say the same, or they serve its own interfaces.
NOISE = (
    "account/rateLimits/updated",
    "account/updated",
    "item/commandExecution/terminalInteraction",
    "item/fileChange/outputDelta",
    "item/fileChange/patchUpdated",
    "item/mcpToolCall/progress",
    "model/safetyBuffering/updated",
    "model/verification",
    "remoteControl/status/changed",
    "skills/changed",
    "thread/closed",
    "thread/compacted",
    "thread/goal/cleared",
    "thread/name/updated",
    "thread/readState/changed",
    "thread/settings/updated",
    "thread/status/changed",
    "turn/diff/updated",
    "turn/moderationMetadata",
)
_QUESTION_TOOL = {
    "type": "function",
    "name": question_tool.NAME,
    "description": question_tool.DESCRIPTION,
    "inputSchema": question_tool.SCHEMA,
}


class CodexTranslator:
    def __init__(self, setup: Setup, out: Output) -> None:
        self._setup = setup
        self._out = out
        self._peer = JsonRpcPeer(out.send)
        self._work = work = Work(out, setup.session.cwd)
        self._requests = Requests(out, self._peer, work)
        self._digest = hashlib.sha256(setup.session.system_prompt.encode()).hexdigest()[:16]
        self._warnings: set[str] = set()

        self._prompted = False  # from `prompt` to `finish`
        self._unsent: list[Json] = []  # input that Codex has not accepted yet
        self._awaited = 0  # how many things Codex must report before the next step
        self._starting = False
        self._unsteerable: str | None = None  # the id of a turn that took no more input
        self._cancelled = False
        self._ending: Ending = pb.Turn.COMPLETED, None

        self._handlers: dict[str, Handler] = {
            "item/agentMessage/delta": work.delta,
            "item/commandExecution/outputDelta": work.delta,
            "item/reasoning/summaryTextDelta": work.reasoning_delta,
            "item/reasoning/textDelta": work.reasoning_delta,
            "item/reasoning/summaryPartAdded": work.reasoning_part_added,
            "item/started": work.item_started,
            "item/completed": work.item_completed,
            "turn/plan/updated": work.plan_updated,
            "thread/tokenUsage/updated": work.usage_updated,
            "thread/started": lambda params: None,
            "turn/started": self._turn_started,
            "turn/completed": self._turn_completed,
            "serverRequest/resolved": self._requests.withdraw,
            "error": self._error,
            "warning": self._warning,
            "configWarning": self._warning,
            "deprecationNotice": self._warning,
            "model/rerouted": self._rerouted,
            "mcpServer/startupStatus/updated": self._mcp_status,
        }

    def receive(self, message: Json) -> None:
        method = message.get("method")
        if method is None:
            if not self._peer.deliver(message):
                self._out.unmapped("a response to no request")
        elif "id" in message:
            self._requests.receive(message["id"], method, message.get("params") or {})
        elif handler := self._handlers.get(method):
            handler(message["params"])
        elif method not in NOISE:
            self._out.unmapped("an unknown notification")

    # The handshake

    def start(self) -> None:
        params = {
            "clientInfo": {"name": "sandlot", "version": "1"},
            "capabilities": {"experimentalApi": True, "optOutNotificationMethods": NOISE},
        }
        self._peer.request("initialize", params, self._initialized, self._fail)

    def _initialized(self, _: Json) -> None:
        self._peer.notify("initialized", {})
        session = self._setup.session
        # Codex loads the skills of a workspace that it does not trust too, unless each is switched off.
        if self._setup.repository.settings and not session.trust_workspace:
            self._peer.request("skills/list", {"cwds": [session.cwd]}, self._open_thread, self._fail)
        else:
            self._open_thread({"data": []})

    def _open_thread(self, skills: Json) -> None:
        found = [skill for folder in skills["data"] for skill in folder["skills"]]
        settings = thread_settings(self._setup, [each["path"] for each in found if each["scope"] == "repo"])
        if thread_id := self._setup.resume_token.partition(" ")[0]:
            self._peer.request(
                "thread/resume",
                {**settings, "threadId": thread_id, "cwd": self._setup.session.cwd, "excludeTurns": True},
                self._thread_opened,
                lambda error: self._out.forget(rejection(error).message),
            )
        else:
            params = {**settings, "dynamicTools": [_QUESTION_TOOL]}
            self._peer.request("thread/start", params, self._thread_opened, self._fail)

    def _thread_opened(self, result: Json) -> None:
        self._work.root.id, self._work.root.model = result["thread"]["id"], result["model"]
        token, instructions = self._setup.resume_token, self._setup.session.system_prompt
        if not token or token.endswith(self._digest):
            self._out.ready()
            return
        # A thread's first instructions are part of its history, and new ones apply only after a compaction.
        text = (
            f"These instructions replace those that the application gave before:\n\n{instructions or 'None.'}"
        )
        note = developer_note(self._work.root.id, text)
        self._peer.request("thread/inject_items", note, lambda _: self._out.ready(), self._fail)

    def _fail(self, error: Json) -> None:
        self._out.fail(rejection(error))

    def list_models(self) -> None:
        def offer(result: Json) -> None:
            self._out.offer_models([_model(model) for model in result["data"]])

        self._peer.request("model/list", {"limit": 1000}, offer, self._fail)

    # The turn

    def prompt(self, prompt: Prompt) -> None:
        self._prompted, self._cancelled, self._ending = True, False, (pb.Turn.COMPLETED, None)
        self.steer(prompt)

    def steer(self, prompt: Prompt) -> None:
        self._unsent.append({"type": "text", "text": prompt.text})
        for image in prompt.images:
            self._unsent.append({"type": "image", "url": image.data_url})
        self._advance()

    def interrupt(self) -> None:
        self._cancelled, self._ending = True, (pb.Turn.CANCELLED, None)
        for thread in (self._work.root, *self._work.busy_children()):
            self._interrupt(thread)
        self._advance()

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        self._requests.resolve(key, allowed, message)

    def answer(self, key: str, answers: Answers) -> None:
        self._requests.answer(key, answers)

    def _advance(self) -> None:
        """Takes the next step. Input that misses one of Codex's turns starts another."""
        if not self._prompted or self._starting or self._awaited:
            return
        turn_id = self._work.root.turn_id
        if self._unsent and self._ending[0] == pb.Turn.COMPLETED and turn_id != self._unsteerable:
            self._send_input()
        elif turn_id or (self._cancelled and self._work.busy_children()):
            return
        elif self._cancelled and (commands := self._work.abandon_commands()):
            for thread_id, item_ids in commands.items():
                self._kill_commands(thread_id, item_ids)
        else:
            self._prompted, self._unsent = False, []
            self._out.finish(*self._ending, detached=self._work.end_turn())

    def _send_input(self) -> None:
        root = self._work.root
        turn_id, parts, self._unsent = root.turn_id, self._unsent, []

        def not_started(error: Json) -> None:
            self._starting, self._ending = False, (pb.Turn.FAILED, rejection(error))
            self._advance()

        def not_steered(error: Json) -> None:
            self._unsent[:0] = parts
            self._unsteerable = turn_id

        if turn_id:
            params = {"threadId": root.id, "expectedTurnId": turn_id, "input": parts}
            self._await("turn/steer", params, _ignore, not_steered)
        else:
            self._starting = True
            self._peer.request("turn/start", {"threadId": root.id, "input": parts}, _ignore, not_started)

    def _interrupt(self, thread: Thread) -> None:
        if thread.turn_id:
            params = {"threadId": thread.id, "turnId": thread.turn_id}
            self._peer.request("turn/interrupt", params, _ignore, _ignore)

    def _kill_commands(self, thread_id: str, item_ids: set[str]) -> None:
        """An interrupt leaves commands running. Those of earlier turns are meant to."""

        def kill(result: Json) -> None:
            for terminal in result["data"]:
                if terminal["itemId"] in item_ids:
                    params = {"threadId": thread_id, "processId": terminal["processId"]}
                    self._await("thread/backgroundTerminals/terminate", params, _ignore, self._fail)

        self._await("thread/backgroundTerminals/list", {"threadId": thread_id}, kill, self._fail)

    def _await(self, method: str, params: Json, on_result: Handler, on_error: Handler) -> None:
        """Makes a request that the turn cannot end without."""

        def then_advance(handler: Handler) -> Handler:
            def handle(reply: Json) -> None:
                self._awaited -= 1
                handler(reply)
                self._advance()

            return handle

        self._awaited += 1
        self._peer.request(method, params, then_advance(on_result), then_advance(on_error))

    # Notifications

    def _turn_started(self, params: Json) -> None:
        thread = self._work.thread(params["threadId"])
        thread.turn_id = params["turn"]["id"]
        if thread is self._work.root:
            self._starting = False
            self._out.remember(f"{thread.id} {self._digest}")  # a thread with no turn cannot be resumed
        else:
            self._work.child_started(thread)
        if self._cancelled and self._prompted:
            self._interrupt(thread)
        self._advance()

    def _turn_completed(self, params: Json) -> None:
        thread = self._work.thread(params["threadId"])
        thread.turn_id = ""
        ending = ending_of(params["turn"])
        self._work.complete_plan(thread)
        if thread is not self._work.root:
            self._work.child_ended(thread, ending)
        elif not self._cancelled:
            self._ending = ending
        self._advance()

    def _error(self, params: Json) -> None:
        if params["willRetry"]:  # otherwise the turn's end repeats it
            self._out.notice(pb.Notice.RETRY, describe(params["error"]))

    def _warning(self, params: Json) -> None:
        text = params.get("message") or params["summary"]
        if text not in self._warnings:
            self._warnings.add(text)
            self._out.notice(pb.Notice.WARNING, text)

    def _rerouted(self, params: Json) -> None:
        self._work.thread(params["threadId"]).model = params["toModel"]
        self._out.notice(pb.Notice.INFO, f"The provider switched the model to {params['toModel']}.")

    def _mcp_status(self, params: Json) -> None:
        if params["status"] == "failed":
            message = f"The MCP server {params['name']} did not start: {params['error']}"
            self._out.notice(pb.Notice.MCP_SERVER_FAILED, message)


def _ignore(_: Json) -> None:
    pass


def _model(model: Json) -> pb.Model:
    return pb.Model(
        id=model["model"],
        title=model["displayName"],
        description=model["description"],
        efforts=[option["reasoningEffort"] for option in model["supportedReasoningEfforts"]],
    )
