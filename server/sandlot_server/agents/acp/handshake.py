"""From a new process to a session with the settings asked for, or to a failure that says which it lacks."""

from collections.abc import Callable, Mapping

from sandlot import v1 as pb
from sandlot_server.agents.acp import habits
from sandlot_server.agents.acp.failures import AUTH_REQUIRED, describe, failure
from sandlot_server.agents.acp.fields import table, text
from sandlot_server.agents.acp.settings import Selector, Settings
from sandlot_server.agents.contract import Json, Output
from sandlot_server.agents.json_rpc import JsonRpcPeer
from sandlot_server.errors import suggest

PROTOCOL_VERSION = 1

# No files and no terminals: the agent is inside the sandbox, and uses its own.
_CLIENT_CAPABILITIES = {
    "fs": {"readTextFile": False, "writeTextFile": False},
    "terminal": False,
    "elicitation": {"form": {}},
    "subagents": {},
}


class Handshake:
    def __init__(self, rpc: JsonRpcPeer, out: Output, wanted: pb.Session, session_id: str) -> None:
        self._rpc, self._out = rpc, out
        self.wanted = wanted
        self.session_id = session_id  # given: the session to resume
        self.login: Json = {}  # the params of `authenticate`, tried once if the agent asks for it
        self.mode: str | None = None  # one of the agent's own, to work in; None finds one in which it asks
        self.banner = ""
        self._options: Json = {}
        self.capabilities: Json = {}
        self.settings = Settings()

    def start(self) -> None:
        params = {"protocolVersion": PROTOCOL_VERSION, "clientCapabilities": _CLIENT_CAPABILITIES}
        self._request("initialize", params, self._initialized)

    def _initialized(self, result: Json) -> None:
        self.capabilities = table(result.get("agentCapabilities"))
        self._options = habits.session_options(result, self.wanted.trust_workspace)
        version = result.get("protocolVersion", PROTOCOL_VERSION)
        remote = [server.name for server in self.wanted.mcp_servers if not server.command]
        if str(version) != str(PROTOCOL_VERSION):
            self._fail(f"The agent speaks version {version} of ACP. Use a build that speaks version 1.")
        elif remote and not self._speaks_http():
            self._fail(f"The agent cannot reach MCP servers over HTTP. Give {remote[0]} a command instead.")
        else:
            self._open()

    def _speaks_http(self) -> bool:
        return bool(table(self.capabilities.get("mcpCapabilities")).get("http"))

    @property
    def resume_method(self) -> str:
        if table(self.capabilities.get("sessionCapabilities")).get("resume") not in (None, False):
            return "session/resume"
        return "session/load" if self.capabilities.get("loadSession") else ""

    def _open(self) -> None:
        servers = [_mcp_server(server, self._speaks_http()) for server in self.wanted.mcp_servers]
        params = {"cwd": self.wanted.cwd, "mcpServers": servers, **self._options}
        if not self.session_id:
            self._rpc.request("session/new", params, self._opened, self._not_opened)
            return
        params["sessionId"] = self.session_id
        if self.resume_method:
            self._rpc.request(self.resume_method, params, self._opened, self._not_opened)
        else:
            self._out.forget("The agent offers neither session/resume nor session/load.")

    def _not_opened(self, error: Json) -> None:
        needs_login = error.get("code") == AUTH_REQUIRED
        if needs_login and self.login:
            login, self.login = self.login, {}
            self._request("authenticate", login, lambda _: self._open())
        elif self.session_id and not needs_login:
            self._out.forget(describe(error))
        else:
            self._refused("to open a session", error)

    def _opened(self, result: Json) -> None:
        self.session_id = self.session_id or text(result.get("sessionId"))
        self.settings.read(result)
        self.banner = habits.banner(result)
        if self.session_id:
            self._select("model", self.settings.model, self.wanted.model, self._select_effort)
        else:
            self._fail("The agent answered session/new with no sessionId.")

    def _select_effort(self) -> None:
        self._select(
            "effort", self.settings.effort, self.wanted.effort, lambda: self.select_mode(self._out.ready)
        )

    def select_mode(self, then: Callable[[], None]) -> None:
        if self.mode and not self.settings.mode:  # it may take one that it does not list
            params = {"sessionId": self.session_id, "modeId": self.mode}
            self._request("session/set_mode", params, lambda _: then())
        else:
            mode = self.settings.asking_mode() if self.mode is None else self.mode
            self._select("mode", self.settings.mode, mode, then)

    @property
    def has_left_its_mode(self) -> bool:
        wanted = self.settings.asking_mode() if self.mode is None else self.mode
        return bool(wanted and self.settings.mode and self.settings.mode.current != wanted)

    def _select(self, setting: str, selector: Selector | None, value: str, then: Callable[[], None]) -> None:
        if not value or (selector and selector.current == value):
            then()
        elif selector is None:
            self._fail(f"The agent offers no choice of {setting}. Leave the session's {setting} unset.")
        elif value not in selector.choices:
            self._fail(f"The agent has no {setting} {value}. {suggest(value, selector.choices)}")
        else:

            def selected(result: Json) -> None:
                selector.current = value
                self.settings.read(result)
                then()

            params = {"sessionId": self.session_id, **selector.params, selector.value_field: value}
            self._request(selector.method, params, selected)

    def _request(self, method: str, params: Json, then: Callable[[Json], None]) -> None:
        self._rpc.request(method, params, then, lambda error: self._refused(method, error))

    def _refused(self, what: str, error: Json) -> None:
        cause = failure(error, pb.TurnError.START_FAILED)
        cause.message = f"The agent refused {what}: {cause.message}"
        self._out.fail(cause)

    def _fail(self, message: str) -> None:
        self._out.fail(pb.TurnError(kind=pb.TurnError.START_FAILED, message=message))


def _mcp_server(server: pb.McpServer, speaks_http: bool) -> Json:
    if server.url and speaks_http:
        return {"type": "http", "name": server.name, "url": server.url, "headers": _pairs(server.headers)}
    command, *args = server.command
    return {"name": server.name, "command": command, "args": args, "env": _pairs(server.env)}


def _pairs(values: Mapping[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in sorted(values.items())]
