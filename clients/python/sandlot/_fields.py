"""Makes the API's messages from plain values, and names a slip in them as the server would."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from google.protobuf.message import Message

from sandlot._errors import InvalidArgument

M = TypeVar("M", bound=Message)


def message(kind: type[M], fields: Mapping[str, Any]) -> M:
    return kind(**_checked(kind.DESCRIPTOR, fields, ""))


def duration(value: float | timedelta, name: str) -> timedelta:
    """Every duration may be given in seconds."""
    if isinstance(value, timedelta):
        return value
    try:
        return timedelta(seconds=value)
    except (TypeError, ValueError, OverflowError):
        message = f"'{name}' cannot be {value!r}. Give a number of seconds, or a timedelta."
        raise InvalidArgument("MALFORMED_REQUEST", message) from None


def paths(descriptor: Any, fields: Mapping[str, Any]) -> Iterator[str]:
    """For an update's mask: the innermost fields that are given. An empty value stands for all within it."""
    for name, value in fields.items():
        field = descriptor.fields_by_name[name]
        inner = field.message_type
        if isinstance(value, Message):
            value = {each.name: its_value for each, its_value in value.ListFields()}
        if value and inner and not field.is_repeated and inner.file.package == descriptor.file.package:
            yield from (f"{name}.{path}" for path in paths(inner, value))
        else:
            yield name


def _checked(descriptor: Any, fields: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    checked = {}
    for name, value in fields.items():
        if (field := descriptor.fields_by_name.get(name)) is None:
            remedy = _suggest(str(name), descriptor.fields_by_name)
            raise InvalidArgument("UNKNOWN_FIELD", f"The key '{prefix}{name}' is unknown. {remedy}")
        if isinstance(value, list | tuple):
            checked[name] = [_value(field, item, prefix, f"[{at}]") for at, item in enumerate(value)]
        else:
            checked[name] = _value(field, value, prefix)
    return checked


def _value(field: Any, item: Any, prefix: str, index: str = "") -> Any:
    inner, name = field.message_type, prefix + field.name
    if isinstance(item, Mapping) and inner and not inner.GetOptions().map_entry:
        return _checked(inner, item, f"{name}{index}.")
    if inner and inner.full_name == "google.protobuf.Duration" and isinstance(item, int | float | str):
        return duration(item, name)  # type: ignore[arg-type]
    if isinstance(item, str) and field.enum_type and item not in field.enum_type.values_by_name:
        remedy = _suggest(item, field.enum_type.values_by_name)
        raise InvalidArgument("MALFORMED_REQUEST", f"'{name}' cannot be {item!r}. {remedy}")
    return item


def _suggest(given: str, choices: Iterable[str]) -> str:
    by_letters = {choice.lower().replace("_", ""): choice for choice in choices}
    close = difflib.get_close_matches(given[:100].lower().replace("_", ""), by_letters, n=1)
    guess = f"Did you mean {by_letters[close[0]]}? " if close else ""
    return f"{guess}The choices are: {', '.join(by_letters.values())}."
