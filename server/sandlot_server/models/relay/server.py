"""Serves one agent's model calls: waits out faults, passes replies on as they come, and reports each call."""

import dataclasses
import itertools
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

import aiohttp
import anyio
import msgspec
from aiohttp import web
from anyio.abc import ByteStream

from sandlot import v1 as pb
from sandlot_server.config import Api
from sandlot_server.errors import SandlotError
from sandlot_server.models.endpoint import Additions, Endpoint
from sandlot_server.models.failures import output_limit
from sandlot_server.models.relay import refusals
from sandlot_server.models.relay.calls import Call, Ending, Listener, Replying, Waiting
from sandlot_server.models.relay.refusals import Refusal
from sandlot_server.models.relay.replies import ReplyReader
from sandlot_server.models.relay.upstream import HOP_HEADERS, KEY_HEADERS, Request, Upstream
from sandlot_server.models.streams import serve_http

_MODEL = r"\w[\w.@-]*"
# A key opens far more than these: files, batches, stored responses, the account.
_CALLS: dict[Api, str] = {
    "anthropic-messages": r"POST /v1/messages",
    "openai-responses": r"POST /v1/responses(/compact)?",
    "openai-chat": r"POST /v1/chat/completions",
    "gemini": rf"POST /v1(alpha|beta)?/models(?P<model>(/{_MODEL})+):(generate|streamGenerate)Content",
}
_QUERIES: dict[Api, str] = {
    "anthropic-messages": rf"POST /v1/messages/count_tokens|GET /v1/models(/{_MODEL})?",
    "openai-responses": rf"POST /v1/responses/input_tokens|GET /v1/models(/{_MODEL})?",
    "openai-chat": rf"GET /v1/models(/{_MODEL})?",
    "gemini": rf"POST /v1(alpha|beta)?/models(/{_MODEL})+:countTokens"
    rf"|GET /v1(alpha|beta)?/models(/{_MODEL})?",
}
_NOT_RETURNED = HOP_HEADERS | {"content-length", "content-encoding", "set-cookie"}
# These find fault with the request, which the agent may mend, as by shortening its context.
_FOR_THE_AGENT = (400, 413, 422)
_MAX_REQUEST_BYTES = 256 << 20
_MAX_ERROR_BYTES = 1 << 20
_FIRST_CONNECTION_SECONDS = 1.5
_AFTER_A_CUT_SECONDS = 0.2


class _Asked(msgspec.Struct):
    """The little that is decoded of a request."""

    model: str = ""
    tools: list[msgspec.Raw] | None = None


@dataclasses.dataclass(frozen=True)
class _Begun:
    reply: aiohttp.ClientResponse
    first_chunk: bytes


