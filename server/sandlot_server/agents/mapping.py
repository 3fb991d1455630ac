"""Builds the values that must look the same whichever agent they come from."""

import posixpath
import re

from sandlot import v1 as pb
from sandlot_server.agents.diffs import hunks_between
from sandlot_server.errors import FailedPrecondition
from sandlot_server.models.failures import output_limit as output_limit
from sandlot_server.models.failures import provider_error as provider_error

_MAX_DIFFED_CHARS, _MAX_DIFFED_LINES = 8 << 20, 200_000
_STEP_STATUSES = {
    "in_progress": pb.Plan.Step.IN_PROGRESS,
    "inProgress": pb.Plan.Step.IN_PROGRESS,
    "completed": pb.Plan.Step.COMPLETED,
}


def workspace_path(path: str, cwd: str) -> str:
    """Relative to `cwd` if it is inside, else absolute."""
    absolute = posixpath.normpath(posixpath.join(cwd, path))
    return posixpath.relpath(absolute, cwd) if f"{absolute}/".startswith(f"{cwd.rstrip('/')}/") else absolute


def change_from_hunks(path: str, kind: pb.FileChange.Kind.ValueType, hunks: str, cwd: str) -> pb.FileChange:
    """A change whose `@@` hunks the agent gave."""
    path = workspace_path(path, cwd)
    old = "/dev/null" if kind == pb.FileChange.ADDED else posixpath.join("a", path)
    new = "/dev/null" if kind == pb.FileChange.DELETED else posixpath.join("b", path)
    return pb.FileChange(path=path, kind=kind, diff=f"--- {old}\n+++ {new}\n{hunks}")


def hunks_of(patch: str) -> str:
    """A unified diff without its header."""
    _, start, rest = patch.partition("\n@@ ")
    return start.lstrip() + rest


def change_from_texts(path: str, before: str | None, after: str | None, cwd: str) -> pb.FileChange:
    """A change between two texts, where None is no file."""
    kind = pb.FileChange.MODIFIED
    if before is None:
        kind = pb.FileChange.ADDED
    elif after is None:
        kind = pb.FileChange.DELETED
    texts = before or "", after or ""
    if (
        max(map(len, texts)) > _MAX_DIFFED_CHARS
        or max(text.count("\n") for text in texts) > _MAX_DIFFED_LINES
    ):
        return pb.FileChange(path=workspace_path(path, cwd), kind=kind, omission=pb.FileChange.TOO_LARGE)
    return change_from_hunks(path, kind, hunks_between(*texts), cwd)


def plan_step(text: str, status: str) -> pb.Plan.Step:
    return pb.Plan.Step(text=text, status=_STEP_STATUSES.get(status, pb.Plan.Step.PENDING))


def refuse_path(path: str, pattern: str, cause: str) -> None:
    """For a folder that the agent would misread, and then work on as if nothing were wrong."""
    if re.search(pattern, path):
        raise FailedPrecondition("BAD_PATH_FOR_AGENT", f"The agent cannot use {path}: {cause}. Rename it.")


def refuse_backslash(path: str) -> None:
    refuse_path(path, r"\\", "it takes a backslash for a slash")


def refuse_url_escape(path: str) -> None:
    refuse_path(path, "%[0-9A-Fa-f]{2}", "it decodes the `%` as in a URL")
