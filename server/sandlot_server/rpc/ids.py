"""Scopes the ids in a request to its caller's project, and makes those in a reply bare again."""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from sandlot_server.scoping import bare, scoped

_ANYWHERE = ("session_id", "sandbox_id", "parent_session_id", "owner_session_id", "environment")
_WITH_OWN_ID = (
    *(
        "Session",
        "Sandbox",
        "Environment",
        "ForkSessionRequest",
        "ImportSessionRequest",
        "CancelBuildRequest",
    ),
    *(f"{verb}EnvironmentRequest" for verb in ("Get", "Update", "Delete", "Build")),
)
_ALWAYS_BARE = ("Event", "Turn", "Profile")


def scope(request: Message, project: str) -> None:
    """An id that holds the separator becomes one that nothing can have."""
    _rewrite(request, lambda given: scoped(project, given.replace("~", "?")))


def make_bare(message: Message) -> None:
    _rewrite(message, bare)


def _rewrite(message: Any, change: Callable[[str], str]) -> None:
    names, inner = _plan(message.DESCRIPTOR)
    for name in names:
        if (value := getattr(message, name)) and (changed := change(value)) != value:
            setattr(message, name, changed)
    for name, is_repeated in inner:
        for each in getattr(message, name) if is_repeated else [getattr(message, name)]:
            _rewrite(each, change)


@cache
def _plan(kind: Descriptor) -> tuple[list[str], list[tuple[str, bool]]]:
    """Its fields that are ids, and those that lead to any."""
    if kind.file.package != "sandlot.v1" or kind.name in _ALWAYS_BARE:
        return [], []
    wanted = (*_ANYWHERE, "id") if kind.name in _WITH_OWN_ID else _ANYWHERE
    fields: list[Any] = list(kind.fields)
    names = [each.name for each in fields if each.name in wanted and not each.message_type]
    return names, [
        (it.name, it.is_repeated) for it in fields if it.message_type and any(_plan(it.message_type))
    ]