class Relay:
    def __init__(
        self,
        endpoint: Endpoint,
        environ: Mapping[str, str],
        listener: Listener,
        retry_seconds: float,
        *,
        reached: bool = False,
        candid: bool = False,
    ) -> None:
        """`reached` says that the endpoint has answered this session before, so that it is worth a wait.

        With `candid`, the agent gets every final refusal as it came.
        """
        self._candid = candid
        self._endpoint = endpoint
        self._upstream = Upstream(endpoint, environ)
        self._listener = listener
        self._retry_seconds = retry_seconds
        self._reached = reached
        self._tools_seen = False
        self._resume_at = 0.0
        # OpenAI's SDKs take it in the base URL.
        self._prefix = "/v1" if endpoint.api.startswith("openai") else ""
        # Of use on this relay alone. It keeps out other sessions, and other users of the machine.
        self._placeholder = f"sandlot-relay-{secrets.token_hex(16)}"

    async def __aenter__(self) -> Self:
        await self._upstream.__aenter__()
        self._server = web.Server(
            self._answer, handler_cancellation=True, access_log=None, auto_decompress=False
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._server.shutdown(0.01)
            await self._upstream.__aexit__()

    def seen_from_inside(self, port: int) -> Endpoint:
        base_url = f"http://127.0.0.1:{port}{self._prefix}"
        return dataclasses.replace(
            self._endpoint, base_url=base_url, api_key=self._placeholder, additions=Additions()
        )

    async def serve(self, stream: ByteStream) -> None:
        await serve_http(self._server, stream)

    async def _answer(self, incoming: web.BaseRequest) -> web.StreamResponse:
        if "upgrade" in incoming.headers and incoming.method == "GET":
            return _refusal(426, "The model relay takes no WebSocket.")  # Codex then uses plain HTTP
        api, path = self._endpoint.api, incoming.rel_url.raw_path
        call = re.fullmatch(_CALLS[api], f"{incoming.method} {path}", re.ASCII)
        if not (call or re.fullmatch(_QUERIES[api], f"{incoming.method} {path}", re.ASCII)):
            return _refusal(404, f"The model relay serves only the model calls of {api}.")
        if not self._has_placeholder(incoming):
            return _refusal(401, "The model relay takes only the key that this session's agent was given.")
        query = incoming.rel_url.without_query_params("key").query
        path = path.removeprefix(self._prefix)
        request = Request(incoming.method, path, query, incoming.headers, bytearray())
        async for chunk in incoming.content.iter_any():
            request.body += chunk
            if len(request.body) > _MAX_REQUEST_BYTES:
                return _refusal(413, f"The model relay takes at most {_MAX_REQUEST_BYTES >> 20} MiB.")
        if call:
            return await self._call(incoming, request, call.groupdict().get("model", "").lstrip("/"))
        return await self._query(incoming, request)

    def _has_placeholder(self, incoming: web.BaseRequest) -> bool:
        given = {name: incoming.headers.get(name, "") for name in KEY_HEADERS}
        given["x-goog-api-key"] = given["x-goog-api-key"] or incoming.query.get("key", "")
        return any(
            given[name].isascii() and secrets.compare_digest(given[name], scheme + self._placeholder)
            for name, scheme in KEY_HEADERS.items()
        )

    async def _query(self, incoming: web.BaseRequest, request: Request) -> web.StreamResponse:
        """A list of models or a count of tokens costs nothing, and agents do without it if it fails."""
        begun = await self._attempt(request)
        if isinstance(begun, Refusal):
            return _as_it_came(begun)
        response = web.StreamResponse(status=begun.reply.status, headers=self._headers_of(begun.reply))
        async with begun.reply:
            try:
                await response.prepare(incoming)
                await response.write(begun.first_chunk)
                async for chunk in begun.reply.content.iter_any():
                    await response.write(chunk)
            except (aiohttp.ClientError, ConnectionError):
                _break_off(incoming)
        return response

    async def _call(self, incoming: web.BaseRequest, request: Request, model: str) -> web.StreamResponse:
        model, offers_tools = _describe(request.body, model)
        self._tools_seen |= offers_tools
        call = Call(model, Ending.REFUSED, aside=self._tools_seen and not offers_tools)
        begun = await self._persist(request)
        if isinstance(begun, _Begun):
            request.body = bytearray()  # no attempt follows, and the reply may take minutes
            async with begun.reply:
                return await self._pass_on(incoming, begun, call)
        if begun:
            self._listener.hear(dataclasses.replace(call, error=begun.error, status=begun.status))
            if begun.status in _FOR_THE_AGENT or (
                self._candid and begun.status and not begun.error.retryable
            ):
                return _as_it_came(begun)
        # Agents choose what to try again by the status and by the words, and not all can be told to stop.
        # None takes up this answer, and the session has the real one.
        return _refusal(400, "Sandlot has ended this model call. The session's events say why.")

    async def _persist(self, request: Request) -> _Begun | Refusal | None:
        """None if the session wants no more calls."""
        if anyio.current_time() < self._resume_at:
            await anyio.sleep_until(self._resume_at)
        first_failure = None
        for attempt in itertools.count(1):
            if not await self._listener.admit(request.body):
                break
            result = await self._attempt(request)
            if isinstance(result, _Begun):
                return result
            first_failure = first_failure or anyio.current_time()
            # An endpoint that has never taken a connection is more likely stopped or misspelt than busy.
            patience = self._retry_seconds if self._reached else _FIRST_CONNECTION_SECONDS
            left = first_failure + min(patience, self._retry_seconds) - anyio.current_time()
            if (seconds := refusals.pause(result, attempt, left)) is None:
                return result
            self._listener.hear(Waiting(attempt + 1, seconds, result.error))
            await anyio.sleep(seconds)
        return None

    async def _attempt(self, request: Request) -> _Begun | Refusal:
        reply = None
        try:
            reply = await self._upstream.send(request)
            self._reached = True
            if reply.status < 300:
                begun, reply = _Begun(reply, await reply.content.readany()), None
                return begun
            body = b""
            while len(body) < _MAX_ERROR_BYTES and (chunk := await reply.content.readany()):
                body += chunk
            text = self._upstream.masked(body.decode(errors="replace"))
            return refusals.of_answer(self._endpoint, reply.status, self._headers_of(reply), text)
        except (aiohttp.ClientError, TimeoutError) as error:
            refusal = refusals.of_exception(self._endpoint, error)
            self._reached |= refusal.connected
            return refusal
        except SandlotError as error:  # of the key's command
            return Refusal(pb.TurnError(kind=pb.TurnError.AUTH, message=error.message), transient=False)
        finally:
            if reply is not None:
                reply.release()

    async def _pass_on(self, incoming: web.BaseRequest, begun: _Begun, call: Call) -> web.StreamResponse:
        reply, chunk, reader = begun.reply, begun.first_chunk, ReplyReader(self._endpoint.api)
        response = web.StreamResponse(status=reply.status, headers=self._headers_of(reply))
        reported = False

        def report(otherwise: Ending) -> None:
            nonlocal reported
            if not reported:
                reported = True
                self._report(dataclasses.replace(call, status=reply.status), reader, otherwise)

        self._listener.hear(Replying(call.aside))
        try:
            await response.prepare(incoming)
            while chunk:
                reader.feed(chunk)
                if reader.closed:  # the agent may act on this event, without waiting for the body's end
                    report(Ending.WHOLE)
                await response.write(chunk)
                try:
                    chunk = await reply.content.readany()
                except aiohttp.ClientError:
                    report(Ending.BROKEN)
                    _break_off(incoming)
                    return response
            reader.finish()
            report(Ending.BROKEN)
            if reader.ending is None and reply.content_type == "text/event-stream":
                _break_off(incoming)
        except ConnectionError:
            pass
        finally:
            report(Ending.ABANDONED)
        return response

    def _report(self, call: Call, reader: ReplyReader, otherwise: Ending) -> None:
        ending, error = reader.ending or otherwise, None
        if ending is Ending.TRUNCATED:
            error = output_limit()
        elif reader.error:
            error = refusals.in_stream(self._endpoint, reader.error)
            error.message = self._upstream.masked(error.message)
        elif ending is Ending.BROKEN:
            why = f" ({reader.reason[:100]})" if reader.reason else ""
            message = f"The reply of the endpoint {self._endpoint.name} broke off before its end{why}."
            error = pb.TurnError(kind=pb.TurnError.PROVIDER, message=message, retryable=True)
        if error:
            # Some agents call again at once. The session must first have read what they made of this reply.
            self._resume_at = anyio.current_time() + _AFTER_A_CUT_SECONDS
        if (tokens := reader.tokens()) and self._endpoint.free:
            tokens = dataclasses.replace(tokens, cost_usd=0)
        self._listener.hear(
            dataclasses.replace(call, answered_by=reader.model, ending=ending, tokens=tokens, error=error)
        )

    def _headers_of(self, reply: aiohttp.ClientResponse) -> list[tuple[str, str]]:
        return [
            (name, value)
            for name, value in reply.headers.items()
            if name.lower() not in _NOT_RETURNED and self._upstream.masked(value) == value
        ]


def _describe(body: bytearray, model_in_path: str) -> tuple[str, bool]:
    """The model that a request names, and whether it offers tools."""
    asked = _Asked()
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        asked = msgspec.json.decode(body, type=_Asked)
    return model_in_path or asked.model, bool(asked.tools)


def _break_off(incoming: web.BaseRequest) -> None:
    """A reply that was cut short must not look whole."""
    if incoming.transport:
        incoming.transport.close()


def _as_it_came(refusal: Refusal) -> web.Response:
    if refusal.status is None:
        return _refusal(502, refusal.error.message)
    return web.Response(status=refusal.status, headers=refusal.headers, body=refusal.body.encode())


def _refusal(status: int, message: str) -> web.Response:
    """In a shape that every vendor's SDK can show."""
    error = {"type": "relay_error", "code": status, "message": message}
    return web.json_response({"type": "error", "error": error}, status=status)
