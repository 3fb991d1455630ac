"""Reads an agent's JSON tolerantly: a part of the wrong type counts as absent."""

from typing import Any

from sandlot_server.agents.contract import Json


def table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def tables(value: Any) -> list[Json]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def text(*values: Any) -> str:
    """The first that is a string with something in it."""
    return next((value for value in values if isinstance(value, str) and value), "")


def integer(*values: Any) -> int | None:
    """The first that is a whole number, and small enough for any field."""
    return next((value for value in values if type(value) is int and abs(value) < 2**31), None)


def block_text(block: Json) -> str | None:
    """A content block as text, or None for one that has no such form, like an image."""
    if isinstance(block.get("text"), str):
        return str(block["text"])
    if block.get("type") == "resource_link":
        return f"[{text(block.get('name'), block.get('uri'))}]({text(block.get('uri'))})"
    return text(table(block.get("resource")).get("text")) or None
