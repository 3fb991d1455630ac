"""The handshake, and which part of a turn each of OpenCode's events goes to."""

import itertools
from collections.abc import Callable
from urllib.parse import quote

from sandlot import v1 as pb
from sandlot_server.agents.contract import Answers, Json, Output, Prompt, Setup
from sandlot_server.agents.json_rpc import JsonRpcPeer
from sandlot_server.agents.opencode.launch import PLAIN_EFFORT, chosen_model
from sandlot_server.agents.opencode.turn import Turn, call_error

# Events about OpenCode's own housekeeping, and those that repeat what another says.
_NOISE = (
    "catalog.", "file.", "installation.", "integration.", "lsp.", "mcp.tools.", "models-dev.", "plugin.",
    "project.", "question.re", "reference.", "server.connected", "session.created", "session.diff",
    "session.idle", "session.next.", "tui.", "vcs.",
)  # fmt: skip


class OpenCodeTranslator:
    def __init__(self, setup: Setup, out: Output) -> None:
        self._setup = setup
        self._out = out
        self._peer = JsonRpcPeer(out.send)
        self._session_id = ""
        self._models: list[pb.Model] = []
        self._choice: Json = {}
        self._unusable = ""  # why no prompt can be run; models can still be listed
        self._marks = itertools.count(1)
        self._use(self._new_turn())

    def start(self) -> None:
        self._request("GET /config/providers", {}, self._on_providers)

    def receive(self, message: Json) -> None:
        kind = message.get("type")
        if handler := self._handlers.get(kind):
            handler(message["properties"])
        elif kind is None:
            if not self._peer.deliver(message):
                self._out.unmapped("neither an event nor a reply")
        elif not kind.startswith(_NOISE):
            self._out.unmapped(f"unknown event {kind}")

    def prompt(self, prompt: Prompt) -> None:
        if self._unusable:
            self._out.fail(pb.TurnError(kind=pb.TurnError.START_FAILED, message=self._unusable))
            return
        self._use(self._new_turn())
        self._turn.prompt(prompt)

    def steer(self, prompt: Prompt) -> None:
        self._turn.steer(prompt)

    def interrupt(self) -> None:
        self._turn.interrupt()

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        self._turn.requests.resolve(key, allowed, message)

    def answer(self, key: str, answers: Answers) -> None:
        self._turn.requests.answer(key, answers)

    def list_models(self) -> None:
        self._out.offer_models(self._models)

    def _new_turn(self) -> Turn:
        return Turn(self._session_id, self._choice, self._marks, self._setup.session, self._peer, self._out)

    def _use(self, turn: Turn) -> None:
        self._turn = turn
        self._handlers: dict[object, Callable[[Json], None]] = {
            "message.part.delta": turn.transcript.on_delta,
            "message.part.updated": turn.on_part,
            "todo.updated": turn.transcript.on_todos,
            "session.compacted": turn.transcript.on_compacted,
            "permission.asked": turn.requests.on_permission_asked,
            "permission.replied": turn.requests.on_permission_replied,
            "question.asked": turn.requests.on_question_asked,
            "message.updated": turn.on_message,
            "session.status": turn.on_status,
            "session.error": turn.on_error,
            "session.updated": turn.on_session_updated,
        }

    def _request(self, method: str, body: Json, on_result: Callable[[Json], None]) -> None:
        self._peer.request(method, body, on_result, lambda error: self._out.fail(call_error(error)))

    def _on_providers(self, result: Json) -> None:
        catalogue = {provider["id"]: provider["models"] for provider in result["providers"]}
        self._models = [
            pb.Model(
                id=name if self._setup.endpoint else f"{provider}/{name}",
                title=model["name"],
                efforts=[variant for variant in model.get("variants", ()) if variant != PLAIN_EFFORT],
            )
            for provider, models in catalogue.items()
            for name, model in models.items()
        ]
        self._choose(catalogue, result["default"])
        if self._setup.session.mcp_servers:
            self._request("GET /mcp", {}, self._on_mcp_servers)
        else:
            self._open_session()

    def _choose(self, catalogue: dict[str, Json], defaults: dict[str, str]) -> None:
        """Every prompt names its model, or a resumed session would keep the one it had."""
        provider, name = chosen_model(self._setup)
        provider = provider or next(iter(defaults), "")
        name = name or defaults.get(provider, "")
        if name not in catalogue.get(provider, {}):
            known = f"no model {provider}/{name}" if name else "no model"
            self._unusable = f"OpenCode has {known}. Log in to its provider, or give the session an endpoint."
            return
        self._choice = {"model": {"providerID": provider, "modelID": name}}
        if effort := self._setup.session.effort:
            # OpenCode ignores a variant that the model lacks.
            variants = catalogue[provider][name].get("variants", {})
            self._choice["variant"] = effort if effort in variants else PLAIN_EFFORT
            if self._choice["variant"] not in variants:
                choices = ", ".join(variants) or "none"
                self._unusable = f"The model {name} has no effort {effort}. Its efforts are: {choices}."

    def _on_mcp_servers(self, servers: Json) -> None:
        for name, server in servers.items():
            if server["status"] != "connected":
                reason = server.get("error") or server["status"]
                self._out.notice(
                    pb.Notice.MCP_SERVER_FAILED, f"The MCP server {name} did not start: {reason}"
                )
        self._open_session()

    def _open_session(self) -> None:
        if not self._setup.resume_token:
            self._request("POST /session", {}, self._on_session)
            return
        self._peer.request(
            f"GET /session/{quote(self._setup.resume_token, safe='')}",
            {},
            self._on_old_session,
            lambda error: self._out.forget(call_error(error).message),
        )

    def _on_old_session(self, session: Json) -> None:
        if session["directory"] == self._setup.session.cwd:
            self._on_session(session)
        else:
            self._out.forget(f"OpenCode's session could not be moved from {session['directory']}.")

    def _on_session(self, session: Json) -> None:
        self._session_id = session["id"]
        self._marks = itertools.count(session["time"]["updated"])  # past those of earlier processes
        self._out.remember(self._session_id)
        self._out.ready()
