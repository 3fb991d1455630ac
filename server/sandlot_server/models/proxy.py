"""An HTTP proxy that lets a sandbox reach named hosts and no others, through the server's proxy if any."""

import base64
import contextlib
import ipaddress
import socket
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, cast
from urllib.parse import SplitResult, unquote, urlsplit

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream, BufferedByteStream

from sandlot_server.config.certificates import tls_context
from sandlot_server.config.proxies import proxy_for
from sandlot_server.models.streams import HUNG_UP, splice

_MAX_HEAD_BYTES = 64 * 1024
_CONNECT_SECONDS = 30
_NOT_SENT = (b"host", b"connection", b"proxy-connection", b"proxy-authorization")


class _Refused(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        self.status, self.message = status, message


class AllowListProxy:
    def __init__(
        self, allows: Callable[[str, int], bool], on_denial: Callable[[str], None], environ: Mapping[str, str]
    ) -> None:
        self._environ = environ
        self._allows = allows
        self._on_denial = on_denial

    async def serve(self, client: ByteStream) -> None:
        incoming = BufferedByteReceiveStream(client)
        try:
            request, url = await _read_request(incoming)
            is_tunnel = request.method == b"CONNECT"
            host, port = url.hostname or "", url.port or (443 if is_tunnel else 80)
            if not self._allows(host, port):  # before the look-up, which could itself carry data out
                message = f"The sandbox may not reach {host}:{port}. Add it to allowed_hosts."
                raise _Refused(HTTPStatus.FORBIDDEN, message)
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            proxy = urlsplit(proxy_for("https" if is_tunnel else "http", host, port, self._environ) or "")
            server = await (
                self._connect_through(proxy, address, is_tunnel)
                if proxy.netloc
                else self._connect(host, port)
            )
        except _Refused as refusal:
            if refusal.status == HTTPStatus.FORBIDDEN:
                self._on_denial(refusal.message)
            body = f"{refusal.message}\n".encode()
            await client.send(
                f"HTTP/1.1 {refusal.status.value} {refusal.status.phrase}\r\nContent-Type: text/plain\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode()
                + body
            )
            return
        async with server:
            if is_tunnel:
                await client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                await server.send(
                    _forwarded(request, url, f"http://{address}" if proxy.netloc else "", proxy)
                )
            if early := incoming.buffer:
                await server.send(early)
            await splice(client, server)

    async def _connect_through(self, proxy: SplitResult, address: str, is_tunnel: bool) -> ByteStream:
        """That proxy looks the name up itself."""
        said, outgoing = "no answer", h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
        async with contextlib.AsyncExitStack() as opened:
            with contextlib.suppress(*HUNG_UP, h11.ProtocolError), anyio.move_on_after(_CONNECT_SECONDS):
                stream = BufferedByteStream(await self._dial(proxy))
                opened.push_async_callback(stream.aclose)
                if is_tunnel:
                    request = h11.Request(
                        method="CONNECT",
                        target=address,
                        headers=[(b"Host", address.encode()), *_login(proxy)],
                    )
                    await stream.send(outgoing.send(request))
                    while (answer := cast(Any, outgoing.next_event())) is h11.NEED_DATA:
                        outgoing.receive_data(await stream.receive())
                    said = f"{answer.status_code} {answer.reason[:100].decode(errors='replace')}"
                    stream.feed_data(outgoing.trailing_data[0])
                if not is_tunnel or said.startswith("200"):
                    opened.pop_all()
                    return stream
        raise _Refused(HTTPStatus.BAD_GATEWAY, f"{address} is allowed, but the server's proxy gave {said}.")

    async def _dial(self, proxy: SplitResult) -> ByteStream:
        host = proxy.hostname or ""
        if proxy.scheme != "https":
            return await anyio.connect_tcp(host, proxy.port or 80)
        tls = tls_context(self._environ)
        return await anyio.connect_tcp(
            host, proxy.port or 443, ssl_context=tls, tls_standard_compatible=False
        )

    async def _connect(self, host: str, port: int) -> ByteStream:
        with contextlib.suppress(OSError, UnicodeError), anyio.move_on_after(_CONNECT_SECONDS):
            found = await anyio.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            addresses = [str(entry[4][0]) for entry in found]
            for address in addresses:
                # Whoever owns a name can point it at this machine, or at a cloud's metadata service.
                if _is_local(address) and host != "localhost" and not self._allows(address, port):
                    raise _Refused(
                        HTTPStatus.FORBIDDEN,
                        f"The sandbox may not reach {host}:{port}, which is the local address {address}. "
                        "Add that address to allowed_hosts.",
                    )
            for address in addresses:
                with contextlib.suppress(OSError), anyio.move_on_after(_CONNECT_SECONDS / len(addresses)):
                    return await anyio.connect_tcp(address, port)
        raise _Refused(HTTPStatus.BAD_GATEWAY, f"{host}:{port} is allowed, but does not answer.")


def _is_local(text: str) -> bool:
    address = ipaddress.ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_link_local or address.is_unspecified


async def _read_request(incoming: BufferedByteReceiveStream) -> tuple[h11.Request, SplitResult]:
    with contextlib.suppress(ValueError, h11.ProtocolError, anyio.DelimiterNotFound, anyio.IncompleteRead):
        head, parser = await incoming.receive_until(b"\r\n\r\n", _MAX_HEAD_BYTES), h11.Connection(h11.SERVER)
        # A proxy goes by the target, so it takes a request with no Host, which h11 would refuse.
        parser.receive_data(head + (b"" if b"\nhost:" in head.lower() else b"\r\nHost:") + b"\r\n\r\n")
        request = cast(h11.Request, parser.next_event())
        url = urlsplit(("http://" if request.method == b"CONNECT" else "") + request.target.decode())
        if url.scheme == "http" and 0 < len(url.hostname or "") < 255 and url.port != 0:
            return request, url
    raise _Refused(HTTPStatus.BAD_REQUEST, "This proxy takes CONNECT, or a whole http:// URL.")


def _forwarded(request: h11.Request, url: SplitResult, origin: str, proxy: SplitResult) -> bytes:
    """One request a connection, since the next may be meant for another host."""
    target = origin + (url.path or "/") + (f"?{url.query}" if url.query else "")
    own = [(b"Host", url.netloc.rpartition("@")[2].encode()), (b"Connection", b"close"), *_login(proxy)]
    kept = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in _NOT_SENT]
    first = b"%b %b HTTP/%b" % (request.method, target.encode(), request.http_version)
    return b"\r\n".join([first, *map(b": ".join, own + kept), b"", b""])


def _login(proxy: SplitResult) -> list[tuple[bytes, bytes]]:
    pair = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(pair))] if proxy.username else []
