"""Masks secrets in a copy of an agent's memory, so that the agent can still read it.

A secret can be any text, such as `assistant` or `20261230`. So JSON and SQLite files are taken apart, and a
secret is masked in what was said and done, but not in the format's own names, ids, times and numbers.
"""

import json
import re
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandlot_server.masking import database
from sandlot_server.masking.masker import Masker

# Keys whose whole value comes from a model or a tool, whatever its shape.
_FREE_FORM = re.compile(
    r"(raw_?)?(input|output)|args|arguments|response|\w*result|structured_?content|metadata|details", re.I
)
# Keys of text. The items of a list count as being under the list's key, and a document itself under "".
_TEXT = re.compile(
    r"|\w*(text|content|message|prompt|thinking|title|output|std(out|err)|command|cmd|error|description|lines)s?",
    re.I,
)
# Keys of values that an agent parses or looks things up by.
_REFERENCE = re.compile(
    r"\w*(ids?|hash|digest|time(stamp)?|date|updated|duration|cost|version|model|cwd|directory|worktree|roots?)",
    re.I,
)
_TAG = re.compile(r"\w*(type|kind|role|status)", re.I)
_NAME = re.compile(r"(?=.{1,48}\Z)[A-Za-z_$./-]+(\d{1,3}[A-Za-z_./-]*)?")
_BASE64 = re.compile(r"(data:[\w/+;.-]+,)?[A-Za-z0-9+/_=-]{64,}")
_PLAIN_SUFFIXES = (".txt", ".md")


def mask_files(files: dict[str, bytes], masker: Masker, scratch: Path) -> dict[str, bytes]:
    """By path. Raises sqlite3.Error for a database that holds a secret and cannot be edited."""
    masked = dict(files)
    for path in files:
        data, wal = masked[path], files.get(f"{path}-wal", b"")
        if data.startswith(database.HEADER):
            if masker.may_span_pages(data) or masker.may_span_pages(wal):
                masked[path] = database.edited(data, wal, lambda db: _mask_rows(db, masker), scratch)
                masked |= {f"{path}-wal": b""} if wal else {}
        elif path.endswith(_PLAIN_SUFFIXES):
            masked[path] = masker.file(data)
        elif masker.found_in(data):
            masked[path] = _mask_document(data, masker) or b"\n".join(
                _mask_document(line, masker) or masker.file(line) for line in data.split(b"\n")
            )
    return masked


def _mask_rows(db: sqlite3.Connection, masker: Masker) -> None:
    def mask(column: str, data: bytes | None) -> bytes | None:
        if not (data and masker.found_in(data)):
            return data
        with suppress(UnicodeError):
            return _mask_document(data, masker) or _mask_text(data.decode(), column, False, masker).encode()
        return masker.file(data)

    db.create_function("mask", 2, mask)
    columns = db.execute(
        """SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
           WHERE t.type = 'table' AND t.rootpage > 0 AND substr(t.name, 1, 7) <> 'sqlite_'"""
    )
    for table, column in columns.fetchall():
        name = database.quoted(column)
        masked = f"mask(:column, CAST({name} AS BLOB))"
        for kind in ("text", "blob"):
            db.execute(
                f"""UPDATE {database.quoted(table)} SET {name} = CAST({masked} AS {kind})
                    WHERE typeof({name}) = '{kind}' AND {masked} <> CAST({name} AS BLOB)""",
                {"column": column},
            )


def _mask_document(data: bytes, masker: Masker) -> bytes | None:
    """None if it is not a JSON object or array."""
    if masker.found_in(data):
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(data), dict | list):
                masked = _mask(value, "", False, masker)
                return data if masked == value else json.dumps(masked, separators=(",", ":")).encode()
    return None


def _mask(value: Any, key: str, is_free_form: bool, masker: Masker) -> Any:
    if isinstance(value, list):
        return [_mask(item, key, is_free_form, masker) for item in value]
    if isinstance(value, dict):
        masked = {
            name if _NAME.fullmatch(name) else masker.stars(name): _mask(
                item, name, is_free_form or bool(_FREE_FORM.fullmatch(name)), masker
            )
            for name, item in value.items()
        }
        is_thought = value.get("type", value.get("part_kind")) in ("thinking", "reasoning")
        return _unsigned(masked) if is_thought and masked != value else masked
    if isinstance(value, str):
        return _mask_text(value, key, is_free_form, masker)
    # Arguments are the only numbers that a model writes, and that the agent does not read again.
    is_a_secret = is_free_form and isinstance(value, int) and masker.stars(str(value)).strip("*") == ""
    return 0 if is_a_secret else value


def _mask_text(text: str, key: str, is_free_form: bool, masker: Masker) -> str:
    if key in ("args", "arguments"):  # JSON in a string
        with suppress(ValueError):
            masked = _mask(arguments := json.loads(text), "", True, masker)
            return text if masked == arguments else json.dumps(masked)
    is_formal = not (is_free_form or _TEXT.fullmatch(key))
    if _NAME.fullmatch(text) and (is_formal or _TAG.fullmatch(key)):
        return text
    if is_formal and _REFERENCE.fullmatch(key):
        return text
    is_encoded = _BASE64.fullmatch(text) and (key == "encrypted_content" or not _TEXT.fullmatch(key))
    return (masker.distinctive if is_encoded else masker).stars(text)


def _unsigned(thought: dict[str, Any]) -> dict[str, Any]:
    """A provider refuses reasoning that no longer matches its signature."""
    if "thinking" in thought:
        return {"type": "text", "text": thought["thinking"]}
    return {name: item for name, item in thought.items() if name not in ("signature", "metadata")}
