"""The request to the endpoint itself: its address, key, headers, proxy and TLS."""

import urllib.request
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Self

import aiohttp
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from sandlot_server.models.endpoint import Endpoint

KEY_HEADERS = {"authorization": "Bearer ", "x-api-key": "", "x-goog-api-key": "", "api-key": ""}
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
    key_headers: list[str]  # where the agent put its placeholder
    body: bytearray  # kept for further attempts


class Upstream:
    def __init__(self, endpoint: Endpoint, environ: Mapping[str, str]) -> None:
        self._endpoint = endpoint
        self._base = URL(endpoint.base_url)
        self._proxy = _proxy_for(self._base, environ)

    async def __aenter__(self) -> Self:
        # Only connecting has a time limit, since a slow call that was sent again would be paid for twice.
        self._client = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS), cookie_jar=aiohttp.DummyCookieJar()
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def send(self, request: Request) -> aiohttp.ClientResponse:
        """One attempt. Returns once the reply's headers are there; the caller releases it."""
        headers = CIMultiDict((k, v) for k, v in request.headers.items() if k.lower() not in _NOT_SENT)
        headers.update({name: KEY_HEADERS[name] + self._endpoint.api_key for name in request.key_headers})
        if request.body:
            headers["Content-Length"] = str(len(request.body))
        url = self._base.with_path(self._base.path.rstrip("/") + request.path)
        return await self._client.request(
            request.method,
            url.with_query(request.query).update_query(self._base.query),
            headers=headers,
            data=_slices(request.body) if len(request.body) > _SLICE_BYTES else request.body or None,
            allow_redirects=False,
            proxy=self._proxy,
        )

    def masked(self, text: str) -> str:
        """An error or a header may quote the key."""
        key = self._endpoint.api_key
        return text.replace(key, "[key]") if len(key) >= _MIN_SECRET_LENGTH else text


async def _slices(body: bytearray) -> AsyncIterator[bytearray]:
    """Written at once, a large body would be copied whole into the socket's buffer."""
    for start in range(0, len(body), _SLICE_BYTES):
        yield body[start : start + _SLICE_BYTES]


def _proxy_for(url: URL, environ: Mapping[str, str]) -> str | None:
    def setting(name: str) -> str:
        return environ.get(f"{name}_proxy") or environ.get(f"{name.upper()}_PROXY", "")

    direct = {"no": f"localhost,127.0.0.1,::1,{setting('no')}" if setting("no") != "*" else "*"}
    if urllib.request.proxy_bypass_environment(f"{url.host}:{url.port}", direct):  # type: ignore[attr-defined]
        return None
    return setting(url.scheme) or None
