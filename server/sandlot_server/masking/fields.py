"""Walks a protobuf message, for the rules that apply to every field alike."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import Message


class Text(NamedTuple):
    path: str
    value: str
    replace: Callable[[str], None]


def texts(message: Message, prefix: str = "") -> Iterator[Text]:
    """Every string that is set, except ids: those are Sandlot's own, and must stay as they are."""
    for path, value, replace in _values(message, prefix):
        if isinstance(value, Message):
            yield from texts(value, f"{path}.")
        elif isinstance(value, str) and path.rpartition(".")[2].rpartition("_")[2] != "id":
            yield Text(path, value, replace)


def lists(message: Message, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every repeated field that is set, with its path."""
    for field, value in message.ListFields():
        if field.is_repeated and not hasattr(value, "keys"):
            yield prefix + field.name, value
    for path, value, _ in _values(message, prefix):
        if isinstance(value, Message):
            yield from lists(value, f"{path}.")


def _values(message: Message, prefix: str) -> Iterator[tuple[str, Any, Callable[[str], None]]]:
    for field, value in message.ListFields():
        if not field.is_repeated:
            yield prefix + field.name, value, partial(setattr, message, field.name)
            continue
        for key in list(value) if hasattr(value, "keys") else range(len(value)):
            yield f"{prefix}{field.name}[{key}]", value[key], partial(_set_item, value, key)


def _set_item(container: Any, key: Any, value: str) -> None:
    container[key] = value
