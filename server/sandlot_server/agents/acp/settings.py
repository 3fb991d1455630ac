"""The models, efforts and modes that an agent offers for a session."""

import re
from dataclasses import dataclass

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import table, tables, text
from sandlot_server.agents.contract import Json

# The protocol does not say what a mode means, so these go by what agents call theirs. Best first.
_ASKING_MODES = ("default", "manual", "approve", "always-ask", "supervised", "untrusted", "read-only")
_ASKS = re.compile(r"\b(ask|prompt|request|require)s?\b.*\b(permission|approval|confirm)", re.I)
_ASKS_LESS = re.compile(r"\b(no|not|don't|never|without|only|auto\w*|bypass\w*|skip\w*)\b", re.I)


@dataclass
class Selector:
    method: str
    params: Json
    value_field: str
    current: str
    choices: dict[str, Json]  # by value


class Settings:
    def __init__(self) -> None:
        self.model: Selector | None = None
        self.effort: Selector | None = None
        self.mode: Selector | None = None

    def read(self, state: Json) -> None:
        """Takes what a response or an update says. Config options win over the older list of models."""
        if listed := table(state.get("models")):
            choices = {text(model.get("modelId")): model for model in tables(listed.get("availableModels"))}
            current = text(listed.get("currentModelId"))
            self.model = Selector("session/set_model", {}, "modelId", current, choices)
        if listed := table(state.get("modes")):
            choices = {text(mode.get("id")): mode for mode in tables(listed.get("availableModes"))}
            self.mode = Selector("session/set_mode", {}, "modeId", text(listed.get("currentModeId")), choices)
        if options := tables(state.get("configOptions")):
            self.model = _selector(options, "model") or self.model
            self.effort = _selector(options, "thought_level")
            self.mode = _selector(options, "mode") or self.mode

    def asking_mode(self) -> str:
        """One in which the agent asks for permission; empty if it seems to have none."""
        choices = self.mode.choices if self.mode else {}
        named = (mode for wanted in _ASKING_MODES for mode in choices if mode.lower() == wanted)
        described = (
            mode
            for mode, choice in choices.items()
            if _ASKS.search(about := text(choice.get("description"))) and not _ASKS_LESS.search(about)
        )
        # Last, since some agents mean by it that they only answer questions.
        return (
            next(named, "") or next(described, "") or next((it for it in choices if it.lower() == "ask"), "")
        )

    def models(self) -> list[pb.Model]:
        if self.model is None:
            return []
        # An agent lists the efforts of its current model only.
        efforts = {self.model.current: list(self.effort.choices)} if self.effort else {}
        return [
            pb.Model(
                id=value,
                title=text(choice.get("name"), value),
                description=text(choice.get("description")),
                efforts=efforts.get(value),
            )
            for value, choice in self.model.choices.items()
        ]


def _selector(options: list[Json], category: str) -> Selector | None:
    for option in options:
        if text(option.get("category"), option.get("id")) == category:
            groups = tables(option.get("options"))
            entries = [entry for group in groups for entry in tables(group.get("options")) or [group]]
            choices = {text(entry.get("value")): entry for entry in entries}
            params, current = {"configId": option.get("id")}, text(option.get("currentValue"))
            return Selector("session/set_config_option", params, "value", current, choices)
    return None
