"""The program that applies JSON Schemas. A small schema can take for ever, and only a process can be stopped.

It reads a method's name and its arguments as JSON, and prints the result. It imports little, to start fast.
"""

import re
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jsonschema_rs
import msgspec

_KNOWN_DRAFT = re.compile(r"https?://json-schema\.org/draft(-0[467]|/2019-09|/2020-12)/schema#?")
_LIMITS = {resource.RLIMIT_CPU: 60, resource.RLIMIT_AS: 2 << 30, resource.RLIMIT_CORE: 0}


def faults(schemas: list[str]) -> list[str]:
    """Why each cannot be used; empty if it can."""
    return list(map(_fault, schemas))


def mistake(value_json: str, schema_json: str) -> str:
    return _mistake(msgspec.json.decode(value_json), _validator(schema_json))


def extract(text: str, schema_json: str) -> tuple[str, str]:
    """The JSON value in a message, which models like to wrap in prose or a code fence; or what is wrong."""
    validator, first = _validator(schema_json), ""
    bracketed = (text[text.find(left) : text.rfind(right) + 1] for left, right in ("{}", "[]"))
    for candidate in (text, *_fenced(text), *bracketed):
        with suppress(msgspec.DecodeError, RecursionError):
            if not (found := _mistake(msgspec.json.decode(candidate), validator)):
                return candidate.strip(), ""
            first = first or found
    return "", first or "it holds no JSON value"


def extract_yaml(text: str, schema_json: str) -> tuple[str, str]:
    """The same for YAML, as JSON. Nearly any prose is YAML, so a fenced block counts before the whole."""
    from sandlot_server.settings import core_yaml

    validator, first = _validator(schema_json), ""
    # A fence at the start of a line is no part of a value, as one in a block of text would be.
    blocks = re.findall(
        r"^```(?:ya?ml|json)?[ \t\r]*\n(.*?)^```", text, re.DOTALL | re.MULTILINE | re.IGNORECASE
    )
    for candidate in blocks[::-1] or [text]:
        try:
            value = core_yaml.read(candidate)
            if not (found := _mistake(value, validator)):
                return msgspec.json.encode(value).decode(), ""
        except ValueError as error:
            found = f"it is not usable YAML: {str(error)[:400]}"
        first = first or found
    return "", first


def _fenced(text: str) -> Iterator[str]:
    """The last first."""
    for block in reversed(text.split("```")[1:-1]):
        language, _, code = block.partition("\n")
        if language.strip().lower() in ("", "json"):
            yield code


def _fault(schema_json: str) -> str:
    try:
        _validator(schema_json)
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        return str(getattr(error, "message", error))[:300]
    return ""


def _mistake(value: Any, validator: Any) -> str:
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
        # The message begins with the value, which may be long, and ends with the rule.
        message = (
            error.message if len(error.message) < 500 else f"{error.message[:200]}…{error.message[-300:]}"
        )
        return f"at ${path[:300]}, {message}"
    except ValueError as error:  # it is nested too deeply, say
        return str(error)[:500]
    return ""


def _validator(schema_json: str) -> Any:
    schema = msgspec.json.decode(schema_json.removeprefix("\ufeff"), type=dict)
    if isinstance(draft := schema.get("$schema"), str) and not _KNOWN_DRAFT.fullmatch(draft):
        del schema["$schema"]
    return jsonschema_rs.validator_for(schema, validate_formats=False, retriever=_refuse_to_fetch)


def _refuse_to_fetch(_: str) -> Any:
    raise ValueError("it points outside the schema, and nothing is fetched")


if __name__ == "__main__":
    for kind, most in _LIMITS.items():  # which also hold if the server is killed
        with suppress(ValueError, OSError):
            resource.setrlimit(kind, (most, most))
    name, arguments = msgspec.json.decode(sys.stdin.buffer.read())
    sys.stdout.buffer.write(msgspec.json.encode(globals()[name](*arguments)))
