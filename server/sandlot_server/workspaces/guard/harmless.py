"""The settings of a repository that a sandbox may change. Any other may make git run a program."""

import os
import re
from collections.abc import Callable
from pathlib import Path

PLAIN = re.compile(
    r"""core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks
              |autocrlf|safecrlf|eol|quotepath|sparsecheckout|sparsecheckoutcone|untrackedcache)
    | (user|author|committer)\.(name|email) | init\.defaultbranch | safe\.directory | (commit|tag)\.gpgsign
    | (extensions|index|color|advice|status|fetch|pull|push|rebase|rerere)\.(?!twohead|octopus)[\w.]+
    | gc\.auto | maintenance\.auto | merge\.(ff|conflictstyle) | lfs\.(repositoryformatversion|.+\.access)
    | remote\..+\.(fetch|push|mirror|prune|tagopt|promisor|partialclonefilter|gh-resolved)
    | branch\..+\.(merge|rebase|description|[\w-]+-merge-base) | submodule\.(.+\.)?(active|branch)""",
    re.VERBOSE,
)
REMOTE = re.compile(r"(remote|submodule)\..+\.(url|pushurl)|branch\..+\.(remote|pushremote)")
_OVER_THE_NETWORK = re.compile(r"(https?|ssh|git)://\w.*|\w[\w.@-]*:(?!:|//).*")


def is_harmless(
    key: str, value: str, git_folder: Path, watched: Callable[[Path], bool], data_dir: Path
) -> bool:
    if key == "core.worktree":  # or a checkout would write wherever this says
        return watched(Path(os.path.realpath(git_folder / value)))
    if REMOTE.fullmatch(key):
        if _OVER_THE_NETWORK.fullmatch(value):
            return True
        # A push runs the hooks of a repository on this machine, and none in a sandbox's HOME is watched.
        path = value.removeprefix("file://")
        real = Path(os.path.realpath(git_folder.parent / path))
        return ":" not in path and (watched(real) or not real.is_relative_to(data_dir))
    return bool(PLAIN.fullmatch(key))
