"""One turn: its prompts, and knowing when and how it ended.

OpenCode's `idle` events come early, twice or not at all. What ends a turn is the reply to the prompt's own
call. That can overtake the last events, so a mark is then sent through the event stream, and awaited.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from sandlot import v1 as pb
from sandlot_server.agents.contract import Ending, Json, Output, Prompt
from sandlot_server.agents.json_rpc import JsonRpcPeer
from sandlot_server.agents.mapping import output_limit, provider_error
from sandlot_server.agents.opencode.requests import Requests
from sandlot_server.agents.opencode.transcript import Transcript

_MAX_BROKEN_REPLIES = 4


class Turn:
    def __init__(
        self,
        session_id: str,
        choice: Json,
        marks: Iterator[int],
        session: pb.Session,
        peer: JsonRpcPeer,
        out: Output,
    ) -> None:
        self._session_id = session_id
        self._choice = choice  # the model and its variant
        self._marks = marks
        self._peer = peer
        self._out = out
        self.transcript = Transcript(session, out)
        self.requests = Requests(self.transcript, session.cwd, out, self._reply)
        self._calls = 0
        self._mark = ""
        self._busy = False
        self._interrupted = False
        self._broken_replies = Counter[str]()  # in a row, by session
        self._gave_up = False
        self._held: list[Prompt] = []  # steering that could overtake the prompt
        self._asked = ""  # the latest user message
        self._steered = False
        self._last_answer: Json = {}
        self._last_step: Json = {}  # the same, but never a compaction's summary
        self._reported: Json | None = None  # the latest error event
        self._refusal: Json | None = None  # a prompt's call that failed

    def prompt(self, prompt: Prompt) -> None:
        parts: list[Json] = [{"type": "text", "text": prompt.text}]
        for image in prompt.images:
            parts.append({"type": "file", "mime": image.media_type, "url": image.data_url})
        self._run({"parts": parts})

    def steer(self, prompt: Prompt) -> None:
        """A second prompt joins the running loop, which reads it before its next model call."""
        self._steered = True
        if self._busy:
            self.prompt(prompt)
        else:
            self._held.append(prompt)

    def interrupt(self) -> None:
        self._interrupted = True
        self._held.clear()
        self._call("abort", {}, lambda _: None)

    def on_status(self, event: Json) -> None:
        status = event["status"]
        if status["type"] == "retry":
            self._out.notice(pb.Notice.RETRY, f"Attempt {status['attempt']} failed: {status['message']}")
        elif status["type"] == "busy" and event["sessionID"] == self._session_id:
            self._busy = True
            if self._interrupted and self._calls:
                self.interrupt()  # an abort that comes before the loop starts does nothing
            while self._held:
                self.prompt(self._held.pop(0))

    def on_message(self, event: Json) -> None:
        info = event["info"]
        if info["role"] == "assistant":
            self.transcript.on_assistant_message(info)
        if info["sessionID"] != self._session_id:
            return
        if info["role"] == "assistant":
            self._last_answer = info
            if not info.get("summary"):
                self._last_step = info
        else:
            self._asked = max(self._asked, info["id"])  # ids rise, and old messages are updated too

    def on_part(self, event: Json) -> None:
        """After a reply that does not say why it ended, OpenCode calls the model again, for ever."""
        self.transcript.on_part(event)
        part = event["part"]
        if part["type"] == "step-finish" and part["reason"] == "unknown":
            self._broken_replies[part["sessionID"]] += 1
            if self._broken_replies[part["sessionID"]] == _MAX_BROKEN_REPLIES and not self._interrupted:
                self._gave_up = True
                self.interrupt()
        elif part["type"] in ("step-finish", "tool"):
            self._broken_replies[part["sessionID"]] = 0

    def on_error(self, event: Json) -> None:
        if "sessionID" not in event:
            self._out.notice(pb.Notice.WARNING, _message(event["error"]))
        elif event["sessionID"] == self._session_id:
            self._reported = event["error"]

    def on_session_updated(self, event: Json) -> None:
        if self._calls or not self._mark or event["info"].get("title") != self._mark:
            return
        self._mark = ""
        ending = self._ending()
        unanswered = self._steered and self._asked != self._last_answer.get("parentID")
        if unanswered and ending[0] == pb.Turn.COMPLETED:
            # Steering that arrived as the loop was ending is stored, but was not read.
            self._steered = False
            self._run({"messageID": self._asked, "parts": []})
            return
        self.transcript.close()
        self._out.finish(*ending)

    def _run(self, message: Json) -> None:
        def refused(error: Json) -> None:
            self._refusal = error

        self._call("message", self._choice | message, refused)

    def _call(self, action: str, body: Json, on_error: Callable[[Json], None]) -> None:
        def failed(error: Json) -> None:
            on_error(error)
            self._returned({})

        self._calls += 1
        self._peer.request(f"POST /session/{self._session_id}/{action}", body, self._returned, failed)

    def _returned(self, _: Json) -> None:
        self._calls -= 1
        if not self._calls:
            self._mark = f"Sandlot {next(self._marks)}"
            self._peer.request(
                f"PATCH /session/{self._session_id}", {"title": self._mark}, _ignore, self._broken
            )

    def _reply(self, path: str, body: Json) -> None:
        def failed(error: Json) -> None:
            if error.get("code") != 404:  # OpenCode closed the request first
                self._broken(error)

        self._peer.request(f"POST {path}", body, _ignore, failed)

    def _broken(self, error: Json) -> None:
        self._out.fail(call_error(error))

    def _ending(self) -> Ending:
        if self._gave_up:
            message = f"The model's reply broke off before its end, {_MAX_BROKEN_REPLIES} times in a row."
            return pb.Turn.FAILED, provider_error(None, message)
        if self._interrupted:
            return pb.Turn.CANCELLED, None
        # A compaction that follows the answer does not change how the turn ended.
        answer = self._last_step if self._last_step.get("finish") in ("stop", "length") else self._last_answer
        if error := answer.get("error"):
            return _failure(error)
        if self._refusal:
            # The reply says only that something went wrong.
            return _failure(self._reported) if self._reported else (pb.Turn.FAILED, call_error(self._refusal))
        if answer.get("finish") == "length":
            return _failure({"name": "MessageOutputLengthError"})
        return pb.Turn.COMPLETED, None


def call_error(error: Json) -> pb.TurnError:
    message = f"OpenCode answered a call with status {error.get('code')}: {error.get('message')}"
    return pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message=message)


def _failure(error: Json) -> Ending:
    message = _message(error)
    match error.get("name"):
        case "APIError":
            return pb.Turn.FAILED, provider_error(error["data"].get("statusCode"), message)
        case "ProviderAuthError":
            return pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.AUTH, message=message)
        case "ContextOverflowError":
            return pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.CONTEXT_OVERFLOW, message=message)
        case "ContentFilterError":
            return pb.Turn.REFUSED, None
        case "MessageOutputLengthError":
            return pb.Turn.LIMIT_REACHED, output_limit()
        case _:
            return pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message=message)


def _message(error: Json) -> str:
    return str(error.get("data", {}).get("message") or error.get("name"))


def _ignore(_: Json) -> None:
    pass
