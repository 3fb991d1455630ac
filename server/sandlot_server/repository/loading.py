"""Reads what a session's agent is to get from its repository, and refuses what it must not get.

Agents follow links and imports wherever they lead. So their own loading of instructions is switched off, and
the server does it for them. What an agent does load itself is checked before each turn.
"""

import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path, PurePosixPath

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Repository
from sandlot_server.errors import FailedPrecondition
from sandlot_server.policy.gathering import denied_paths
from sandlot_server.repository.commands import read_commands
from sandlot_server.repository.instructions import DENIED, MAX_BYTES, OUTSIDE, Instructions, as_text
from sandlot_server.repository.tree import Disk, Remote, Tree
from sandlot_server.sandboxes.contract import Sandbox
from sandlot_server.sandboxes.local.paths import Mapped
from sandlot_server.workspaces.manager import Workspaces

_MAX_WARNINGS = 10


@dataclass(frozen=True)
class Loaded:
    repository: Repository
    instructions: str
    warnings: Sequence[str]
    commands: Mapping[str, str]  # their prompts, by name


async def load(workspaces: Workspaces, session: pb.Session, adapter: Adapter, sandbox: Sandbox) -> Loaded:
    cwd = sandbox.workspace
    record = await workspaces.get(session.sandbox_id)
    is_local = (await workspaces.provider(record.provider)).local_workspace

    def denied(paths: Sequence[str]) -> set[str]:
        return anyio.from_thread.run(denied_paths, session, sandbox, paths)

    def work() -> Loaded:
        if is_local:
            root, hidden = workspaces.repository_of(Path(record.workspace))
            top = Mapped(str(root), record.mount_path or str(root))
            tree = Tree(Disk(top), top.seen_as, cwd, [str(folder) for folder in hidden])
        else:
            tree = Tree(Remote(sandbox.files), cwd, cwd)
        if record.provider == "host":  # no other lets an agent see the folders above
            _check_parents(tree, adapter, session)
        return _load(tree, adapter, session, denied)

    return await anyio.to_thread.run_sync(work)


def _load(
    tree: Tree, adapter: Adapter, session: pb.Session, denied: Callable[[Sequence[str]], set[str]]
) -> Loaded:
    use, folders, subfolders = adapter.repository, tree.down_to_cwd(), tree.below_cwd()
    instructions = Instructions(tree, use, denied)
    instructions.gather(folders, subfolders)

    refused: dict[str, str] = {}
    if use.reads_itself:
        its_own = replace(use, instructions=(), more_instructions=use.reads_itself, imports=True)
        (check := Instructions(tree, its_own, denied)).gather(folders, subfolders)
        refused |= check.refused

    settings: list[str] = []
    for folder in folders:
        for name in use.settings:
            files, outside = tree.files_at(path := posixpath.join(folder, name))
            settings += [path] if files or outside else []
            if session.trust_workspace:
                refused |= {tree.shown(each): OUTSIDE for each in outside}
                refused |= {tree.shown(each): DENIED for each in sorted(denied(files) if files else ())}
    if settings and use.always_loads_settings and not session.trust_workspace:
        raise FailedPrecondition(
            "WORKSPACE_NOT_TRUSTED",
            f"{adapter.title} cannot be kept from loading {tree.shown(settings[0])}, which can run programs "
            "unasked. Set trust_workspace (--trust-workspace), remove that, or use another agent.",
        )
    if refused:
        name, why = next(iter(refused.items()))
        raise _unsafe(adapter, f"{name}, which {why}", "Remove that, or use another agent.")

    left_out = (f"{name} is not given to the agent: it {why}." for name, why in instructions.refused.items())
    warnings = [*instructions.warnings, *left_out][:_MAX_WARNINGS]
    commands: dict[str, str] = {}
    for folder, name in product(folders, use.commands if session.trust_workspace else ()):
        commands |= read_commands(tree, posixpath.join(folder, name))
    texts = [
        as_text(tree.read(tree.resolve(path)[0], MAX_BYTES))
        for folder, pattern in product(folders, use.texts if session.trust_workspace else ())
        for path in tree.files_at(posixpath.join(folder, posixpath.dirname(pattern)))[0]
        if PurePosixPath(path).match(pattern)
    ]
    return Loaded(Repository(tree.root, settings, texts), instructions.text, warnings, commands)


def _check_parents(tree: Tree, adapter: Adapter, session: pb.Session) -> None:
    names = list(adapter.repository.reads_itself)
    # Agents look for settings up to the root of a git repository, and with none, all the way.
    if session.trust_workspace and ".git" not in tree.entries(tree.root):
        names += adapter.repository.settings
    for path in (folder / name for folder in Path(tree.root).parents for name in names):
        if os.path.exists(path):  # noqa: PTH110 - which does not raise on a folder that cannot be read
            remedy = "Use a sandbox other than `host`, or another agent."
            raise _unsafe(adapter, f"{path}, which is outside the repository", remedy)


def _unsafe(adapter: Adapter, what: str, remedy: str) -> FailedPrecondition:
    return FailedPrecondition("UNSAFE_WORKSPACE", f"{adapter.title} would load {what}. {remedy}")
