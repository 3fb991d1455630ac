"""A tool for asking the user, which Sandlot gives to agents that lack one that waits for the answer."""

from collections.abc import Sequence

from sandlot import v1 as pb
from sandlot_server.agents.contract import Answers, Json

NAME = "ask_user"
DESCRIPTION = (
    "Ask the user one or more questions, and wait for the answers. Use it when you need a decision or a "
    "fact that only the user has. The user can always answer in their own words."
)

_OPTION = {
    "type": "object",
    "properties": {"label": {"type": "string"}, "description": {"type": "string"}},
    "required": ["label"],
}
_QUESTION = {
    "type": "object",
    "properties": {
        "question": {"type": "string"},
        "header": {"type": "string", "description": "A label of a word or two."},
        "options": {"type": "array", "items": _OPTION, "description": "Leave out to ask for free text."},
        "multiple": {"type": "boolean", "description": "Whether several options may be picked."},
    },
    "required": ["question"],
}
SCHEMA: Json = {
    "type": "object",
    "properties": {"questions": {"type": "array", "items": _QUESTION, "minItems": 1}},
    "required": ["questions"],
}


def parts_of(arguments: Json) -> list[pb.Question.Part]:
    """Raises ValueError, with words for the model, if the arguments are not a question."""
    try:
        parts = [_part(question) for question in arguments["questions"]]
    except (KeyError, TypeError, AttributeError):
        parts = []
    if not parts:
        raise ValueError(f"Nothing was asked: the arguments do not meet the schema of {NAME}.")
    return parts


def _part(question: Json) -> pb.Question.Part:
    choices = [
        pb.Question.Choice(label=option["label"], description=option.get("description"))
        for option in question.get("options") or ()
    ]
    return pb.Question.Part(
        text=question["question"],
        header=question.get("header") or "",
        choices=choices,
        multiple=bool(question.get("multiple")),
        free_text=True,
    )


def reply(parts: Sequence[pb.Question.Part], answers: Answers) -> str:
    """What the model is told."""
    if answers is None:
        return "The user declined to answer. Go on as you think best."
    return "\n".join(
        f'The answer to "{part.text}" is: {", ".join(filter(None, [*answer.choices, answer.text]))}'
        for part, answer in zip(parts, answers, strict=True)
    )
