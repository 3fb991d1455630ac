"""Makes a tool of a typed function."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from sandlot import _fields
from sandlot import v1 as pb


@dataclass(frozen=True)
class FunctionTool:
    declaration: pb.Tool
    call: Callable[[str], Any]  # takes the arguments as JSON


Toolable: TypeAlias = Callable[..., Any] | FunctionTool | pb.Tool | Mapping[str, Any]


def tool(
    function: Callable[..., Any], *, name: str = "", description: str = "", timeout: float | None = None
) -> FunctionTool:
    """For a function whose tool needs another name or description, or a timeout in seconds."""
    try:
        import pydantic
    except ImportError:
        raise ImportError("A function as a tool needs pydantic. Run `pip install pydantic`.") from None

    original = function.func if isinstance(function, functools.partial) else function
    name = name or getattr(original, "__name__", "")
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(f"The tool {name} cannot take `{parameter}`: a model passes arguments by name.")
    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(cast(Any, function))
        schema = adapter.json_schema()
    except pydantic.PydanticUserError as error:
        raise TypeError(f"The tool {name} has a parameter that JSON cannot carry. {error.message}") from None
    declaration = pb.Tool(
        name=name,
        description=description or inspect.getdoc(original) or "",
        input_schema_json=json.dumps(schema),
    )
    if timeout is not None:
        declaration.timeout.FromNanoseconds(int(timeout * 1e9))
    return FunctionTool(declaration, adapter.validate_json)  # which converts the arguments, and calls it


def sort_out(tools: Iterable[Toolable]) -> tuple[list[pb.Tool], dict[str, FunctionTool]]:
    """All their declarations, and by name those that this client can run."""
    declarations, functions = [], {}
    for given in tools:
        each = tool(given) if callable(given) else given
        if isinstance(each, FunctionTool):
            functions[each.declaration.name] = each
            each = each.declaration
        declarations.append(each if isinstance(each, pb.Tool) else _fields.message(pb.Tool, each))
    return declarations, functions


def as_text(result: object) -> str:
    import pydantic_core

    text = result if isinstance(result, str) else pydantic_core.to_json(result, fallback=str).decode()
    return text.encode(errors="replace").decode()
