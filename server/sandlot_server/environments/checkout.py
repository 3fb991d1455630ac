"""Puts a commit and its submodules into a folder, or moves a folder from one commit to another.

Set-up may have written to the folder's own `.git`. So git works in a fresh one, which is then copied over it.
"""

import sys
from contextlib import suppress
from pathlib import Path

import anyio

from sandlot_server.environments import addresses
from sandlot_server.environments.git import GITLINK, Failed, Git, identity, run_program, scratch_folder
from sandlot_server.environments.mirrors import Mirrors, Source
from sandlot_server.errors import FailedPrecondition, SandlotError
from sandlot_server.sandboxes.checkpoints.git import fields
from sandlot_server.workspaces.folder_copy import FolderCopy

_MAX_NESTING = 8
_LEFT_TO_SET_UP = ("config", "hooks", "info")
_LFS = r"^[^#]*[[:space:]]filter=lfs([[:space:]]|$)"


async def check_out(
    mirrors: Mirrors, source: Source, folder: Path, scratch: Path, old: str = "", depth: int = 0
) -> None:
    """From the commit `old`, only the files that differ are touched."""
    mirror = mirrors.open(source.url)
    await _refuse_lfs(mirror, source)
    async with scratch_folder(scratch) as clone:
        async with mirror.lock:  # or a fetch could repack the files that are being linked
            argv = ("git", "clone", "--quiet", "--no-checkout", str(mirror.folder), str(clone))
            await run_program(
                *argv, env={"PATH": mirrors.environ.get("PATH", ""), "GIT_CONFIG_NOSYSTEM": "1"}
            )
        git = Git(clone / ".git", mirrors.environ)
        await git.run("config", "remote.origin.url", source.url)
        if not old:  # or the agent could not commit
            name, address = await anyio.to_thread.run_sync(identity, mirrors.environ)
            await git.run("config", "user.name", name)
            await git.run("config", "user.email", address)
        if source.branch:
            await git.run("symbolic-ref", "HEAD", f"refs/heads/{source.branch}")
        await git.run("update-ref", *(() if source.branch else ("--no-deref",)), "HEAD", source.commit)
        if old := old and await git.commit_of(old):
            await git.run("read-tree", old)
        await git.run("read-tree", "--reset", "-u", *filter(None, (old, source.commit)), tree=folder)

        submodules = await _submodules(git, source)
        earlier = await git.files(old) if old and submodules else {}
        for name, path, its in submodules:
            if depth >= _MAX_NESTING or (folder / path).resolve() != folder / path:
                cause = f"The submodule {path} is behind a link, or nested over {_MAX_NESTING} deep."
                raise FailedPrecondition("BAD_SUBMODULE", cause)
            try:
                await mirrors.require(mirrors.open(its.url), its.commit)
                await check_out(
                    mirrors, its, folder / path, scratch, earlier.get(path, (0, ""))[1], depth + 1
                )
            except SandlotError as error:
                raise FailedPrecondition(error.reason, f"The submodule {path}: {error.message}") from None
            await git.run("config", f"submodule.{name}.url", its.url)
        await anyio.to_thread.run_sync(_copy_over, git.folder, folder / ".git")


def _copy_over(fresh: Path, target: Path) -> None:
    """A copy, not links, since an agent could change the mirror through those."""
    is_new = not target.exists()
    for pack in fresh.glob("objects/pack/*"):
        if (target / "objects/pack" / pack.name).exists():
            pack.unlink()
    try:
        FolderCopy(sys.maxsize).copy(fresh, target, lambda name: is_new or name not in _LEFT_TO_SET_UP)
    except OSError as error:
        raise FailedPrecondition("COPY_FAILED", f"The clone's .git could not be written: {error}") from None


async def _refuse_lfs(mirror: Git, source: Source) -> None:
    with suppress(Failed):  # nothing was found
        found = await mirror.line("grep", "-lE", _LFS, source.commit, "--", ":(glob)**/.gitattributes")
        raise FailedPrecondition(
            "LFS_UNSUPPORTED",
            f"The repository uses Git LFS ({found.split()[0][41:]}), which environments do not support. "
            "Clone it yourself, and give that folder as a session's cwd.",
        )


async def _submodules(git: Git, source: Source) -> list[tuple[str, str, Source]]:
    """Each one's name, path and source."""
    try:
        listed = fields(
            await git.run("config", "-z", "--list", "--no-includes", "--blob", f"{source.commit}:.gitmodules")
        )
    except Failed:
        return []
    settings, files = (
        {key: value for key, _, value in (it.partition("\n") for it in listed)},
        await git.files(source.commit),
    )
    found = []
    for key, path in settings.items():
        name = key.removeprefix("submodule.").removesuffix(".path")
        mode, commit = files.get(path, (0, ""))
        if key.endswith(".path") and mode == GITLINK and settings.get(f"submodule.{name}.update") != "none":
            url = addresses.of_submodule(settings.get(f"submodule.{name}.url", ""), source.url)
            found.append((name, path, Source(url, commit)))
    return found
