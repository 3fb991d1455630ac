"""Makes a tool's schema one that every agent and provider takes, and knows what providers still refuse.

The result may accept more than the original. Whoever runs the tool checks the arguments against that.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from sandlot_server.agents.contract import Json

# OpenAI and Google take only so many tools, and the agent needs room for its own.
_AGENTS_OWN_TOOLS = 20
_MAX_TOOLS = {"openai-chat": 128, "openai-responses": 128, "gemini": 512}
_ANTHROPIC_ARGUMENT = re.compile(r"[A-Za-z0-9_.-]{1,64}")

_CHOICES = ("anyOf", "oneOf")
_NOT_AT_THE_TOP = (*_CHOICES, "allOf", "not", "enum", "const", "if", "then", "else")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = (*_CHOICES, "allOf", "prefixItems", "items", "contains", "not", "if", "then", "else")
_MAX_REFERENCES = 100


def room_for_tools(api: str) -> int | None:
    return _MAX_TOOLS[api] - _AGENTS_OWN_TOOLS if api in _MAX_TOOLS else None


def refusal(api: str, schema: Json) -> str:
    """Why a provider would refuse an adapted schema, if it would."""
    for name in schema["properties"] if api == "anthropic-messages" else ():
        if not _ANTHROPIC_ARGUMENT.fullmatch(name):
            return (
                f"has the argument {name[:100]!r}, and Anthropic's API takes only names of up to 64 letters, "
                "digits, '_', '.' and '-'"
            )
    return ""


def adapt(description: str, schema: Json) -> tuple[str, Json]:
    """What the schema can no longer say is added to the description."""
    spelt_out = _spelt_out(schema)
    properties, required = _Arguments(spelt_out).of(spelt_out)
    adapted = {key: value for key, value in spelt_out.items() if key not in (*_NOT_AT_THE_TOP, "$ref")}
    adapted |= {"type": "object", "properties": properties, "required": sorted(required & properties.keys())}
    if not adapted["required"]:
        del adapted["required"]
    if rules := {key: schema[key] for key in _NOT_AT_THE_TOP if key in schema}:
        description = (
            f"{description}\n\nThe arguments must also meet: {json.dumps(rules, ensure_ascii=False)}"
        )
    return description.strip(), adapted


def _spelt_out(schema: Any) -> Any:
    """With no `true` or `false` for a schema, and no array that does not say what it holds."""
    if isinstance(schema, list):
        return [_spelt_out(each) for each in schema]
    if not isinstance(schema, dict):
        return {"not": {}} if schema is False else {}
    result = {key: _spelt_out(value) if key in _SCHEMAS else value for key, value in schema.items()}
    for key in _SCHEMAS_BY_NAME:
        if isinstance(named := schema.get(key), dict):
            kept = (name for name in named if key != "properties" or named[name] is not False)
            result[key] = {name: _spelt_out(named[name]) for name in kept}
    if isinstance(schema.get("additionalProperties"), dict):
        result["additionalProperties"] = _spelt_out(schema["additionalProperties"])
    if schema.get("type") == "array" or "array" in _listed(schema.get("type")):
        result.setdefault("items", {})
    return result


class _Arguments:
    """Collects the arguments that a schema names anywhere in its top level's alternatives."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._references = 0

    def of(self, schema: Any) -> tuple[Json, set[str]]:
        """Their schemas by name, and the names that every alternative requires."""
        if not isinstance(schema, dict):
            return {}, set()
        own = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        required = {name for name in _listed(schema.get("required")) if isinstance(name, str)}
        parts = [self.of(each) for each in (*_listed(schema.get("allOf")), self._referred(schema))]
        required.update(*(names for _, names in parts))
        for key in _CHOICES:
            if choices := [self.of(each) for each in _listed(schema.get(key))]:
                required |= set.intersection(*(names for _, names in choices))
                parts += choices
        variants: dict[str, dict[str, Any]] = {}
        for properties, _ in parts:
            for name, each in properties.items():
                variants.setdefault(name, {})[json.dumps(each)] = each
        return {name: _any_of(each.values()) for name, each in variants.items()} | own, required

    def _referred(self, schema: Json) -> Any:
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        self._references += 1  # they can form a cycle
        target: Any = self._root if self._references <= _MAX_REFERENCES else None
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


def _any_of(schemas: Collection[Any]) -> Any:
    return next(iter(schemas)) if len(schemas) == 1 else {"anyOf": list(schemas)}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
