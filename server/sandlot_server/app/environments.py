"""Puts the parts of environments together."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.app.storage import Storage
from sandlot_server.environments.builds import Builds
from sandlot_server.environments.cache import Cache
from sandlot_server.environments.library import Library
from sandlot_server.environments.manager import Environments
from sandlot_server.environments.mirrors import Mirrors
from sandlot_server.environments.remotes import Remotes
from sandlot_server.masking.vault import Vault
from sandlot_server.projects.directory import Directory


@asynccontextmanager
async def open_environments(
    configured: Mapping[str, pb.Environment],
    remotes: Remotes,
    directory: Directory,
    storage: Storage,
    vault: Vault,
    known_secrets: Sequence[str],
    scratch: Path,
) -> AsyncIterator[Environments]:
    store, site = storage.store, storage.workspaces.site
    async with anyio.create_task_group() as tasks:
        environments = Environments(
            Library(store, vault, remotes, directory, configured),
            directory,
            Mirrors(site.data_dir / "mirrors", remotes, site.environ),
            Builds(store, tasks),
            Cache(site.data_dir / "builds", scratch),
            storage.workspaces,
            vault,
            known_secrets,
            scratch,
        )
        tasks.start_soon(environments.tidy_forever)
        yield environments
        tasks.cancel_scope.cancel()
