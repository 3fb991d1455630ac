"""One session, between an editor and the server."""

import asyncio
import sys
import uuid
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from acp import RequestError
from acp.connection import Connection

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli.acp.updates import Json, Updates, text_content
from sandlot_server.cli.dialogue import is_open, open_asks
from sandlot_server.cli.opening import Opened

MODES = {"default": "Default", "plan": "Plan"}
_OWN_MODEL = "default"
_Request = pb.PermissionRequest
_OPTIONS = {
    "allow_once": ("Allow", _Request.ALLOW_ONCE),
    "allow_always": ("Allow for this session", _Request.ALLOW_FOR_SESSION),
    "reject_once": ("Deny", _Request.DENY),
}


class Bridge:
    def __init__(self, editor: Connection, opened: Opened, folder: Path, yes: bool) -> None:
        self.session, self.folder = opened.session, folder
        self._editor, self._opened, self._yes = editor, opened, yes
        self._updates = Updates(self.session.info.cwd)
        self._endings: dict[str, asyncio.Future[pb.Turn]] = {}
        self._cancelled: set[str] = set()
        self._asks: dict[str, asyncio.Task[None]] = {}
        self._models: dict[str, str] = {}
        self._mode = self._mode_of(self.session.info)
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Replays the past, and from then on passes on what happens, whoever causes it."""
        info, after = self.session.info, 0
        with suppress(sandlot.SandlotError):  # not every agent lists them
            models = self._opened.client.models(info.agent, endpoint=info.endpoint)
            self._models = {model.id: model.title or model.id async for model in models}
        if not self._opened.is_new:
            async for event in self.session.events(skip_deltas=True):
                await self._pass_on(event, live=False)
                after = event.sequence
        self._following = asyncio.create_task(self._follow(after))

    async def stop(self) -> None:
        tasks = [*filter(None, [self._following]), *self._asks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def prompt(self, text: str, fields: dict[str, Any]) -> pb.Turn:
        """Returns once the editor has been sent all of the turn."""
        assert self._following
        turn_id = uuid.uuid4().hex[:20]
        ending = self._endings[turn_id] = asyncio.Future[pb.Turn]()
        self._updates.own_turns.add(turn_id)
        try:
            await self.session.run(text, id=turn_id, **fields)
            if turn_id in self._cancelled:  # before the server knew of it
                await self.session.cancel(turn_id)
            waits: list[asyncio.Future[Any]] = [ending, self._following]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if not ending.done():
                self._following.result()
            return ending.result()
        finally:
            del self._endings[turn_id]

    async def cancel(self) -> None:
        self._cancelled.update(self._endings)
        for turn_id in reversed(list(self._endings)):
            with suppress(sandlot.NotFound):
                await self.session.cancel(turn_id)

    async def choose(self, setting: str, value: str) -> None:
        if setting == "model":
            is_own = value == _OWN_MODEL and value not in self._models
            await self.session.update(model="" if is_own else value)
        else:
            await self.session.update(mode=value.upper())

    def choices(self) -> Json:
        """As `configOptions`, and in the older forms that some editors still read."""
        model = self.session.info.model or _OWN_MODEL
        models, mode = {model: model} | self._models, self._mode_of(self.session.info)
        return {
            "configOptions": [_select("mode", mode, MODES), _select("model", model, models)],
            "modes": {
                "currentModeId": mode,
                "availableModes": [{"id": key, "name": name} for key, name in MODES.items()],
            },
            "models": {
                "currentModelId": model,
                "availableModels": [{"modelId": key, "name": name} for key, name in models.items()],
            },
        }

    async def _follow(self, after: int) -> None:
        for event in await open_asks(self.session):
            self._begin_ask(event)
        async with aclosing(self.session.watch(after=after)) as events:
            async for event in events:
                await self._pass_on(event, live=True)
                if is_open(event):
                    self._begin_ask(event)
                elif task := self._asks.pop(event.permission_resolved.id or event.question_resolved.id, None):
                    task.cancel()
                elif ending := self._endings.get(event.turn_ended.id):
                    ending.set_result(event.turn_ended)
                elif event.HasField("session_updated") and self._mode != self._mode_of(event.session_updated):
                    self._mode = self._mode_of(await self.session.refresh())
                    await self._send({"sessionUpdate": "current_mode_update", "currentModeId": self._mode})
                    options = self.choices()["configOptions"]
                    await self._send({"sessionUpdate": "config_option_update", "configOptions": options})

    async def _pass_on(self, event: pb.Event, *, live: bool) -> None:
        if not live and event.item_completed.HasField("agent_message"):
            event = await self.session.whole(event)
        for update in self._updates.of(event, live=live):
            await self._send(update)

    async def _send(self, update: Json) -> None:
        await self._editor.send_notification(
            "session/update", {"sessionId": self.session.id, "update": update}
        )

    def _begin_ask(self, event: pb.Event) -> None:
        if (key := event.permission_requested.id or event.question_asked.id) not in self._asks:
            self._asks[key] = asyncio.create_task(self._put(event))

    async def _put(self, event: pb.Event) -> None:
        try:
            event = await self.session.whole(event)
            if event.HasField("question_asked"):
                await self._answer(event.question_asked)
            else:
                await self._decide(event.permission_requested)
        except (sandlot.FailedPrecondition, ConnectionError):
            pass  # someone else was first, or the editor has gone
        except sandlot.SandlotError as error:
            print(f"sandlot: {error.message}", file=sys.stderr)

    async def _decide(self, request: pb.PermissionRequest) -> None:
        call = self._updates.tool_call(request.item_id or request.id, request.tool_call)
        options = [{"optionId": kind, "kind": kind, "name": name} for kind, (name, _) in _OPTIONS.items()]
        if request.HasField("plan"):
            call |= {
                "title": "Carry out this plan?",
                "kind": "switch_mode",
                "content": [text_content(request.plan)],
            }
            del options[1]
        chosen = "allow_once" if self._yes else await self._ask(call, options)
        await self.session.resolve(request.id, _OPTIONS.get(chosen, _OPTIONS["reject_once"])[1])

    async def _answer(self, question: pb.Question) -> None:
        """Every editor can show a request's options, so those carry the choices."""
        answers = []
        for part in question.parts:
            labels = {str(number): choice.label for number, choice in enumerate(part.choices, 1)}
            options = [{"optionId": key, "kind": "allow_once", "name": name} for key, name in labels.items()]
            options.append({"optionId": "decline", "kind": "reject_once", "name": "Let the agent decide"})
            call = {"toolCallId": question.item_id or question.id, "title": part.text}
            if not labels or (chosen := await self._ask(call, options)) not in labels:
                await self.session.decline(question)
                return
            answers.append(labels[chosen])
        await self.session.answer(question, *answers)

    async def _ask(self, call: Json, options: list[dict[str, str]]) -> str:
        """Empty if the editor chose nothing."""
        params = {"sessionId": self.session.id, "toolCall": call, "options": options}
        with suppress(RequestError):
            match await self._editor.send_request("session/request_permission", params):
                case {"outcome": {"outcome": "selected", "optionId": str(chosen)}}:
                    return chosen
        return ""

    @staticmethod
    def _mode_of(info: pb.Session) -> str:
        return "plan" if info.mode == info.PLAN else "default"


def _select(name: str, current: str, choices: dict[str, str]) -> Json:
    options = [{"value": value, "name": title} for value, title in choices.items()]
    return {
        "id": name,
        "name": name.title(),
        "category": name,
        "type": "select",
        "currentValue": current,
        "options": options,
    }
