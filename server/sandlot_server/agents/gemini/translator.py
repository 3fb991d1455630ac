"""What Gemini CLI says in its own way: tool names, exit codes, retries, usage and errors."""

import json
import re

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import integer, table, tables, text
from sandlot_server.agents.acp.items import THOUGHT, Items
from sandlot_server.agents.acp.translator import AcpTranslator
from sandlot_server.agents.contract import Json, Output, Setup
from sandlot_server.agents.gemini.compaction import COMPACTED
from sandlot_server.agents.gemini.launch import CHAT_ID
from sandlot_server.agents.gemini.mcp_failures import MCP_FAILED
from sandlot_server.agents.mapping import provider_error
from sandlot_server.sandboxes.commands import shell_exit_code

_NO_SUBJECT = "****\n"  # a thought starts with its subject in bold
_RETRY = re.compile(r"\[Retry (\d+)/(\d+)\] ")
_COMMAND_RESULT = re.compile(
    r"Output: (?P<output>.*?)(?:\nExit Code: (?P<code>\d{1,3}))?(?:\nSignal: (?P<signal>\d{1,2}))?"
    r"(?:\nBackground PIDs: [\d, ]+)?\nProcess Group PGID: \d+",
    re.DOTALL,
)


class GeminiTranslator(AcpTranslator):
    def __init__(self, setup: Setup, out: Output) -> None:
        super().__init__(setup, out)
        self._compactions = 0
        self._tokens = 0  # of the running prompt
        self._last_retry = ""  # why a call is on its last attempt, until that has a whole reply
        self.handshake.session_id = CHAT_ID
        # The model is on the command line, which also takes those that Gemini CLI does not list.
        self.handshake.wanted = pb.Session(cwd=setup.session.cwd, mcp_servers=setup.session.mcp_servers)
        if endpoint := setup.endpoint:
            secret = {"api-key": endpoint.api_key, "gateway": {"baseUrl": endpoint.base_url}}
            self.handshake.login = {"methodId": "gemini-api-key", "_meta": secret}

    def read_call(self, fields: Json) -> pb.ToolCall:
        diffs = [diff | {"oldText": None} if _adds(diff) else diff for diff in tables(fields.get("diffs"))]
        call = super().read_call(fields | {"name": _tool_name(fields), "diffs": diffs})
        if call.category == pb.ToolCall.COMMAND:
            call.command.line = call.title
            if result := _COMMAND_RESULT.fullmatch(call.output):
                call.output = "" if result["output"] == "(empty)" else result["output"]
                call.command.exit_code = shell_exit_code(int(result["code"] or -int(result["signal"] or 0)))
        elif call.name == "google_web_search":
            call.category = pb.ToolCall.WEB
        return call

    def receive(self, message: Json) -> None:
        # Thoughts skip the short cut for chunks: `update` has to see each.
        if self.items.text_kind == THOUGHT:
            self.route(message)
        else:
            super().receive(message)

    def update(self, items: Items, update: Json) -> None:
        said = text(table(update.get("content")).get("text"))
        if update.get("sessionUpdate") != THOUGHT:
            super().update(items, update)
        elif (retry := _RETRY.match(said)) or table(update.get("_meta")).get("retry"):
            items.end_text()
            if retry and int(retry[1]) + 1 >= int(retry[2]):
                self._last_retry = _unwrap(said[retry.end() :]).partition(". Retrying")[0]
            self.out.notice(pb.Notice.RETRY, _unwrap(said.strip("_")))
        else:
            thought = said.removeprefix(_NO_SUBJECT)
            if thought == said and items.text_kind == THOUGHT:
                thought = f"\n\n{said}"
            items.chunk(THOUGHT, {"content": {"text": thought}})

    def notified(self, method: str, params: Json) -> None:
        if method == MCP_FAILED:
            self.out.notice(pb.Notice.MCP_SERVER_FAILED, text(params.get("message")))
        elif method == COMPACTED:
            self._compactions += 1
            compaction = pb.Compaction(tokens_before=integer(params.get("tokens_before")))
            self.out.complete_item(f"compaction/{self._compactions}", pb.Item(compaction=compaction))
        else:
            super().notified(method, params)

    def usage_update(self, update: Json) -> None:
        """Each model call reports only its input plus its output. The end of the prompt tells them apart."""
        self._last_retry = ""
        if used := integer(update.get("used")):
            self._tokens += used
            self.out.add_usage(pb.Usage(input_tokens=used), self.model())

    def settle_usage(self, result: Json) -> None:
        usage = table(result.get("usage"))
        names = "inputTokens", "cachedReadTokens", "outputTokens", "thoughtTokens"
        sent, cached, made, thought = (integer(usage.get(name)) or 0 for name in names)
        if sent or made:
            models = tables(table(table(result.get("_meta")).get("quota")).get("model_usage"))
            busiest = max(models, key=_input_tokens, default={})
            total = pb.Usage(input_tokens=sent, cached_input_tokens=cached, output_tokens=made + thought)
            self.out.settle_usage(total, text(busiest.get("model"), self.model()))
        elif self._tokens:  # it failed or was cancelled
            self.out.settle_usage(pb.Usage(input_tokens=self._tokens), self.model())
        self._tokens = 0

    def finish(self, reason: pb.Turn.StopReason.ValueType, error: pb.TurnError | None = None) -> None:
        """When every attempt's reply is broken, it still says `end_turn`."""
        cause, self._last_retry = self._last_retry, ""
        if cause and reason == pb.Turn.COMPLETED:
            reason, error = pb.Turn.FAILED, provider_error(None, f"The model gave no whole reply: {cause}")
        super().finish(reason, error)

    def prompt_failed(self, error: Json) -> None:
        super().prompt_failed(error | {"message": _unwrap(text(error.get("message")))})


def _unwrap(message: str) -> str:
    """The provider's words in place of its JSON, which can be nested."""
    start, end = message.find("{"), message.rfind("}") + 1
    try:
        words = json.loads(message[start:end])["error"]["message"]
        return message[:start] + _unwrap(words) + message[end:]
    except (ValueError, KeyError, TypeError, AttributeError):
        return message


def _input_tokens(model: Json) -> int:
    return integer(table(model.get("token_count")).get("input_tokens")) or 0


def _adds(diff: Json) -> bool:
    return table(diff.get("_meta")).get("kind") == "add"


def _tool_name(fields: Json) -> str:
    if mcp := table(table(table(fields.get("_meta")).get("gemini-cli")).get("mcp")):
        return f"mcp__{mcp.get('server_name')}__{mcp.get('tool_name')}"
    return text(fields.get("toolCallId")).partition("__")[0]
