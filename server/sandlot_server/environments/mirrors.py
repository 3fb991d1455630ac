"""The server's own copy of each repository. Only these are fetched into, and only these are pushed from."""

import copy
import hashlib
import os
import re
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin

import anyio

from sandlot import v1 as pb
from sandlot_server.environments.addresses import COMMIT
from sandlot_server.environments.git import Failed, Git
from sandlot_server.environments.remotes import Remote, Remotes
from sandlot_server.errors import FailedPrecondition
from sandlot_server.projects.limits import git_tables
from sandlot_server.sandboxes.checkpoints.git import make_repository
from sandlot_server.scoping import DEFAULT

_CONFIG = b"[core]\nrepositoryformatversion = 0\nbare = true\nfsync = objects,derived-metadata,reference\n"
_FETCH = ("fetch", "--quiet", "--prune", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head")
_EVERYTHING = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
_MAX_REDIRECTS = 3
_REMEDIES = {
    "Host key verification failed": "Add the host's key to known_hosts, or to a known_hosts_file.",
    "could not read Username|Authentication failed|error: 40[13]": (
        "Check the token: token_env of [git.NAME] or, for `sandlot run`, your credential helper."
    ),
    "Permission denied": "Check the key: ssh_key_file of [git.NAME] or, for `sandlot run`, your SSH agent.",
    "remote ref HEAD": "The repository is empty, or has no default branch. Name a ref.",
}


class Source(NamedTuple):
    url: str
    commit: str
    branch: str = ""  # empty for a tag or a commit


class Mirror(Git):
    def __init__(self, folder: Path, environ: Mapping[str, str], remote: Remote) -> None:
        super().__init__(folder, environ)
        self.remote = remote  # after any redirect
        self.lock = anyio.Lock()
        self.fetched: dict[tuple[str, ...], float] = {}  # when the latest fetch of those refs began


class Mirrors:
    def __init__(self, folder: Path, remotes: Remotes, environ: Mapping[str, str]) -> None:
        self.folder = folder
        self.remotes = remotes
        self.environ = environ
        self._project = pb.Project(id=DEFAULT)
        self._in_use: weakref.WeakValueDictionary[str, Mirror] = weakref.WeakValueDictionary()

    def of(self, project: pb.Project) -> "Mirrors":
        """Each project has its own, and reaches only what it may."""
        ours = copy.copy(self)
        ours._project = project
        return ours

    def find(self, url: str) -> Remote:
        return self.remotes.find(url, git_tables(self._project))

    def open(self, url: str) -> Mirror:
        """Raises unless the address may be reached."""
        remote = self.find(url)
        name = hashlib.sha256(f"{self._project.id}\0{remote.name}\0{url}".encode()).hexdigest()[:32]
        mirror = self._in_use.setdefault(name, Mirror(self.folder / name, self.environ, remote))
        make_repository(mirror.folder, _CONFIG)
        os.utime(mirror.folder)  # unused ones are removed
        return mirror

    async def newest(self, url: str, ref: str) -> Source:
        """Fetches what a ref stands for now."""
        mirror = self.open(url)
        if COMMIT.fullmatch(ref.lower()):
            await self.fetch(mirror)
            return Source(url, await self.require(mirror, ref.lower()))
        name = ref.removeprefix("refs/heads/")
        if ref in ("", "HEAD") or (name.startswith("refs/") and not name.startswith("refs/tags/")):
            own = f"refs/sandlot/{name or 'HEAD'}"
            await self.fetch(mirror, f"+{name or 'HEAD'}:{own}")
            commit = await mirror.commit_of(own)
            return Source(url, commit, "" if name.startswith("refs/") else await _branch_at(mirror, commit))
        await self.fetch(mirror)
        if commit := await mirror.commit_of(f"refs/heads/{name}"):
            return Source(url, commit, name)
        if commit := await mirror.commit_of(f"refs/tags/{name.removeprefix('refs/tags/')}"):
            return Source(url, commit)
        raise FailedPrecondition(
            "REF_NOT_FOUND", f"{url} has no branch or tag {ref!r}. Name one, or a commit by its whole id."
        )

    async def require(self, mirror: Mirror, commit: str) -> str:
        for more in ((), (f"{commit}:refs/sandlot/{commit}",)):  # the latter if it is on no branch
            if not await mirror.commit_of(commit):
                await self.fetch(mirror, *more)
        return await mirror.commit_of(commit)

    async def fetch(self, mirror: Mirror, *more: str) -> None:
        """Callers that wait together share one fetch, which begins after they all asked."""
        asked = anyio.current_time()
        async with mirror.lock:
            if mirror.fetched.get(more, 0) > asked:
                return
            began = anyio.current_time()
            for redirects_left in reversed(range(_MAX_REDIRECTS + 1)):
                remote = mirror.remote
                try:
                    await mirror.over_network(*_FETCH, "--", remote.url, *_EVERYTHING, *more, env=remote.env)
                    break
                except Failed as error:
                    if not (redirects_left and (moved_to := await _redirect(mirror, error))):
                        raise unreachable(remote, error) from None
                    mirror.remote = self.find(moved_to)
            mirror.fetched[more] = began


def unreachable(remote: Remote, error: Failed) -> FailedPrecondition:
    remedy = next((text for sign, text in _REMEDIES.items() if re.search(sign, error.errors)), "")
    return FailedPrecondition("GIT_FAILED", f"{remote.url}: {error.message} {remedy}".strip())


async def _redirect(mirror: Mirror, error: Failed) -> str:
    """Where the repository has moved to, which git tells only in its trace."""
    if re.search(r"returned error: 30[12378]", error.errors):
        trace = {"GIT_TRACE_CURL": "1", "GIT_TRACE_CURL_NO_DATA": "1", **mirror.remote.env}
        try:
            await mirror.over_network("ls-remote", "--", mirror.remote.url, env=trace)
        except Failed as traced:
            if found := re.search(r"Recv header: location: (\S+?)/info/refs", traced.errors, re.I):
                return urljoin(mirror.remote.url, found[1])
    return ""


async def _branch_at(mirror: Mirror, commit: str) -> str:
    with suppress(Failed):
        found = await mirror.line("for-each-ref", "--points-at", commit, "--format=%(refname)", "refs/heads")
        names = [name.removeprefix("refs/heads/") for name in found.split("\n")]
        return min(names, key=lambda name: name not in ("main", "master"))
    return ""
