"""The profiles of the config file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.config.messages import mistake, read_messages
from sandlot_server.errors import InvalidArgument, NotFound, suggest
from sandlot_server.scoping import bare
from sandlot_server.settings.choices import TIED_TO_AGENT
from sandlot_server.settings.profiles.templates import Template

DEFAULT_EXAMPLES = 3
MAX_EXAMPLES = 20
MAX_WARM = 100
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Profiles:
    def __init__(self, tables: Mapping[str, Any], path: Path) -> None:
        self.path = path
        self._profiles = {name: _read(name, tables[name], path) for name in sorted(tables)}
        self._templates: dict[str, Template] = {}
        for name, profile in self._profiles.items():
            try:
                if profile.prompt_template:
                    self._templates[name] = Template(profile.prompt_template)
                    profile.variables[:] = sorted(self._templates[name].variables)
            except ValueError as error:
                raise mistake(path, f"profiles.{name}.prompt_template", str(error)) from None

    def all(self) -> list[pb.Profile]:
        return list(self._profiles.values())

    def find(self, name: str) -> pb.Profile | None:
        return self._profiles.get(name)

    def get(self, name: str) -> pb.Profile:
        if name not in self._profiles:
            remedy = suggest(name, self._profiles) if self._profiles else "The server's config file has none."
            raise NotFound("PROFILE_NOT_FOUND", f"There is no profile {name[:100]!r}. {remedy}")
        return self._profiles[name]

    def settings_of(self, name: str) -> pb.Session:
        """For a name that is a field of the request, not the resource that it addresses."""
        try:
            return self.get(name).session
        except NotFound as error:
            raise InvalidArgument("UNKNOWN_PROFILE", error.message) from None

    def apply(self, session: pb.Session) -> None:
        """Fills in, from the session's profile, what the caller left unset."""
        if not session.profile:
            return
        base = self.settings_of(session.profile)
        dropped: list[str] = []
        if session.agent and base.agent and session.agent != base.agent:
            dropped += TIED_TO_AGENT
        if session.sandbox_id or session.cwd or bare(session.environment) not in ("", base.environment):
            dropped += ["environment", "ref"]
        if session.environment:
            dropped += ["cwd", "sandbox_id"]
        if session.sandbox_id:
            dropped += ["sandbox", "cwd"]
        if session.sandbox.provider:  # other settings alone must not take it out of a shared sandbox
            dropped += ["sandbox_id"]
        session.CopyFrom(laid_over(base, session, dropped))

    def prompt_for(self, session: pb.Session, turn: pb.Turn) -> str:
        """The turn's prompt, put into the template if there is one."""
        if template := self._templates.get(session.profile):
            return template.render(turn.prompt, session.labels, turn.variables)
        if turn.variables:
            raise InvalidArgument(
                "BAD_VARIABLES",
                "The session has no profile with a prompt_template, so `variables` would not be used. "
                "Leave them out.",
            )
        return turn.prompt


def shown(profile: pb.Profile) -> pb.Profile:
    """A copy for callers, without the secrets."""
    copy = pb.Profile()
    copy.CopyFrom(profile)
    copy.session.secret_names[:] = sorted(copy.session.secrets)
    copy.session.ClearField("secrets")
    return copy


def _read(name: str, table: object, path: Path) -> pb.Profile:
    where, profile = f"profiles.{name}", pb.Profile(id=name, max_examples=DEFAULT_EXAMPLES)
    if not _NAME.fullmatch(name):
        raise mistake(path, where, "a profile's name has up to 64 letters, digits, '-' and '_'.")
    session = profile.session
    read_messages(table, [profile, session], path, where)
    if key := "id" if session.id else "profile" if session.profile else "":
        raise mistake(path, f"{where}.{key}", "only the caller can set this. Remove it.")
    if not 0 <= profile.max_examples <= MAX_EXAMPLES:
        raise mistake(path, f"{where}.max_examples", f"it must be from 0 to {MAX_EXAMPLES}.")
    if not 0 <= profile.warm <= MAX_WARM:
        raise mistake(path, f"{where}.warm", f"it must be from 0 to {MAX_WARM}.")
    if profile.warm and (session.sandbox_id or not session.agent):
        raise mistake(path, f"{where}.warm", "it needs the profile to name an `agent`, and no `sandbox_id`.")
    if session.cwd:
        session.cwd = str(path.absolute().parent / Path(session.cwd).expanduser())
    return profile
