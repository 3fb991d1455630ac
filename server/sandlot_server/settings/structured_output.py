"""Checks an agent's answer, or a tool's arguments, against a JSON Schema. No agent does this reliably."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anyio
import msgspec

from sandlot_server.errors import InvalidArgument

DEFAULT_RETRIES = 2
MAX_RETRIES = 10
MAX_SCHEMA_BYTES = 64 << 10
MAX_SECONDS = 5

# -P keeps the current folder, which an agent may have written to, off the import path.
_WORKER = [sys.executable, "-P", str(Path(__file__).with_name("schema_worker.py"))]
_TOO_COSTLY = "checking it takes too much time or memory. Use a simpler schema"
_MAX_REMEMBERED = 10_000

_workers = anyio.Semaphore(8)
_usable: set[bytes] = set()  # the digests of schemas that have passed


class Mismatch(Exception):
    pass


def check_size(schema_json: str, field: str) -> None:
    if len(schema_json.encode()) > MAX_SCHEMA_BYTES:
        raise unusable(field, f"it is over {MAX_SCHEMA_BYTES >> 10} KiB")


def check_trusted_schema(schema_json: str, field: str) -> None:
    """In this process, for one from the operator's or the user's own file."""
    from sandlot_server.settings import schema_worker

    check_size(schema_json, field)
    if cause := schema_worker.faults([schema_json])[0]:
        raise unusable(field, cause)


async def check_schemas(by_field: Mapping[str, str]) -> None:
    new = {field: schema for field, schema in by_field.items() if _digest(schema) not in _usable}
    if not new:
        return
    if (causes := await _ask("faults", list(new.values()))) is None:
        raise unusable(" or ".join(list(new)[:3]), _TOO_COSTLY)
    for field, cause in zip(new, causes, strict=True):
        if cause:
            raise unusable(field, cause)
    if len(_usable) > _MAX_REMEMBERED:
        _usable.clear()
    _usable.update(map(_digest, new.values()))


async def extract(text: str, schema_json: str, *, as_yaml: bool = False) -> str:
    """The value in a message that meets the schema, as JSON."""
    value, mistake = await _ask("extract_yaml" if as_yaml else "extract", text, schema_json) or (
        "",
        _TOO_COSTLY,
    )
    if mistake:
        raise Mismatch(mistake)
    return str(value)


async def mistake_in(value_json: str, schema_json: str) -> str:
    """Empty if the value meets the schema."""
    mistake = await _ask("mistake", value_json, schema_json)
    return _TOO_COSTLY if mistake is None else str(mistake)


def unusable(field: str, cause: str) -> InvalidArgument:
    return InvalidArgument("BAD_SCHEMA", f"{field} is not a usable JSON Schema: {cause}")


async def _ask(method: str, *arguments: object) -> Any:
    """None if it met a limit."""
    async with _workers:
        with anyio.move_on_after(MAX_SECONDS):
            done = await anyio.run_process(
                _WORKER, input=msgspec.json.encode([method, arguments]), check=False
            )
            return None if done.returncode else msgspec.json.decode(done.stdout)
    return None


def _digest(schema_json: str) -> bytes:
    return hashlib.sha256(schema_json.encode()).digest()
