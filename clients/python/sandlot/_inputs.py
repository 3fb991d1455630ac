"""Turns convenient arguments into the API's messages."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict

from sandlot import _fields
from sandlot import v1 as pb
from sandlot._errors import ResourceExhausted
from sandlot._target import StrPath
from sandlot._tools import Toolable

CHUNK_BYTES = 1 << 20

Fields = Mapping[str, Any]  # stands for a message wherever one is taken
Attachable = StrPath | bytes | pb.Attachment
Answerable = str | Sequence[str] | pb.Question.Answer


class Settings(TypedDict, total=False):
    """The fields of `sandlot.v1.Session` that can be changed, but for `agent`."""

    model: str
    endpoint: str
    permission_policy: pb.PermissionPolicy | Fields
    system_prompt: str
    env: Mapping[str, str]
    secrets: Mapping[str, str]
    labels: Mapping[str, str]
    mode: pb.Session.Mode.ValueType | str
    effort: str
    mcp_servers: Sequence[pb.McpServer | Fields]
    skills: Sequence[pb.Skill | Fields]
    budget: pb.Budget | Fields
    include_raw: bool
    tools: Sequence[Toolable]
    delegation: pb.Delegation | Fields | None
    retry_policy: pb.RetryPolicy | Fields
    check: pb.Check | Fields


class SandboxSettings(TypedDict, total=False):
    image: str
    limits: pb.Sandbox.Limits | Fields
    network: pb.Sandbox.Network.ValueType | str
    allowed_hosts: Sequence[str]
    labels: Mapping[str, str]


class EnvironmentSettings(TypedDict, total=False):
    ref: str
    setup: str
    refresh: str
    setup_network: pb.Sandbox.Network.ValueType | str
    setup_allowed_hosts: Sequence[str]
    setup_secrets: Mapping[str, str]
    setup_timeout: float | timedelta
    sandbox: pb.Sandbox | Fields | str
    env: Mapping[str, str]


class ProjectLimits(TypedDict, total=False):
    endpoints: Sequence[str]
    providers: Sequence[str]
    networks: Sequence[pb.Sandbox.Network.ValueType | str]
    profiles: Sequence[str]
    git: Sequence[str]
    workspace_roots: Sequence[str]
    permission_policy: pb.PermissionPolicy | Fields | None
    monthly_budget: pb.Budget | Fields | None
    max_live_agents: int


def new_id() -> str:
    return uuid.uuid4().hex[:20]


def workspace(cwd: StrPath | None, *, local: bool) -> str:
    """A relative path means something only if the server shares this machine."""
    if not cwd:
        return ""
    return str(Path(cwd).expanduser().resolve()) if local else os.fspath(cwd)


def sandbox(given: pb.Sandbox | Fields | str | None) -> pb.Sandbox | None:
    """A string names the provider."""
    if isinstance(given, str):
        return pb.Sandbox(provider=given)
    return _fields.message(pb.Sandbox, given) if isinstance(given, Mapping) else given


def environment(fields: Fields) -> pb.Environment:
    return _fields.message(pb.Environment, {**fields, "sandbox": sandbox(fields.get("sandbox"))})


def as_json(value: Fields | str | None) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def attachments(sources: Iterable[Attachable], max_bytes: int) -> list[pb.Attachment]:
    result = []
    room = max_bytes
    for number, source in enumerate(sources, 1):
        if isinstance(source, pb.Attachment):
            attachment = source
        elif isinstance(source, bytes):
            attachment = pb.Attachment(name=f"attachment-{number}", data=source)
        else:
            path = Path(source).expanduser()
            with path.open("rb") as file:
                attachment = pb.Attachment(name=path.name, data=file.read(room + 1))
        room -= len(attachment.data)
        if room < 0:
            raise ResourceExhausted(
                "REQUEST_TOO_LARGE",
                f"With {attachment.name}, the attachments pass a request's limit of {max_bytes:,} bytes. "
                "Put the file in the workspace instead.",
            )
        result.append(attachment)
    return result


def answers(question: pb.Question, given: Sequence[Answerable]) -> list[pb.Question.Answer]:
    """A string is a choice if the part offers it, in any letter case, and else the person's own words."""
    result = []
    for at, answer in enumerate(given):
        if not isinstance(answer, pb.Question.Answer):
            choices = question.parts[at].choices if at < len(question.parts) else ()
            labels = {choice.label.casefold(): choice.label for choice in choices}
            labels |= {choice.label: choice.label for choice in choices}
            words = [answer] if isinstance(answer, str) else answer
            found = [labels.get(word) or labels.get(word.casefold()) for word in words]
            answer = pb.Question.Answer(
                choices=[label for label in found if label],
                text=", ".join(word for word, label in zip(words, found, strict=True) if not label),
            )
        result.append(answer)
    return result


def chunks(source: Path | bytes) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield from (source[at : at + CHUNK_BYTES] for at in range(0, len(source), CHUNK_BYTES))
    else:
        with source.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
