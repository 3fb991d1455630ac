"""An HTTP proxy that lets a sandbox reach named hosts and no others, through the server's proxy if any."""

import base64
import contextlib
import ipaddress
import socket
from collections.abc import Callable, Mapping
from http import HTTPStatus
from urllib.parse import SplitResult, unquote, urlsplit

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream, BufferedByteStream

from sandlot_server.config.certificates import tls_context
from sandlot_server.config.proxies import proxy_for
from sandlot_server.models.streams import HUNG_UP, splice

_MAX_HEAD_BYTES = 64 * 1024
_CONNECT_SECONDS = 30
_PROXY_FAILED = (*HUNG_UP, anyio.IncompleteRead, anyio.DelimiterNotFound)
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
            host, port, request = await _read_request(incoming)
            if not self._allows(host, port):  # before the look-up, which could itself carry data out
                message = f"The sandbox may not reach {host}:{port}. Add it to allowed_hosts."
                raise _Refused(HTTPStatus.FORBIDDEN, message)
            if proxy := proxy_for("http" if request else "https", host, port, self._environ):
                server, request = await self._connect_through(urlsplit(proxy), host, port, request)
            else:
                server = await self._connect(host, port)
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
            if not request:
                await client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await server.send(request + incoming.buffer)
            await splice(client, server)

    async def _connect_through(
        self, proxy: SplitResult, host: str, port: int, request: bytes
    ) -> tuple[ByteStream, bytes]:
        """The connection, and the request as that proxy takes it. It looks the name up itself."""
        target, login = f"[{host}]:{port}" if ":" in host else f"{host}:{port}", b""
        if proxy.username:
            pair = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            login = b"Proxy-Authorization: Basic %b\r\n" % base64.b64encode(pair)
        answer = b"no answer"
        async with contextlib.AsyncExitStack() as opened:
            with contextlib.suppress(*_PROXY_FAILED), anyio.move_on_after(_CONNECT_SECONDS):
                stream = BufferedByteStream(await self._dial(proxy))
                opened.push_async_callback(stream.aclose)
                if request:
                    first, rest = request.replace(b" ", f" http://{target}".encode(), 1).split(b"\r\n", 1)
                    request = b"%b\r\n%b%b" % (first, login, rest)
                else:
                    await stream.send(
                        f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n".encode() + login + b"\r\n"
                    )
                    head = await stream.receive_until(b"\r\n\r\n", _MAX_HEAD_BYTES)
                    answer = head.partition(b"\r\n")[0].partition(b" ")[2]
                if request or answer.startswith(b"200"):
                    opened.pop_all()
                    return stream, request
        said = answer[:100].decode(errors="replace")
        raise _Refused(HTTPStatus.BAD_GATEWAY, f"{target} is allowed, but the server's proxy gave {said}.")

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


async def _read_request(incoming: BufferedByteReceiveStream) -> tuple[str, int, bytes]:
    """The host, the port, and the request's head as that host should get it: none for a tunnel."""
    try:
        first, *headers = (await incoming.receive_until(b"\r\n\r\n", _MAX_HEAD_BYTES)).split(b"\r\n")
        method, target, version = first.decode("ascii").split(" ")
        url = urlsplit(f"http://{target}" if method == "CONNECT" else target)
        host, port = url.hostname or "", url.port or (443 if method == "CONNECT" else 80)
        if url.scheme != "http" or not 0 < len(host) < 255 or not target.isprintable():
            raise ValueError
    except (ValueError, anyio.DelimiterNotFound, anyio.IncompleteRead):
        raise _Refused(HTTPStatus.BAD_REQUEST, "This proxy takes CONNECT, or a whole http:// URL.") from None
    if method == "CONNECT":
        return host, port, b""
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    # One request a connection, since the next may be meant for another host.
    lines = [f"{method} {path} {version}", f"Host: {url.netloc.rpartition('@')[2]}", "Connection: close"]
    kept = [line for line in headers if line.partition(b":")[0].strip().lower() not in _NOT_SENT]
    return host, port, b"\r\n".join([*(line.encode() for line in lines), *kept, b"", b""])
