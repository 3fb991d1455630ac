"""Reads YAML 1.2 into JSON's values. The library parses it, but would make dates, and a number of `1_000`."""

import math
import re
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode
from ruamel.yaml.error import YAMLError
from ruamel.yaml.resolver import BaseResolver

_STANDARD_TAG = "tag:yaml.org,2002:"
_MAX_ALIASED_CHARS = 1 << 20


def _finite(text: str) -> float:
    if not math.isfinite(number := float(re.sub(r"\.(?=[iInN])", "", text))):
        raise ValueError(f"JSON has no number {text}")
    return number


_SCALARS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "null": ("~|null|Null|NULL|", lambda _: None),
    "bool": ("true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    "int": ("[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+", lambda text: int(text, 0 if text[1:2].isalpha() else 10)),
    "float": (
        r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
        _finite,
    ),
}
_KINDS = {*_SCALARS, "str", "seq", "map"}


class _CoreSchema(BaseResolver):
    def __init__(self, version: object = None, loader: object = None) -> None:
        super().__init__(loader)

    @property
    def processing_version(self) -> tuple[int, int]:
        return 1, 2


for _name, (_pattern, _) in _SCALARS.items():
    _CoreSchema.add_implicit_resolver(_STANDARD_TAG + _name, re.compile(f"(?:{_pattern})$"), None)


def read(text: str) -> Any:
    """Raises ValueError for a mistake."""
    room = len(text) + _MAX_ALIASED_CHARS

    def value_of(node: Any) -> Any:
        nonlocal room
        room -= 1 + (len(node.value) if isinstance(node, ScalarNode) else 0)
        if room < 0:
            raise ValueError("its aliases stand for over 1 MiB. Write it without them")
        if (kind := node.tag.removeprefix(_STANDARD_TAG)) not in _KINDS:
            raise ValueError(f"JSON has nothing for the tag {node.tag}")
        if isinstance(node, ScalarNode):
            return _SCALARS[kind][1](node.value) if kind in _SCALARS else node.value
        if not isinstance(node, MappingNode):
            return [value_of(each) for each in node.value]
        keys = [key.value for key, _ in node.value if isinstance(key, ScalarNode)]
        if len(set(keys)) < len(node.value):
            raise ValueError("a key is given twice, or is not text")
        room -= sum(map(len, keys))
        return {key.value: value_of(each) for key, each in node.value}

    reader = YAML(typ="safe", pure=True)
    reader.Resolver = _CoreSchema
    try:
        if (root := reader.compose(text)) is None:
            raise ValueError("it is empty")
        return value_of(root)
    except YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    except RecursionError:
        raise ValueError("it is nested too deeply, or an alias holds itself") from None
