from types import SimpleNamespace

import anyio
import pytest

from sandlot_server.agents.contract import Garbage
from sandlot_server.agents.json_lines import JsonLines, LineReader, parse


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1}\r', {"a": 1}),
        (b'\xef\xbb\xbf{"a": 1}', {"a": 1}),
        (b'{"a": "x\xffy"}', {"a": "x\ufffdy"}),
        (b'{"a": "x\\ud83dy"}', {"a": "x\ufffdy"}),
        (b'{"a": "\\ud83d\\ude00 \xe2\x80\xa8"}', {"a": "\U0001f600 \u2028"}),
    ],
)
def test_a_message_with_a_small_flaw_is_mended(line, message):
    assert parse(line) == message


@pytest.mark.parametrize("line", [b"hello", b"[1]", b"7", b'{"a":', b'{"a": NaN}', b'{"a":' * 100_000])
def test_anything_but_an_object_is_garbage(line):
    assert parse(line) == Garbage("not a JSON object", line.decode())


def test_blank_lines_are_skipped_and_a_partial_line_waits():
    reader = LineReader(100)
    assert reader.feed(b'\n \r\n{"a": 1}\n{"b"') == [{"a": 1}]
    assert reader.feed(b": 2}\n") == [{"b": 2}]


def test_a_line_past_the_limit_is_reported_once_and_before_it_ends():
    reader = LineReader(10)
    [skipped] = reader.feed(b"x" * 11)
    assert "max_line_bytes (10)" in skipped.reason
    assert reader.feed(b"x" * 100) == []
    assert reader.feed(b'x\n{"a": 123}\n') == [{"a": 123}]


def test_a_last_line_needs_no_line_break():
    async def read():
        chunks = [b'{"a": 1}']

        async def receive(_):
            if chunks:
                return chunks.pop()
            raise anyio.EndOfStream

        channel = JsonLines(SimpleNamespace(stdout=SimpleNamespace(receive=receive)), 100)
        assert [*await channel.receive(), *await channel.receive()] == [{"a": 1}]
        with pytest.raises(anyio.EndOfStream):
            await channel.receive()

    anyio.run(read)
