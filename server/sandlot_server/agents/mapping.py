"""Builds the values that must look the same whichever agent they come from."""

import difflib
import posixpath
import re

from sandlot import v1 as pb

_OVERFLOW = re.compile(
    r"context.{0,20}(length|window|limit|size)|(prompt|input) is too long|too many tokens"
    r"|input token count.{0,20} exceeds|maximum prompt length",
    re.I,
)
_BAD_KEY = re.compile(r"API key (not valid|expired)")  # Google says so with the status 400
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
    lines = list(difflib.unified_diff(_lines(before), _lines(after)))[2:]
    hunks = "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
    kind = pb.FileChange.MODIFIED
    if before is None:
        kind = pb.FileChange.ADDED
    elif after is None:
        kind = pb.FileChange.DELETED
    return change_from_hunks(path, kind, hunks, cwd)


def _lines(text: str | None) -> list[str]:
    # Not splitlines, which also breaks at form feeds and carriage returns.
    return re.findall(r"[^\n]*\n|[^\n]+", text or "")


def plan_step(text: str, status: str) -> pb.Plan.Step:
    return pb.Plan.Step(text=text, status=_STEP_STATUSES.get(status, pb.Plan.Step.PENDING))


def output_limit() -> pb.TurnError:
    return pb.TurnError(kind=pb.TurnError.LIMIT, message="The reply reached the model's output limit.")


def provider_error(status: int | None, message: str) -> pb.TurnError:
    """A failed model call, from its HTTP status, or None if there was no answer."""
    if status in (401, 403) or _BAD_KEY.search(message):
        return pb.TurnError(kind=pb.TurnError.AUTH, message=message)
    if status == 429:
        return pb.TurnError(kind=pb.TurnError.RATE_LIMIT, message=message, retryable=True)
    if status == 413 or _OVERFLOW.search(message):
        return pb.TurnError(kind=pb.TurnError.CONTEXT_OVERFLOW, message=message)
    retryable = status is None or status == 408 or status >= 500
    return pb.TurnError(kind=pb.TurnError.PROVIDER, message=message, retryable=retryable)
