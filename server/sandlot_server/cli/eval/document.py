"""Reads YAML with every value kept as it was typed, so that `no`, `1.10` and `007` stay what they say."""

import json
from pathlib import Path
from typing import Any

import yaml

from sandlot_server.config.loader import read_text
from sandlot_server.config.messages import mistake


class Bare(str):
    """A value without quotes that YAML would take for a number, a truth value, a date or nothing."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _kind in ("bool", "int", "float", "null", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: Bare(node.value))


def read_yaml(path: Path) -> object:
    try:
        documents = [each for each in yaml.load_all(read_text(path), _Loader) if not is_blank(each)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = "Indent with spaces" if "\\t" in str(error.problem) else "Check its indentation and quotes"
        raise mistake(path, f"line {line}", f"this is not valid YAML: {error.problem}. {remedy}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise mistake(path, "", f"this is not valid YAML: {error}") from None
    if len(documents) != 1:
        raise mistake(path, "", f"expected one YAML document, and there are {len(documents)}.")
    return documents[0]


def as_json(value: Any) -> str:
    """JSON that was written as YAML, or as text."""

    def typed(part: Any) -> Any:
        if isinstance(part, dict):
            return {str(key): typed(item) for key, item in part.items()}
        if isinstance(part, list):
            return list(map(typed, part))
        try:
            return json.loads(part.lower()) if isinstance(part, Bare) else part
        except ValueError:
            return str(part)

    return value if type(value) is str else json.dumps(typed(value))


def is_blank(value: object) -> bool:
    return isinstance(value, Bare) and not value
