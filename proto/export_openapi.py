"""The OpenAPI 3 document of the HTTP front."""

import json
import tomllib
from typing import Any

from api_model import ROOT, Api, Route, behaviors, map_value, remarks, routes_of, short_name
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor

Schema = dict[str, Any]

INT32 = {"type": "integer", "format": "int32"}
SCALARS: dict[int, Schema] = {
    FieldDescriptor.TYPE_STRING: {"type": "string"},
    FieldDescriptor.TYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.TYPE_BYTES: {"type": "string", "format": "byte"},
    FieldDescriptor.TYPE_DOUBLE: {"type": "number", "format": "double"},
    FieldDescriptor.TYPE_FLOAT: {"type": "number", "format": "float"},
    FieldDescriptor.TYPE_INT32: INT32,
    FieldDescriptor.TYPE_UINT32: {"type": "integer", "format": "int64", "minimum": 0},
    # JSON's numbers cannot hold 64 bits.
    FieldDescriptor.TYPE_INT64: {"type": "string", "format": "int64", "pattern": "^-?[0-9]+$"},
    FieldDescriptor.TYPE_UINT64: {"type": "string", "format": "uint64", "pattern": "^[0-9]+$"},
}
WELL_KNOWN: dict[str, Schema] = {
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.Duration": {"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]{1,9})?s$"},
    "google.protobuf.FieldMask": {"type": "string"},
    "google.protobuf.Empty": {"type": "object"},
    "google.rpc.Status": {"$ref": "#/components/schemas/Status"},
}
STATUS = {
    "type": "object",
    "description": "An error, as `google.rpc.Status`.",
    "required": ["code", "message", "details"],
    "properties": {
        "code": {**INT32, "description": "The gRPC status code."},
        "message": {"type": "string", "description": "The cause and the remedy, for people."},
        "details": {
            "type": "array",
            "description": "Holds a `google.rpc.ErrorInfo`, whose `reason` is stable.",
            "items": {
                "type": "object",
                "properties": {"@type": {"type": "string"}, "reason": {"type": "string"}},
                "additionalProperties": True,
            },
        },
    },
}
BYTES = {"schema": {"type": "string", "format": "binary"}}
ERROR = {"$ref": "#/components/responses/Error"}
HEALTH = {
    "operationId": "CheckHealth",
    "description": "Says whether the gRPC server is serving. It needs no token.",
    "security": [],
    "responses": {
        "200": {
            "description": "It is serving.",
            "content": {
                "application/json": {
                    "schema": {"type": "object", "properties": {"status": {"enum": ["SERVING"]}}}
                }
            },
        },
        "default": ERROR,
    },
}


def render(api: Api) -> str:
    return json.dumps(_Document(api).build(), indent=1) + "\n"


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


class _Document:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._schemas: dict[str, Schema] = {"Status": STATUS}

    def build(self) -> Schema:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        paths: dict[str, Schema] = {"/healthz": {"get": HEALTH}}
        for route in self._api.routes:
            paths.setdefault(route.path, {})[route.verb.lower()] = self._operation(route)
        error = {"description": "The call failed.", "content": _json(WELL_KNOWN["google.rpc.Status"])}
        return {
            "openapi": "3.1.0",
            "info": {
                "title": "Sandlot",
                "description": project["description"],
                "version": project["version"],
            },
            "tags": [{"name": s.name, "description": self._api.comment(s)} for s in self._api.services],
            "security": [{"token": []}],
            "paths": paths,
            "components": {
                "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
                "responses": {"Error": error},
                "schemas": dict(sorted(self._schemas.items())),
            },
        }

    def _operation(self, route: Route) -> Schema:
        binding = routes_of(route.method).index(route)
        parameters = [self._parameter(field, "path") for field in route.path_fields]
        if route.body != "*":
            parameters += [self._parameter(field, "query") for field in route.other_fields]
        return {
            "operationId": route.method.name + (str(binding + 1) if binding else ""),
            "tags": [route.method.containing_service.name],
            "description": self._api.comment(route.method),
            "parameters": parameters,
            **({"requestBody": self._request(route)} if route.body else {}),
            "responses": {"200": self._response(route), "default": ERROR},
        }

    def _parameter(self, field: FieldDescriptor, place: str) -> Schema:
        return {
            "name": field.json_name,
            "in": place,
            "description": self._api.comment(field),
            "required": place == "path" or "REQUIRED" in behaviors(field),
            "schema": self._type(field),
        }

    def _request(self, route: Route) -> Schema:
        if route.takes_bytes:
            return {"required": True, "content": {"application/octet-stream": BYTES}}
        if route.body == "*":
            fields, schema = route.other_fields, self._object(route.other_fields)
        else:
            message = route.field(route.body).message_type
            fields, schema = message.fields, self._reference(message)
        # Said here and not in the message's own schema, because an update may leave these out.
        required = [field.json_name for field in fields if "REQUIRED" in behaviors(field)]
        if required and route.verb != "PATCH":
            return {"required": True, "content": _json({**schema, "required": required})}
        return {"content": _json(schema)}

    def _response(self, route: Route) -> Schema:
        if route.gives_bytes:
            return {"description": "The exact bytes, under their own media type.", "content": {"*/*": BYTES}}
        result = self._reference(route.method.output_type)
        if not route.gives_lines:
            return {"description": "The call succeeded.", "content": _json(result)}
        line = {"type": "object", "properties": {"result": result, "error": WELL_KNOWN["google.rpc.Status"]}}
        return {
            "description": "A stream of these objects, one a line, each with `result` or, last, `error`. "
            "With `Accept: text/event-stream`, each is the `data` of a server-sent event.",
            "content": {**_json(line), "text/event-stream": {"schema": {"type": "string"}}},
        }

    def _object(self, fields: list[FieldDescriptor]) -> Schema:
        properties = {
            field.json_name: {
                **self._type(field),
                "description": f"{remarks(field)} {self._api.comment(field)}".strip(),
                # No `writeOnly` for the reverse: replies do carry those fields, empty.
                **({"readOnly": True} if "OUTPUT_ONLY" in behaviors(field) else {}),
            }
            for field in fields
        }
        return {"type": "object", "properties": properties}

    def _type(self, field: FieldDescriptor) -> Schema:
        if value := map_value(field):
            return {"type": "object", "additionalProperties": self._type(value)}
        named = field.message_type or field.enum_type
        single = self._reference(named) if named else SCALARS[field.type]
        return {"type": "array", "items": single} if field.is_repeated else single

    def _reference(self, described: Descriptor | EnumDescriptor) -> Schema:
        if described.full_name in WELL_KNOWN:
            return WELL_KNOWN[described.full_name]
        name = short_name(described)
        if name not in self._schemas:
            # Entered before its fields are, which may lead back to it.
            schema = self._schemas[name] = {"description": self._api.comment(described)}
            if isinstance(described, EnumDescriptor):
                values = [value.name for value in described.values]
                meanings = (f"\n- `{value}`: {self._api.comment(described, value)}" for value in values)
                schema["description"] += "\n" + "".join(meanings)
                schema.update(type="string", enum=values)
            else:
                schema.update(self._object(described.fields))
        return {"$ref": f"#/components/schemas/{name}"}
