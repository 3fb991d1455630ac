"""An elicitation form as a question: one part for each field."""

import math
from collections.abc import Sequence
from typing import Any

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import table, tables, text
from sandlot_server.agents.contract import Json


class Form:
    def __init__(self, params: Json) -> None:
        self._message = text(params.get("message"))
        properties = table(table(params.get("requestedSchema")).get("properties"))
        self._fields = {name: table(schema) for name, schema in properties.items()}

    def parts(self) -> list[pb.Question.Part]:
        if not self._fields:
            return [pb.Question.Part(text=self._message, choices=[pb.Question.Choice(label="OK")])]
        parts = [_part(name, schema) for name, schema in self._fields.items()]
        if self._message not in parts[0].text:
            alone = len(parts) == 1 and "description" not in next(iter(self._fields.values()))
            parts[0].text = self._message if alone else f"{self._message}\n\n{parts[0].text}"
        return parts

    def content(self, answers: Sequence[pb.Question.Answer]) -> Json:
        """Raises ValueError if an answer does not fit its field."""
        return {
            name: _value(schema, answer)
            for (name, schema), answer in zip(self._fields.items(), answers, strict=False)
            if answer.choices or answer.text
        }


def _options(schema: Json) -> dict[str, Json]:
    """By label."""
    if schema.get("type") == "boolean":
        return {"Yes": {"const": True}, "No": {"const": False}}
    source = table(schema.get("items")) or schema
    plain = source["enum"] if isinstance(source.get("enum"), list) else []
    options: dict[str, Json] = {}
    for option in tables(source.get("oneOf") or source.get("anyOf")) or [{"const": value} for value in plain]:
        label = text(option.get("title"), str(option.get("const")))
        options[f"{label} ({option.get('const')})" if label in options else label] = option
    return options


def _part(name: str, schema: Json) -> pb.Question.Part:
    options = _options(schema)
    return pb.Question.Part(
        text=text(schema.get("description"), schema.get("title"), name),
        header=text(schema.get("title"), name),
        choices=[
            pb.Question.Choice(label=label, description=text(option.get("description")))
            for label, option in options.items()
        ],
        multiple=schema.get("type") == "array",
        free_text=not options,
    )


def _value(schema: Json, answer: pb.Question.Answer) -> Any:
    options = _options(schema)
    values = [options[label].get("const") for label in answer.choices] or [answer.text]
    match schema.get("type"):
        case "array":
            return values
        case "integer" if not options:
            return int(answer.text)
        case "number" if not options:
            if not math.isfinite(number := float(answer.text)):
                raise ValueError(f"{answer.text} is not a number")
            return number
    return values[0]
