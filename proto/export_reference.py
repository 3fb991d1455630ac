"""The API reference, in Markdown."""

from collections.abc import Iterator
from pathlib import Path

from api_model import PACKAGE, Api, map_value, remarks, routes_of, short_name
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor, MethodDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

HEAD = """\
# API reference

<!-- Generated from proto/ by `make generate`: do not edit. -->

The package is `sandlot.v1`. Fields are shown as the protos name them; in JSON they are lowerCamel.
[The HTTP front](http.md) explains the wire format.
"""


def render(api: Api) -> str:
    lines = [HEAD]
    for service in api.services:
        lines += [f"## {service.name}\n", api.comment(service) + "\n"]
        lines += ["| Call | HTTP | Request | Reply | What it does |", "|---|---|---|---|---|"]
        lines += [*(_call(api, method) for method in service.methods), ""]
    for file in api.files:
        if file.message_types_by_name:
            lines.append(f"## {Path(file.name).name}\n")
        for message in file.message_types_by_name.values():
            lines += _message(api, message)
    return "\n".join(lines)


def _call(api: Api, method: MethodDescriptor) -> str:
    http = [
        f"`{route.verb} {route.path}`"
        + (f" with `{route.body}` as the body" if route.body.strip("*") else "")
        for route in routes_of(method)
    ]
    request = "stream " * method.client_streaming + _link(method.input_type)
    reply = "stream " * method.server_streaming + _link(method.output_type)
    return _row(method.name, ", ".join(http) or "gRPC only", request, reply, api.comment(method))


def _message(api: Api, message: Descriptor) -> Iterator[str]:
    yield f"### {short_name(message)}\n\n{api.comment(message)}\n"
    if message.fields:
        yield "| Field | Type | Meaning |\n|---|---|---|"
        for field in message.fields:
            yield _row(f"`{field.name}`", _type(field), f"{remarks(field)} {api.comment(field)}")
        yield ""
    for enum in message.enum_types:
        yield f"### {short_name(enum)}\n\n{api.comment(enum)}\n\n| Value | Meaning |\n|---|---|"
        yield from (_row(f"`{value.name}`", api.comment(enum, value.name)) for value in enum.values)
        yield ""
    for nested in message.nested_types:
        if not nested.GetOptions().map_entry:
            yield from _message(api, nested)


def _type(field: FieldDescriptor) -> str:
    if value := map_value(field):
        return f"map of {_type(value)}"
    named = field.message_type or field.enum_type
    if named:
        return "repeated " * field.is_repeated + _link(named)
    scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    is_optional = field.containing_oneof is not None and len(field.containing_oneof.fields) == 1
    return "repeated " * field.is_repeated + "optional " * is_optional + scalar


def _link(described: Descriptor | EnumDescriptor) -> str:
    if described.file.package != PACKAGE:
        return described.full_name
    name = short_name(described)
    return f"[{name}](#{name.lower().replace('.', '')})"


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
