"""A secret is masked in an agent's memory, and the memory stays readable whatever the secret's value is."""

import json
import sqlite3
from contextlib import closing

import pytest

from sandlot_server.masking.masker import Masker
from sandlot_server.masking.memory import mask_files

ID = "a8c98b50-7577-4459-8848-cf3bee5e133d"


def entry(said):
    call = {"type": "tool_use", "id": ID, "input": {"id": said, "command": f"echo {said}"}}
    return {
        "parentUuid": ID,
        "timestamp": "2026-12-30T03:08:43.127Z",
        "created": 1798600123456,
        "stop_reason": "end_turn",
        "message": {"role": "assistant", "content": [{"type": "text", "text": said}, call]},
        "arguments": json.dumps({"cmd": said}),
        "image": {"media_type": "image/png", "data": "A" * 80},
        "output": "a\nother line",
    }


@pytest.fixture
def mask(tmp_path):
    return lambda secret, **files: mask_files(files, Masker([secret]), tmp_path)


@pytest.mark.parametrize(
    "secret",
    [
        *("assistant", "content", "tool_use", "end_turn", "parentUuid", "image/png", "AAAAAA"),
        *("123456", "2026-12-30", "a8c98b50", ID, '"role": "assistant"', '"}, {"', "nother"),
        *('pä"ss\\word', "Zq7-hunter2-Xk9", '{"type": "service_account", "key": "k"}'),
    ],
)
def test_in_json_only_what_was_said_changes(mask, secret):
    before, after = entry(secret), entry("*" * len(secret))
    files = mask(
        secret, lines=f"{json.dumps(before)}\n".encode() * 2, whole=json.dumps(before, indent=1).encode()
    )
    assert list(map(json.loads, files["lines"].splitlines())) == [after, after]
    assert json.loads(files["whole"]) == after


def test_a_secret_is_also_masked_as_a_key_a_number_plain_text_or_in_a_cut_line(mask):
    data = b'{"input": {"pin": 12345678, "12345678": 1}}\n{"text": "12345678'
    assert b"12345678" not in mask("12345678", lines=data)["lines"]
    assert mask("assistant", **{"out.txt": b'{"role": "assistant"}'}) == {"out.txt": b'{"role": "*********"}'}


def test_reasoning_that_was_masked_loses_its_signature(mask):
    thoughts = [{"type": "thinking", "thinking": text, "signature": "c2ln"} for text in ("a hunter2", "hm")]
    masked = json.loads(mask("hunter2", file=json.dumps(thoughts).encode())["file"])
    assert masked == [{"type": "text", "text": "a *******"}, thoughts[1]]


@pytest.mark.parametrize(
    "secret", ["SQLite format 3", "CREATE TABLE", "message", "assistant", "Zq7-hunter2-Xk9"]
)
def test_a_database_stays_whole_and_keeps_no_trace(mask, tmp_path, secret):
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE message (role text, data text, title text)")
        # In some of these rows, the secret lies across two pages.
        rows = [
            ("assistant", json.dumps(entry(secret)), "x" * 4000 + secret + "x" * n) for n in range(4080, 4095)
        ]
        db.executemany("INSERT INTO message VALUES (?, ?, ?)", rows)
        files = mask(secret, **{name: (tmp_path / name).read_bytes() for name in ("db", "db-wal")})
    assert files["db-wal"] == b"" and b"hunter2" not in files["db"]
    (tmp_path / "copy").write_bytes(files["db"])
    with closing(sqlite3.connect(tmp_path / "copy")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        found = [
            (role, json.loads(data), title.strip("x"))
            for role, data, title in db.execute("SELECT * FROM message")
        ]
    stars = "*" * len(secret)
    assert found == [("assistant", entry(stars), stars)] * len(rows)
