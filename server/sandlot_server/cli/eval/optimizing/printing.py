"""A profile as the table of a config file."""

from collections.abc import Mapping
from typing import Any

import tomli_w
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from sandlot import v1 as pb
from sandlot_server.cli.eval.optimizing.search import Outcome
from sandlot_server.cli.eval.results import dollars, percent
from sandlot_server.cli.text import one_line

_NOT_KEYS = ("id", "session", "variables", "secret_names")


def as_toml(profile: pb.Profile, outcome: Outcome) -> str:
    """With the best proposal if that did better on the cases that were held out, and else as it is."""
    both = _table(profile) | _table(profile.session)
    table = {key: value for key, value in both.items() if key not in _NOT_KEYS}
    if outcome.best and outcome.after > outcome.before:
        table |= {"system_prompt": outcome.best.instructions, "examples": outcome.best.examples}
        verdict = "This proposal did better than the profile."
    else:
        verdict = "Nothing was better. This is the profile as it is."
    proposal = (
        f"the best proposal {percent(outcome.after)}" if outcome.best else "and no proposal got that far"
    )
    notes = [
        verdict,
        f"Held out: {', '.join(outcome.held_out)}.",
        f"On those the profile passed {percent(outcome.before)}, {proposal}.",
        f"It took {outcome.trials} trials and {dollars(outcome.cost_usd)}.",
    ]
    if names := profile.session.secret_names:
        notes.append(f"Keep the profile's secrets, which are not shown: {', '.join(names)}.")
    heading = "".join(f"# {one_line(note)}\n" for note in notes)
    return heading + tomli_w.dumps({"profiles": {profile.id: table}}, multiline_strings=True)


def _table(message: Message) -> dict[str, Any]:
    def plain(field: Any, value: Any) -> Any:
        if isinstance(value, Duration):
            return f"{value.ToNanoseconds() / 1e9:g}s"
        if isinstance(value, Message):
            return _table(value)
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    return {
        field.name: dict(value)
        if isinstance(value, Mapping)
        else [plain(field, each) for each in value]
        if field.is_repeated
        else plain(field, value)
        for field, value in message.ListFields()
    }
