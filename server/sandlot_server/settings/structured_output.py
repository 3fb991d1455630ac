"""Checks an agent's answer against a turn's JSON Schema. No agent does this reliably by itself."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from sandlot_server.errors import InvalidArgument

DEFAULT_RETRIES = 2
MAX_RETRIES = 10
MAX_SCHEMA_BYTES = 64 << 10


class Mismatch(Exception):
    pass


def check_schema(schema_json: str, field: str = "output_schema_json") -> None:
    from jsonschema import SchemaError
    from referencing.exceptions import Unresolvable

    try:
        if len(schema_json.encode()) > MAX_SCHEMA_BYTES:
            raise ValueError(f"it is over {MAX_SCHEMA_BYTES >> 10} KiB")
        validator = _validator(schema_json)
        validator.check_schema(validator.schema)
        for reference in _references(validator.schema):
            if not reference.startswith("#"):
                raise ValueError(f"its $ref {reference!r} points outside it, and nothing is fetched")
            validator.evolve(schema={"$ref": reference}).is_valid(None)
    except (ValueError, SchemaError, Unresolvable, RecursionError) as error:
        cause = str(getattr(error, "message", error))[:300]
        raise InvalidArgument("BAD_SCHEMA", f"{field} is not a usable JSON Schema: {cause}") from None


def extract(text: str, schema_json: str) -> str:
    """The JSON value in a message, which models like to wrap in prose or a code fence."""
    mistake = ""
    fenced = re.findall(r"```(?:json)?\s*\n(.*?)```", text, re.DOTALL | re.IGNORECASE)
    outermost = [text[text.find(left) : text.rfind(right) + 1] for left, right in ("{}", "[]")]
    for candidate in (text, *reversed(fenced), *outermost):
        with suppress(msgspec.DecodeError, RecursionError):
            if not (found := mistake_in(msgspec.json.decode(candidate), schema_json)):
                return candidate.strip()
            mistake = mistake or found
    raise Mismatch(mistake or "it holds no JSON value")


def mistake_in(value: Any, schema_json: str) -> str:
    """Empty if the value meets the schema."""
    from jsonschema.exceptions import best_match

    error = best_match(_validator(schema_json).iter_errors(value))
    return "" if error is None else f"at {error.json_path}, {error.message[:500]}"


def _validator(schema_json: str) -> Any:
    from jsonschema.validators import Draft202012Validator, validator_for
    from referencing import Registry

    schema = json.loads(schema_json.removeprefix("\ufeff"))
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise ValueError("it is not a JSON object with the keywords of a schema")
    return validator_for(schema, Draft202012Validator)(schema, registry=Registry())


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(child)
