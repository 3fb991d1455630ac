"""The methods that an editor calls."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import msgspec
from acp import RequestError
from acp.connection import Connection
from acp.stdio import stdio_streams

import sandlot
from sandlot import v1 as pb
from sandlot_server import errors
from sandlot_server.cli.acp import requests
from sandlot_server.cli.acp.bridge import MODES, Bridge
from sandlot_server.cli.acp.requests import Params, invalid
from sandlot_server.cli.acp.updates import Json
from sandlot_server.cli.isolation import SandboxOptions
from sandlot_server.cli.opening import Opening, Place
from sandlot_server.cli.repository import RepositoryOptions
from sandlot_server.cli.sessions.finding import listed
from sandlot_server.cli.settings import SessionOptions

_MAX_MESSAGE_BYTES = 48 << 20  # a request's limit, in base64
_FAILED, _NOT_FOUND = -32603, -32002
_STOP_REASONS = {pb.Turn.COMPLETED: "end_turn", pb.Turn.CANCELLED: "cancelled", pb.Turn.REFUSED: "refusal"}
_CAPABILITIES = {
    "loadSession": True,
    "promptCapabilities": {"image": True, "embeddedContext": True},
    "mcpCapabilities": {"http": True},
    "sessionCapabilities": {"list": {}},
}


class Agent:
    def __init__(self, opening: Opening, turn: dict[str, Any], yes: bool) -> None:
        self._opening, self._turn, self._yes = opening, turn, yes
        self._sessions: dict[str, tuple[Bridge, AsyncExitStack]] = {}

    async def serve(self) -> None:
        reader, writer = await stdio_streams(_MAX_MESSAGE_BYTES)
        try:
            async with Connection(self._handle, writer, reader) as self._editor:
                await self._editor.main_loop()
        finally:
            for _, stack in self._sessions.values():
                await stack.aclose()

    async def _handle(self, method: str, params: object, is_notification: bool) -> Json | None:
        try:
            return await self._call(method, msgspec.convert(params or {}, Params))
        except msgspec.ValidationError as error:
            raise invalid(str(error)) from None
        except click.ClickException as error:
            raise invalid(error.format_message()) from None
        except (sandlot.SandlotError, errors.SandlotError) as error:
            code = _NOT_FOUND if isinstance(error, sandlot.NotFound) else _FAILED
            raise RequestError(code, error.message, {"reason": error.reason}) from None

    async def _call(self, method: str, params: Params) -> Json:
        match method:
            case "initialize":
                about = {"name": "sandlot", "title": "Sandlot", "version": version("sandlot")}
                return {
                    "protocolVersion": 1,
                    "agentCapabilities": _CAPABILITIES,
                    "agentInfo": about,
                    "authMethods": [],
                }
            case "session/new":
                bridge = await self._open(self._opening, params)
                return {"sessionId": bridge.session.id, **bridge.choices()}
            case "session/load":
                return (await self._load(params)).choices()
            case "session/list":
                return {"sessions": await asyncio.to_thread(self._list, params.cwd)}
            case "session/prompt":
                return await self._prompt(params)
            case "session/cancel":
                await self._bridge(params).cancel()
            case "session/set_mode":
                await self._choose(params, "mode", params.mode_id)
            case "session/set_model":
                await self._choose(params, "model", params.model_id)
            case "session/set_config_option":
                await self._choose(params, params.config_id, params.value)
                return {"configOptions": self._bridge(params).choices()["configOptions"]}
            case _:
                raise RequestError.method_not_found(method)
        return {}

    async def _open(self, opening: Opening, params: Params) -> Bridge:
        if not (folder := Path(params.cwd or "")).is_absolute():
            raise invalid("`cwd` must be an absolute path.")
        async with AsyncExitStack() as stack:
            extra = requests.mcp_settings(params.mcp_servers)
            opened = await stack.enter_async_context(
                opening.open(folder.resolve(), may_join=True, extra=extra)
            )
            bridge = Bridge(self._editor, opened, folder, self._yes)
            stack.push_async_callback(bridge.stop)
            await bridge.start()
            self._sessions[opened.session.id] = bridge, stack.pop_all()
        return bridge

    async def _load(self, params: Params) -> Bridge:
        """With its own settings: the options are for new sessions."""
        if not params.session_id:
            raise invalid("`sessionId` is missing.")
        if earlier := self._sessions.pop(params.session_id, None):
            await earlier[1].aclose()
        given = self._opening.place
        place = Place(
            RepositoryOptions(), session_id=params.session_id, data_dir=given.data_dir, config=given.config
        )
        settings = SessionOptions(secret=self._opening.settings.secret)
        return await self._open(
            replace(self._opening, settings=settings, place=place, isolation=SandboxOptions()), params
        )

    def _list(self, cwd: str | None) -> list[Json]:
        environment = self._opening.place.repository.environment_id
        return [
            {
                "sessionId": info.id,
                "cwd": cwd or info.cwd,
                "title": title,
                "updatedAt": info.update_time.ToJsonString(),
            }
            for info, title, _ in listed(self._opening.server)
            if not info.parent_session_id
            and (
                info.environment == environment
                if environment
                else not cwd or Path(info.cwd) == Path(cwd).resolve()
            )
        ]

    async def _prompt(self, params: Params) -> Json:
        bridge = self._bridge(params)
        text, files = requests.prompt(params.prompt, bridge.folder)
        turn = await bridge.prompt(text, {**self._turn, "attachments": files})
        if turn.stop_reason not in _STOP_REASONS:  # the editor shows an error's words, and no stop reason's
            raise RequestError(_FAILED, turn.error.message, {"kind": pb.TurnError.Kind.Name(turn.error.kind)})
        return {"stopReason": _STOP_REASONS[turn.stop_reason]}

    async def _choose(self, params: Params, setting: str, value: str) -> None:
        if not ((setting == "model" and value) or (setting == "mode" and value in MODES)):
            raise invalid(
                f"{value!r} is no choice for {setting!r}. There are `model`, and `mode` with default or plan."
            )
        await self._bridge(params).choose(setting, value)

    def _bridge(self, params: Params) -> Bridge:
        if params.session_id not in self._sessions:
            raise RequestError(_NOT_FOUND, f"The session {params.session_id!r} is not open. Load it first.")
        return self._sessions[params.session_id][0]
