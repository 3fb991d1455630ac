import socket

import anyio
import pytest
from anyio.abc import UNIXSocketStream

from sandlot_server.errors import InvalidArgument
from sandlot_server.models.proxy import AllowListProxy
from sandlot_server.sandboxes.hosts import HostPattern
from tests.support.sandboxes import drain, web_server

pytestmark = pytest.mark.anyio


async def ask(allowed, request):
    """The proxy's whole answer, and what it reported."""
    denials = []
    proxy = AllowListProxy(HostPattern.parse(allowed).allows, denials.append, {})
    client, served = [await UNIXSocketStream.from_socket(end) for end in socket.socketpair()]

    async def serve():
        async with served:
            await proxy.serve(served)

    async with client, anyio.create_task_group() as tasks:
        tasks.start_soon(serve)
        await client.send(request.encode())
        return (await drain(client)).decode(), denials


@pytest.mark.parametrize(
    ("pattern", "host", "port", "allowed"),
    [
        ("Example.com ", "EXAMPLE.com.", 443, True),
        ("example.com", "example.com", 22, False),
        ("example.com:22", "example.com", 22, True),
        ("example.com:22", "example.com", 443, False),
        ("example.com", "a.example.com", 443, False),
        ("*.example.com", "a.b.example.com", 80, True),
        ("*.example.com", "example.com", 80, False),
        ("*.example.com", "badexample.com", 80, False),
        ("*.example.com", "other.test\0.example.com", 80, False),
        ("[0:0::1]:81", "::1", 81, True),
    ],
)
def test_patterns(pattern, host, port, allowed):
    assert HostPattern.parse(pattern).allows(host, port) == allowed


@pytest.mark.parametrize(
    "pattern", ["", "*", "a.*.com", "a.com/path", "a.com:0", "a.com:99999", "[::g]", "[:::]"]
)
def test_a_bad_pattern_is_refused(pattern):
    with pytest.raises(InvalidArgument):
        HostPattern.parse(pattern)


async def test_a_tunnel_carries_bytes_sent_along_with_its_request():
    async with web_server() as site:
        host = site.url.removeprefix("http://")
        answer, denials = await ask(host, f"CONNECT {host} HTTP/1.1\r\n\r\nGET /inner HTTP/1.0\r\n\r\n")
    assert answer.startswith("HTTP/1.1 200 Connection established\r\n\r\n")
    assert answer.endswith("hello")
    assert denials == []


async def test_a_plain_request_goes_to_the_host_that_was_checked():
    async with web_server() as site:
        host = site.url.removeprefix("http://")
        await ask(host, f"POST {site.url}/a?b HTTP/1.1\r\nHost: other.invalid\r\nContent-Length: 2\r\n\r\nhi")
    [seen] = site.requests
    assert (seen.target, seen.headers["host"], seen.body) == ("/a?b", host, b"hi")


async def test_a_host_that_is_not_allowed_is_reported_and_not_even_looked_up(monkeypatch):
    monkeypatch.delattr(anyio, "getaddrinfo")
    answer, denials = await ask("allowed.invalid", "CONNECT other.invalid:443 HTTP/1.1\r\n\r\n")
    assert answer.startswith("HTTP/1.1 403 ")
    assert denials == ["The sandbox may not reach other.invalid:443. Add it to allowed_hosts."]


async def test_an_allowed_name_does_not_lead_to_this_machine(monkeypatch):
    async def resolve(host, port, **_):
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(anyio, "getaddrinfo", resolve)
    async with web_server() as site:
        host = f"allowed.invalid:{site.url.rpartition(':')[2]}"
        answer, denials = await ask(host, f"GET http://{host}/ HTTP/1.1\r\n\r\n")
    assert (site.requests, len(denials)) == ([], 1)
    assert "local address 127.0.0.1" in answer


@pytest.mark.parametrize(
    "line", ["GET / HTTP/1.1", "nonsense", "CONNECT a:b HTTP/1.1", "GET ftp://a/ HTTP/1.1"]
)
async def test_a_malformed_request_gets_an_answer(line):
    assert (await ask("allowed.invalid", f"{line}\r\n\r\n"))[0].startswith("HTTP/1.1 400 ")
