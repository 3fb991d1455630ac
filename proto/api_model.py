"""The API as the generators see it: the protos' calls, messages and enums, with their comments."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.api import annotations_pb2, field_behavior_pb2
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor, MethodDescriptor

ROOT = Path(__file__).parent.parent
PACKAGE = "sandlot.v1"
HTTP_BODY = "google.api.HttpBody"
VARIABLE = re.compile(r"\{([\w.]+)(?:=([^}]*))?\}")


@dataclass(frozen=True)
class Route:
    method: MethodDescriptor
    verb: str
    template: str
    body: str  # "*", the name of a field, or nothing

    @property
    def path(self) -> str:
        """The template as HTTP callers write it, with lowerCamel variables."""
        return VARIABLE.sub(lambda found: f"{{{self.field(found[1]).json_name}}}", self.template)

    @property
    def path_fields(self) -> list[FieldDescriptor]:
        return [self.field(name) for name, _ in VARIABLE.findall(self.template)]

    @property
    def other_fields(self) -> list[FieldDescriptor]:
        """The body if that is "*"; otherwise the query."""
        fields = self.method.input_type.fields
        return [field for field in fields if field not in self.path_fields and field.name != self.body]

    @property
    def takes_bytes(self) -> bool:
        return self.body not in ("", "*") and self.field(self.body).message_type.full_name == HTTP_BODY

    @property
    def gives_bytes(self) -> bool:
        return self.method.output_type.full_name == HTTP_BODY

    @property
    def gives_lines(self) -> bool:
        return self.method.server_streaming and not self.gives_bytes

    def field(self, name: str) -> FieldDescriptor:
        return self.method.input_type.fields_by_name[name]


class Api:
    def __init__(self) -> None:
        # deploy/sandlot.binpb has no comments, so that Envoy loads less.
        build = [Path(sys.executable).with_name("buf"), "build", "--as-file-descriptor-set", "--output", "-"]
        built = subprocess.run(build, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        self.pool = descriptor_pool.DescriptorPool()
        self.files = []
        self._comments: dict[str, str] = {}
        for file in descriptor_pb2.FileDescriptorSet.FromString(built).file:
            self.pool.Add(file)
            if file.package == PACKAGE:
                self.files.append(self.pool.FindFileByName(file.name))
                self._read_comments(file)
        self.files.sort(key=lambda file: file.name)
        self.services = [service for file in self.files for service in file.services_by_name.values()]
        self.methods = [method for service in self.services for method in service.methods]
        self.routes = [route for method in self.methods for route in routes_of(method)]

    def comment(self, described: Any, member: str = "") -> str:
        """The comment on a descriptor, or on one value of an enum, with a line for each paragraph."""
        return self._comments.get(described.full_name + (f".{member}" if member else ""), "")

    def _read_comments(self, file: descriptor_pb2.FileDescriptorProto) -> None:
        for location in file.source_code_info.location:
            if not location.leading_comments or len(location.path) % 2:
                continue
            # A path is pairs of a field's number and an index, from the file down.
            node, names = file, [file.package]
            for number, index in zip(location.path[::2], location.path[1::2], strict=True):
                node = getattr(node, node.DESCRIPTOR.fields_by_number[number].name)[index]
                names.append(getattr(node, "name", ""))
            paragraphs = re.split(r"\n\s*\n", location.leading_comments.strip())
            self._comments[".".join(names)] = "\n\n".join(" ".join(text.split()) for text in paragraphs)


def routes_of(method: MethodDescriptor) -> list[Route]:
    first = method.GetOptions().Extensions[annotations_pb2.http]
    return [
        Route(method, verb.upper(), getattr(rule, verb), rule.body)
        for rule in (first, *first.additional_bindings)
        if (verb := rule.WhichOneof("pattern"))
    ]


def behaviors(field: FieldDescriptor) -> list[str]:
    """Such as REQUIRED and OUTPUT_ONLY."""
    numbers = field.GetOptions().Extensions[field_behavior_pb2.field_behavior]
    return [field_behavior_pb2.FieldBehavior.Name(number) for number in numbers]


def remarks(field: FieldDescriptor) -> str:
    """What a field's options say, as sentences."""
    said = [f"{name.replace('_', ' ').capitalize()}." for name in behaviors(field)]
    if field.containing_oneof and len(field.containing_oneof.fields) > 1:
        said.append(f"One of `{field.containing_oneof.name}`.")
    return " ".join(said)


def map_value(field: FieldDescriptor) -> FieldDescriptor | None:
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    return field.message_type.fields_by_name["value"] if is_map else None


def short_name(described: Descriptor | EnumDescriptor) -> str:
    return described.full_name.removeprefix(f"{PACKAGE}.")
