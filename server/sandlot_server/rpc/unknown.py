"""Refuses the fields and enum values of a request that this server does not know.

Protobuf would pass over them, so a newer client's restriction would be dropped unseen. Envoy does the same
for JSON, in deploy/envoy/fields.lua.
"""

from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from sandlot_server.errors import InvalidArgument


def refuse_unknown(message: Message, path: str = "") -> None:
    for unknown in UnknownFieldSet(message):  # type: ignore[attr-defined]
        raise InvalidArgument(
            "UNKNOWN_FIELD",
            f"{path or 'The request'} has a field number {unknown.field_number} that this server's "
            f"{message.DESCRIPTOR.full_name} lacks, or has with another type. Leave it out, or upgrade the "
            "server to the client's version.",
        )
    field: Any
    for field, value in message.ListFields():
        name = f"{path}.{field.name}".lstrip(".")
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            if entry.message_type or entry.enum_type:
                for key in value:
                    _check(entry, value[key], f"{name}[{str(key)[:100]!r}]")
        elif not field.is_repeated:
            _check(field, value, name)
        elif field.message_type or field.enum_type:
            for at, item in enumerate(value):
                _check(field, item, f"{name}[{at}]")


def _check(field: Any, value: Any, path: str) -> None:
    if field.message_type:
        refuse_unknown(value, path)
    elif field.enum_type and value not in field.enum_type.values_by_number:
        choices = ", ".join(f"{each.name} ({each.number})" for each in field.enum_type.values)
        raise InvalidArgument("MALFORMED_REQUEST", f"{path} cannot be {value}. The choices are: {choices}.")
