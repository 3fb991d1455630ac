"""Reads files that people write, and names the file, the key and the cause of any mistake."""

import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from sandlot_server.config.schema import Config
from sandlot_server.errors import InvalidArgument, suggest

T = TypeVar("T")

_TYPE_NAMES = {
    "array": "a list",
    "object": "a table",
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
}


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        data = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise _mistake(path, f"this is not valid TOML: {error}") from None
    return convert(data, Config, path)


def with_default_sandbox(config: Config, provider: str | None) -> Config:
    """Unless the config file names one."""
    sandboxes = msgspec.structs.replace(config.sandboxes, default=config.sandboxes.default or provider or "")
    return msgspec.structs.replace(config, sandboxes=sandboxes)


def typed_path(text: str) -> Path:
    """With `~` expanded as a shell does it."""
    return Path(os.path.expanduser(text))  # noqa: PTH111  (Path's own raises for an unknown user)


def read_text(path: Path) -> str:
    """The text of a file as editors save it: UTF-8, with or without a BOM, and with any line ending."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise _mistake(path, f"cannot read it: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _mistake(path, f"line {line} is not UTF-8. Save the file as UTF-8.") from None


def spelt_as(key: object, known: Iterable[str]) -> str | None:
    """The known name that a key stands for, whatever its letter case, dashes and underscores."""
    letters = re.sub("[-_ ]", "", str(key).lower())
    return next((name for name in known if name.replace("_", "").lower() == letters), None)


def convert(data: object, schema: type[T], path: Path) -> T:
    """Checks what was parsed from `path` against a msgspec schema."""

    def to_path(_: type, value: object) -> Path:
        if not isinstance(value, str) or "\0" in value:
            raise TypeError("Expected a path")
        return path.absolute().parent / typed_path(value)

    def check(value: Any, expected: inspect.Type, where: str) -> Any:
        """Folds the spelling of keys, and refuses those the schema lacks."""
        match expected, value:
            case inspect.UnionType(types=types), _:
                return check(value, types[0], where)
            case inspect.DictType(value_type=inner), dict():
                return {key: check(item, inner, f"{where}{key}.") for key, item in value.items()}
            case inspect.VarTupleType(item_type=inner) | inspect.ListType(item_type=inner), list():
                return [check(item, inner, f"{where[:-1]}[{at}].") for at, item in enumerate(value)]
            case inspect.LiteralType(values=values), str():
                if value.lower() not in values:
                    raise _mistake(path, f"{where[:-1]} is {value!r}. {suggest(value, values)}")
                return value.lower()
            case inspect.StructType(cls=cls, fields=fields), dict():
                known = {field.encode_name: field.type for field in fields}
                folded: dict[str, Any] = {}
                for key, item in value.items():
                    if (name := spelt_as(key, known)) is None:
                        raise _mistake(path, f"unknown key {where}{key}. {suggest(str(key), known)}")
                    if name in folded:
                        raise _mistake(path, f"{where}{name} is given twice. Remove one.")
                    folded[name] = check(item, known[name], f"{where}{name}.")
                # Converted here, where the names of the enclosing tables are still known.
                return build(folded, cls, where)
        return value

    def build(value: object, cls: type[Any], where: str) -> Any:
        try:
            return msgspec.convert(value, cls, dec_hook=to_path)
        except msgspec.ValidationError as error:
            cause, _, key = str(error).partition(" - at `$.")
            place = (where + key.rstrip("`")).rstrip(".") or "the top level"
            cause = re.sub(r"`(\w+)(?: \| null)?`", lambda name: _TYPE_NAMES.get(name[1], name[0]), cause)
            raise _mistake(path, f"{place}: {cause[:1].lower()}{cause[1:]}.") from None

    result: T = build(check(data, inspect.type_info(schema), ""), schema, "")
    return result


def _mistake(path: Path, cause: str) -> InvalidArgument:
    return InvalidArgument("BAD_CONFIG", f"{path}: {cause}")
