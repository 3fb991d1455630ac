"""Reads a table of a file into one of the API's messages, so that files use the API's own names."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from google.api import field_behavior_pb2 as behavior
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from sandlot_server.config import durations
from sandlot_server.config.loader import spelt_as
from sandlot_server.errors import InvalidArgument, suggest

M = TypeVar("M", bound=Message)


def mistake(path: Path, key: str, cause: str) -> InvalidArgument:
    return InvalidArgument("BAD_CONFIG", f"{path}: {key.lstrip('.') or 'the top level'}: {cause}")


def settable(message: Message) -> dict[str, Any]:
    """The fields that a caller may set, by name."""
    return {each.name: each for each in message.DESCRIPTOR.fields if not _is(each, behavior.OUTPUT_ONLY)}


def read_message(table: object, message: M, path: Path, where: str) -> M:
    read_messages(table, [message], path, where)
    return message


def read_messages(table: object, messages: list[Message], path: Path, where: str) -> None:
    """Each key goes to the first of the messages that has such a field."""
    known = {name: (each, field) for each in reversed(messages) for name, field in settable(each).items()}
    for name, value in read_table(table, known, path, where).items():
        _set(*known[name], value, path, f"{where}.{name}")


def read_table(table: object, known: Collection[str], path: Path, where: str) -> dict[str, Any]:
    """The table with its keys spelt as in `known`."""
    if not isinstance(table, dict):
        raise mistake(path, where, f"expected a table of keys and values, not {_shown(table)}.")
    result: dict[str, Any] = {}
    for key, value in table.items():
        if (name := spelt_as(key, known)) is None:
            raise mistake(path, f"{where}.{key}", f"unknown key. {suggest(str(key), known)}")
        if name in result:
            raise mistake(path, f"{where}.{name}", "it is given twice. Remove one.")
        result[name] = value
    return result


def read_seconds(value: object, path: Path, where: str) -> float:
    if (seconds := durations.parse_seconds(str(value))) is None:
        raise mistake(path, where, f"{_shown(value)} is not a duration. {durations.REMEDY}")
    return seconds


def _set(message: Message, field: Any, value: Any, path: Path, where: str) -> None:
    target = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        if not isinstance(value, dict):
            raise mistake(path, where, f"expected a table of keys and values, not {_shown(value)}.")
        for key, item in value.items():
            if not isinstance(item, str):
                raise mistake(path, f"{where}.{key}", "expected text. Put the value in quotes.")
            target[str(key)] = item
    elif field.is_repeated:
        if not isinstance(value, list):
            raise mistake(path, where, f"expected a list, not {_shown(value)}.")
        for at, item in enumerate(value):
            if field.message_type:
                _fill(target.add(), item, path, f"{where}[{at}]")
            else:
                target.extend(_scalar(message, field, item, path, f"{where}[{at}]"))
    elif field.message_type:
        _fill(target, value, path, where)
    else:
        setattr(message, field.name, _scalar(message, field, value, path, where))


def _fill(message: Any, value: object, path: Path, where: str) -> None:
    if message.DESCRIPTOR.full_name == "google.protobuf.Duration":
        message.FromNanoseconds(round(read_seconds(value, path, where) * 1e9))
        return
    message.SetInParent()
    read_message(value, message, path, where)
    for name, field in settable(message).items():
        if _is(field, behavior.REQUIRED) and not getattr(message, name):
            raise mistake(path, f"{where}.{name}", "it is missing. Add it.")


def _scalar(message: Message, field: Any, value: Any, path: Path, where: str) -> Any:
    if field.enum_type:
        names = [each.name.lower() for each in field.enum_type.values if each.number]
        if (word := str(value).lower().replace("-", "_")) not in names:
            raise mistake(path, where, f"{_shown(value)} is unknown. {suggest(word, names)}")
        value = word.upper()
    elif field.type == FieldDescriptor.TYPE_BOOL:
        value = {"true": True, "yes": True, "false": False, "no": False}.get(str(value).lower(), value)
    try:
        if value is None or (isinstance(value, bool) and field.type != FieldDescriptor.TYPE_BOOL):
            raise TypeError
        parsed = json_format.ParseDict({field.name: [value] if field.is_repeated else value}, type(message)())
    except (json_format.ParseError, TypeError):
        kinds = {
            FieldDescriptor.TYPE_STRING: "text in quotes",
            FieldDescriptor.TYPE_BOOL: "true or false",
            FieldDescriptor.TYPE_DOUBLE: "a number",
        }
        expected = kinds.get(field.type, "a whole number")
        raise mistake(path, where, f"expected {expected}, not {_shown(value)}.") from None
    return getattr(parsed, field.name)


def _is(field: Any, wanted: int) -> bool:
    return wanted in field.GetOptions().Extensions[behavior.field_behavior]


def _shown(value: object) -> str:
    return {dict: "a table", list: "a list", type(None): "nothing"}.get(type(value)) or repr(value)[:80]
