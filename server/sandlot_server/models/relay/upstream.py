"""The request to the endpoint itself: its address, key, headers, proxy and TLS."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Self

import aiohttp
import anyio
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from sandlot_server.config.certificates import tls_context
from sandlot_server.config.proxies import proxy_for
from sandlot_server.models import vertex
from sandlot_server.models.endpoint import Endpoint

KEY_HEADERS = {"authorization": "Bearer ", "x-api-key": "", "x-goog-api-key": "", "api-key": ""}
_OWN_AUTH = {"anthropic-messages": "x-api-key", "gemini": "x-goog-api-key"}
HOP_HEADERS = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "proxy-authorization"}
)
_NOT_SENT = HOP_HEADERS | {"host", "accept-encoding", "expect", "x-http-method-override", *KEY_HEADERS}
_MIN_SECRET_LENGTH = 6  # a shorter key is a stand-in such as "x", which ordinary headers and errors hold
_CONNECT_SECONDS = 10
_SLICE_BYTES = 256 << 10


@dataclass
class Request:
    """What the agent asked for."""

    method: str
    path: str  # after the base URL
    query: MultiMapping[str]
    headers: MultiMapping[str]
    body: bytearray  # kept for further attempts


class Upstream:
    def __init__(self, endpoint: Endpoint, environ: Mapping[str, str]) -> None:
        self._endpoint = endpoint
        self._base = URL(endpoint.base_url)
        self._environ = environ
        self._proxy = proxy_for(self._base.scheme, self._base.host or "", self._base.port or 0, environ)
        self._keys = {endpoint.api_key}  # all that it has sent

    async def __aenter__(self) -> Self:
        is_secure = "https://" in f"{self._base} {self._proxy}"  # loading the authorities takes a while
        self._tls = await anyio.to_thread.run_sync(tls_context, self._environ) if is_secure else True
        # Only connecting has a time limit, since a slow call that was sent again would be paid for twice.
        self._client = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS), cookie_jar=aiohttp.DummyCookieJar()
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def send(self, request: Request) -> aiohttp.ClientResponse:
        """One attempt. Returns once the reply's headers are there; the caller releases it."""
        if not (command := self._endpoint.additions.key_command):
            return await self._send(request, self._endpoint.api_key)
        reply = await self._send(request, key := await command.key())
        if reply.status in (401, 403):
            try:
                renewed = await command.key(refused=key)
            except BaseException:
                reply.release()
                raise
            if renewed != key:
                reply.release()
                return await self._send(request, renewed)
        return reply

    async def _send(self, request: Request, key: str) -> aiohttp.ClientResponse:
        self._keys.add(key)
        additions, path, body = self._endpoint.additions, request.path, request.body
        headers = CIMultiDict((k, v) for k, v in request.headers.items() if k.lower() not in _NOT_SENT)
        auth = additions.auth or _OWN_AUTH.get(self._endpoint.api, "bearer")
        headers.update({"authorization": f"Bearer {key}"} if auth == "bearer" else {auth: key})
        headers.update(additions.headers)
        if vertex.is_vertex(self._endpoint.base_url):
            path, body = vertex.adapt(path, headers, body)
        if body:
            headers["Content-Length"] = str(len(body))
        url = self._base.with_path(self._base.path.rstrip("/") + path)
        return await self._client.request(
            request.method,
            url.with_query(request.query).update_query(additions.query),
            headers=headers,
            data=_slices(body) if len(body) > _SLICE_BYTES else body or None,
            allow_redirects=False,
            proxy=self._proxy,
            ssl=self._tls,
        )

    def masked(self, text: str) -> str:
        """An error or a header may quote the key."""
        for secret in (*self._keys, *self._endpoint.additions.hidden):
            text = text.replace(secret, "[key]") if len(secret) >= _MIN_SECRET_LENGTH else text
        return text


async def _slices(body: bytearray) -> AsyncIterator[bytearray]:
    """Written at once, a large body would be copied whole into the socket's buffer."""
    for start in range(0, len(body), _SLICE_BYTES):
        yield body[start : start + _SLICE_BYTES]
