"""What comes from a sandbox is not trusted."""

import base64

import anyio
import pytest

from sandlot_server.sandboxes.remote.link import Link, LinkError

pytestmark = pytest.mark.anyio


def frame(number, kind, payload):
    return b"@%d %b %b\n" % (number, kind, base64.b64encode(payload))


@pytest.fixture
def link():
    return Link(0, lambda request, channel: channel.close(), lambda line: None)


async def test_frames_may_be_cut_anywhere_and_mixed_with_other_lines(link):
    channel = link.open({})
    for byte in b"Welcome!\n" + frame(channel.number, b"d", b"\xff\n@") + frame(channel.number, b"e", b""):
        link.feed(bytes([byte]))
    assert [data async for data in channel] == [b"\xff\n@"]


@pytest.mark.parametrize(
    "line",
    [
        b"@\n",
        b"@x d AA==\n",
        b"@2 d ?\n",
        frame(2, b"x", b"1"),
        frame(2, b"r", b"x"),
        frame(3, b"o", b"[" * 10**5),
    ],
    ids=["empty", "number", "base64", "outcome", "room", "request"],
)
async def test_a_broken_frame_is_an_error(link, line):
    link.open({})
    with pytest.raises(LinkError, match="broken frame"):
        link.feed(line)


async def test_memory_is_bounded(link):
    link.open({})
    with pytest.raises(LinkError, match="more than there was room for"):
        link.feed(frame(2, b"d", bytes(2 << 20)))
    with pytest.raises(LinkError, match="no end"):
        link.feed(bytes(65 << 20))


async def test_when_the_link_ends_nobody_is_left_waiting(link):
    channel = link.open({})
    link.end()
    assert await channel.outcome() is None
    assert await link.open({}).outcome() is None
    with pytest.raises(anyio.BrokenResourceError):
        await channel.send(b"x")
