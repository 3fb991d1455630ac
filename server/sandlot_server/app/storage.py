"""What --store names, with the sandboxes that go with it. A PostgreSQL store makes the server a replica."""

import hmac
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from sandlot_server.app import data_folder
from sandlot_server.config import Config
from sandlot_server.config.loader import typed_path
from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError
from sandlot_server.sandboxes.contract import OwnFiles
from sandlot_server.store import url as store_url
from sandlot_server.store.contract import Store
from sandlot_server.store.sqlite import open_memory, open_sqlite
from sandlot_server.workspaces.manager import Workspaces


class Storage(NamedTuple):
    store: Store
    workspaces: Workspaces


def is_shared(url: str | None) -> bool:
    return (url or "").strip().lower().startswith(("postgresql://", "postgres://"))


def _is_redis(url: str | None) -> bool:
    return (url or "").strip().lower().startswith(("redis://", "rediss://"))


def is_in_memory(url: str | None) -> bool:
    return (url or "").strip().lower() == "memory"


def sqlite_file(url: str | None) -> Path | None:
    scheme, _, rest = (url or "").strip().partition(":")
    return typed_path(rest.removeprefix("//")).absolute() if scheme.lower() == "sqlite" and rest else None


def passwords(url: str | None, environ: Mapping[str, str]) -> list[str]:
    if not (url and (is_shared(url) or _is_redis(url))):
        return []
    return [*store_url.passwords(url.strip()), environ.get("PGPASSWORD", "")]


async def open_storage(
    stack: AsyncExitStack,
    url: str | None,
    config: Config,
    folder: Path,
    environ: Mapping[str, str],
    keys: str,
    own_files: OwnFiles,
) -> Storage:
    """`keys` is all that replicas must have in common."""
    url, idle_seconds = (url or f"sqlite:{folder / 'sandlot.db'}").strip(), config.limits.idle_seconds
    rest = url.partition(":")[2]
    if is_shared(url):
        try:
            from sandlot_server.store.postgres.leases import Member
            from sandlot_server.store.postgres.store import open_postgres
        except ImportError:
            cause = "A PostgreSQL store needs an extra. Run: pip install 'sandlot[postgres]'"
            raise FailedPrecondition("MISSING_EXTRA", cause) from None
        from sandlot_server.workspaces.shared import SharedWorkspaces

        name = data_folder.kept_key(folder / "replica")[-16:]  # all keys begin alike
        member = Member(
            name, hmac.digest(keys.encode(), b"replicas", "sha256"), config.replicas.lease_seconds
        )
        store, leases = await stack.enter_async_context(open_postgres(f"postgresql:{rest}", member))
        shared = SharedWorkspaces(config.sandboxes, folder, store, environ, idle_seconds, own_files, leases)
        return Storage(store, await stack.enter_async_context(shared))

    if in_memory := is_in_memory(url):
        if config.store.survive_power_loss:
            raise InvalidArgument(
                "BAD_FLAG", "--store memory cannot keep store.survive_power_loss. Drop one."
            )
        store = await stack.enter_async_context(open_memory())
    elif _is_redis(url):
        try:
            from sandlot_server.store.redis.store import open_redis
        except ImportError:
            cause = "A Redis store needs an extra. Run: pip install 'sandlot[redis]'"
            raise FailedPrecondition("MISSING_EXTRA", cause) from None
        store = await stack.enter_async_context(open_redis(f"{url.partition(':')[0].lower()}:{rest}"))
    elif file := sqlite_file(url):
        opening = open_sqlite(file, survive_power_loss=config.store.survive_power_loss)
        store = await stack.enter_async_context(opening)
    else:  # it is not quoted, since it may hold a password
        raise InvalidArgument(
            "BAD_FLAG",
            "--store is of an unknown kind. Write sqlite:PATH, memory, redis://HOST or postgresql://HOST/DATABASE.",
        )
    workspaces = Workspaces(config.sandboxes, folder, store, environ, idle_seconds, own_files)
    await stack.enter_async_context(workspaces)
    if in_memory:
        stack.push_async_callback(_destroy_all, workspaces)
    return Storage(store, workspaces)


async def _destroy_all(workspaces: Workspaces) -> None:
    """Nothing would ever find them again."""
    after = ""
    while page := await workspaces.list(after):
        after = page[-1].id
        for sandbox in page:
            with suppress(SandlotError):
                await workspaces.destroy(sandbox.id)
