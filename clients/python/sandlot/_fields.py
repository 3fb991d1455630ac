"""Makes the API's messages from plain values, and names a slip in them as the server would."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message

from sandlot._errors import InvalidArgument

M = TypeVar("M", bound=Message)


def message(kind: type[M], fields: Mapping[str, Any]) -> M:
    _check(kind.DESCRIPTOR, fields, "")
    return kind(**fields)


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


def _check(descriptor: Any, fields: Mapping[str, Any], prefix: str) -> None:
    for name, value in fields.items():
        if (field := descriptor.fields_by_name.get(name)) is None:
            remedy = _suggest(str(name), descriptor.fields_by_name)
            raise InvalidArgument("UNKNOWN_FIELD", f"The key '{prefix}{name}' is unknown. {remedy}")
        items = (
            {f"[{at}]": item for at, item in enumerate(value)}
            if isinstance(value, list | tuple)
            else {"": value}
        )
        for index, item in items.items():
            if (
                isinstance(item, Mapping)
                and field.message_type
                and not field.message_type.GetOptions().map_entry
            ):
                _check(field.message_type, item, f"{prefix}{name}{index}.")
            elif isinstance(item, str) and field.enum_type and item not in field.enum_type.values_by_name:
                remedy = _suggest(item, field.enum_type.values_by_name)
                raise InvalidArgument("MALFORMED_REQUEST", f"'{prefix}{name}' cannot be {item!r}. {remedy}")


def _suggest(given: str, choices: Iterable[str]) -> str:
    by_letters = {choice.lower().replace("_", ""): choice for choice in choices}
    close = difflib.get_close_matches(given[:100].lower().replace("_", ""), by_letters, n=1)
    guess = f"Did you mean {by_letters[close[0]]}? " if close else ""
    return f"{guess}The choices are: {', '.join(by_letters.values())}."
