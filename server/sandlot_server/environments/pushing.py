"""Moves a branch of the remote to a commit, unless that would lose someone else's work."""

import re
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from sandlot_server.environments.commits import Stage
from sandlot_server.environments.git import Failed, identity
from sandlot_server.environments.mirrors import Mirror, unreachable
from sandlot_server.errors import FailedPrecondition, InvalidArgument

_AUTHOR = re.compile(r"\s*([^<>\0\n]{0,200}[^<>\s\0.,:;\"'])\W*?\s*<([^<>\s\0]{1,200})>\s*")
_PUSH = ("push", "--porcelain", "--no-verify", "--no-signed", "--no-follow-tags", "--recurse-submodules=no")


class Branch(msgspec.Struct):
    """What one session has done to a branch. It is stored before each push, whose outcome may be lost."""

    commits: list[str] = []
    theirs: str = ""  # the newest commit on it that the session did not push


def author_of(given: str, environ: Mapping[str, str]) -> tuple[str, str]:
    if not given:
        return identity(environ)
    if not (found := _AUTHOR.fullmatch(given)):
        raise InvalidArgument("BAD_AUTHOR", f"author {given[:100]!r} is not of the form `Name <address>`.")
    return found[1], found[2]


async def push(
    stage: Stage, mirror: Mirror, commit: str, name: str, branch: Branch, save: Callable[[], Awaitable[None]]
) -> str:
    """The mirror has just been fetched. Returns what the remote said."""
    remote, ref = mirror.remote, f"refs/heads/{name}"
    remote.check_branch(name)
    tip = await mirror.commit_of(ref)
    if tip not in branch.commits:
        branch.theirs = tip
    if branch.theirs and not await stage.is_ancestor(branch.theirs, commit):
        raise _diverged(name)
    if tip == commit:
        return ""
    branch.commits.append(commit)
    await save()
    lease = f"--force-with-lease={ref}:{tip}"
    try:
        return _said(
            await stage.over_network(*_PUSH, lease, "--", remote.url, f"{commit}:{ref}", env=remote.env)
        )
    except Failed as error:
        if "(stale info)" in error.output:
            raise _diverged(name) from None
        if not (verdict := re.search(r"^!\t\S+\t(.*)", error.output, re.M)):
            raise unreachable(remote, error) from None
        message = f"The remote refused the push: {verdict[1]}\n{_said(error.errors)}".strip()
        raise FailedPrecondition("PUSH_REJECTED", message) from None


def _said(errors: str) -> str:
    return "\n".join(line.strip() for line in re.findall(r"^remote: (.*\S)", errors, re.M))[-900:]


def _diverged(name: str) -> FailedPrecondition:
    return FailedPrecondition(
        "BRANCH_DIVERGED",
        f"The branch {name} has commits that this session did not push, so it was left alone. Push to "
        "another, or start a session with that branch as its `ref`.",
    )
