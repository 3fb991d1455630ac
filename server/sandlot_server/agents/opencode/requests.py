"""The permission requests and questions of one turn."""

from collections.abc import Callable
from dataclasses import dataclass

from sandlot import v1 as pb
from sandlot_server.agents.contract import Answers, Json, Output
from sandlot_server.agents.opencode import tools
from sandlot_server.agents.opencode.transcript import Transcript, call_key


@dataclass
class _Permission:
    session: str
    resolved: bool = False
    denial: str | None = None  # the reason, while a denial is held back


class Requests:
    def __init__(
        self, transcript: Transcript, cwd: str, out: Output, post: Callable[[str, Json], None]
    ) -> None:
        self._transcript = transcript
        self._cwd = cwd
        self._out = out
        self._post = post
        self._permissions: dict[str, _Permission] = {}  # all that OpenCode holds open

    def on_permission_asked(self, event: Json) -> None:
        key = event["id"]
        self._permissions[key] = _Permission(event["sessionID"])
        item_key = call_key(event["tool"]) if "tool" in event else key

        def ask(call: pb.ToolCall) -> None:
            if event["permission"] == "edit":
                tools.add_changes(call, event["metadata"], self._cwd)
            if key in self._permissions:
                self._out.ask_permission(key, item_key, call)

        if "tool" in event:
            self._transcript.with_call(item_key, ask)
        else:
            ask(pb.ToolCall(name=event["permission"], title=event["permission"], category=pb.ToolCall.OTHER))

    def on_permission_replied(self, event: Json) -> None:
        if permission := self._permissions.pop(event["requestID"], None):
            if not permission.resolved:
                self._out.withdraw(event["requestID"])
            self._send_denials(permission.session)

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        if not (permission := self._permissions.get(key)):
            return
        permission.resolved = True
        if allowed:
            self._post(f"/permission/{key}/reply", {"reply": "once"})
        else:
            permission.denial = message
            self._send_denials(permission.session)

    def _send_denials(self, session: str) -> None:
        """One rejection rejects all that is open in its session, so it waits until only denials are."""
        held = {key: each.denial for key, each in self._permissions.items() if each.session == session}
        if held and None not in held.values():
            for key in held:
                del self._permissions[key]
            reasons = "\n".join(dict.fromkeys(filter(None, held.values())))
            reply = {"reply": "reject", "message": reasons} if reasons else {"reply": "reject"}
            self._post(f"/permission/{next(iter(held))}/reply", reply)

    def on_question_asked(self, event: Json) -> None:
        parts = [
            pb.Question.Part(
                text=question["question"],
                header=question["header"],
                choices=[
                    pb.Question.Choice(label=option["label"], description=option["description"])
                    for option in question["options"]
                ],
                multiple=question.get("multiple", False),
                free_text=question.get("custom", True),
            )
            for question in event["questions"]
        ]
        self._out.ask_question(event["id"], "", parts)

    def answer(self, key: str, answers: Answers) -> None:
        if answers is None:
            self._post(f"/question/{key}/reject", {})
        else:
            labels = [[*answer.choices, *filter(None, [answer.text])] for answer in answers]
            self._post(f"/question/{key}/reply", {"answers": labels})
