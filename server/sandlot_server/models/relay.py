"""Lets a sandbox call one model endpoint without holding its key."""

import dataclasses
import re
import secrets
import urllib.request
from collections.abc import Mapping
from typing import Self

import aiohttp
import anyio
from aiohttp import web
from anyio.abc import ByteStream
from multidict import CIMultiDict
from yarl import URL

from sandlot_server.config import Api
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.streams import serve_http

_MODEL = r"\w[\w.@-]*"
# A key opens far more than these: files, batches, stored responses, the account.
_ROUTES: dict[Api, str] = {
    "anthropic-messages": rf"POST /v1/messages(/count_tokens)?|GET /v1/models(/{_MODEL})?",
    "openai-responses": rf"POST /v1/responses(/compact|/input_tokens)?|GET /v1/models(/{_MODEL})?",
    "openai-chat": rf"POST /v1/chat/completions|GET /v1/models(/{_MODEL})?",
    "gemini": rf"POST /v1(alpha|beta)?/models(/{_MODEL})+:(generateContent|streamGenerateContent|countTokens)"
    rf"|GET /v1(alpha|beta)?/models(/{_MODEL})?",
}
_KEY_HEADERS = {"authorization": "Bearer ", "x-api-key": "", "x-goog-api-key": "", "api-key": ""}
_HOP_HEADERS = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "proxy-authorization"}
)
_NOT_SENT = _HOP_HEADERS | {"host", "accept-encoding", "expect", "x-http-method-override", *_KEY_HEADERS}
_NOT_RETURNED = _HOP_HEADERS | {"content-length", "content-encoding", "set-cookie"}
_MAX_ERROR_BYTES = 1 << 20
_MIN_SECRET_LENGTH = 6  # a shorter key is a stand-in such as "x", which ordinary headers and errors hold


class Relay:
    def __init__(self, endpoint: Endpoint, environ: Mapping[str, str]) -> None:
        self._endpoint = endpoint
        self._base = URL(endpoint.base_url)
        self._secret = endpoint.api_key if len(endpoint.api_key) >= _MIN_SECRET_LENGTH else ""
        # OpenAI's SDKs take it in the base URL.
        self._prefix = "/v1" if endpoint.api.startswith("openai") else ""
        self._proxy = _proxy_for(self._base, environ)
        # Of use on this relay alone. It keeps out the other sessions of a shared sandbox.
        self._placeholder = f"sandlot-relay-{secrets.token_hex(16)}"

    async def __aenter__(self) -> Self:
        self._client = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(sock_connect=30), cookie_jar=aiohttp.DummyCookieJar()
        )
        self._server = web.Server(
            self._answer, handler_cancellation=True, access_log=None, auto_decompress=False
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._server.shutdown(0.01)
            await self._client.close()

    def seen_from_inside(self, port: int) -> Endpoint:
        base_url = f"http://127.0.0.1:{port}{self._prefix}"
        return dataclasses.replace(self._endpoint, base_url=base_url, api_key=self._placeholder)

    async def serve(self, stream: ByteStream) -> None:
        await serve_http(self._server, stream)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if "upgrade" in request.headers and request.method == "GET":
            return _refusal(426, "The model relay takes no WebSocket.")  # Codex then uses plain HTTP
        path = request.rel_url.raw_path
        if not re.fullmatch(_ROUTES[self._endpoint.api], f"{request.method} {path}", re.ASCII):
            return _refusal(404, f"The model relay serves only the model calls of {self._endpoint.api}.")
        if not (credentials := self._credentials(request)):
            return _refusal(401, "The model relay takes only the key that this session's agent was given.")
        headers = CIMultiDict((k, v) for k, v in request.headers.items() if k.lower() not in _NOT_SENT)
        headers.update(credentials)
        url = self._base.with_path(self._base.path.rstrip("/") + path.removeprefix(self._prefix))
        try:
            async with self._client.request(
                request.method,
                url.with_query(request.rel_url.without_query_params("key").query).update_query(
                    self._base.query
                ),
                headers=headers,
                data=request.content if request.body_exists else None,
                allow_redirects=False,
                proxy=self._proxy,
            ) as reply:
                return await self._pass_on(request, reply)
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            return _refusal(502, f"The endpoint {self._endpoint.name} could not be reached: {cause}.")

    def _credentials(self, request: web.BaseRequest) -> dict[str, str]:
        """The real key, in each header where the agent put its placeholder."""
        given = {name: request.headers.get(name, "") for name in _KEY_HEADERS}
        given["x-goog-api-key"] = given["x-goog-api-key"] or request.query.get("key", "")
        return {
            name: scheme + self._endpoint.api_key
            for name, scheme in _KEY_HEADERS.items()
            if given[name].isascii() and secrets.compare_digest(given[name], scheme + self._placeholder)
        }

    async def _pass_on(self, request: web.BaseRequest, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        headers = [
            (k, v)
            for k, v in reply.headers.items()
            if k.lower() not in _NOT_RETURNED and not (self._secret and self._secret in v)
        ]
        if 300 <= reply.status < 400:
            return _refusal(502, f"The endpoint {self._endpoint.name} redirects. Give its final base_url.")
        if reply.status >= 400:  # an error may quote the key
            body = b""
            while len(body) < _MAX_ERROR_BYTES and (chunk := await reply.content.readany()):
                body += chunk
            if self._secret:
                body = body.replace(self._secret.encode(), b"[key]")
            return web.Response(status=reply.status, headers=headers, body=body)
        response = web.StreamResponse(status=reply.status, headers=headers)
        try:
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:  # a reply that was cut short must not look whole
                request.transport.close()
        return response


def _refusal(status: int, message: str) -> web.Response:
    """In a shape that every vendor's SDK can show."""
    error = {"type": "relay_error", "code": status, "message": message}
    return web.json_response({"type": "error", "error": error}, status=status)


def _proxy_for(url: URL, environ: Mapping[str, str]) -> str | None:
    def setting(name: str) -> str:
        return environ.get(f"{name}_proxy") or environ.get(f"{name.upper()}_PROXY", "")

    direct = {"no": f"localhost,127.0.0.1,::1,{setting('no')}" if setting("no") != "*" else "*"}
    if urllib.request.proxy_bypass_environment(f"{url.host}:{url.port}", direct):  # type: ignore[attr-defined]
        return None
    return setting(url.scheme) or None
