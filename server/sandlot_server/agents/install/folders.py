"""A folder that either is complete or does not exist, however many processes want it."""

import functools
import secrets
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import filelock

from sandlot_server.agents.install.steps import Progress
from sandlot_server.errors import FailedPrecondition

LOCK_POLL_SECONDS = 0.1


async def build_once(
    folder: Path, is_built: Callable[[], object], fill: Callable[[Path], Awaitable[None]], progress: Progress
) -> None:
    """Unless it is built, has `fill` build the folder aside, and moves it into place."""
    if is_built():
        return
    work = folder.parent / ".work" / folder.name
    try:
        work.parent.mkdir(parents=True, exist_ok=True)
        async with _locked(work.with_name(f"{work.name}.lock"), progress):
            if is_built():
                return
            # A new name each time: the package client of a killed server may still be writing to the last.
            staging = work / secrets.token_hex(4)
            await _remove(work)
            try:
                staging.mkdir(parents=True)
                await fill(staging)
                if folder.exists():  # someone deleted part of it
                    folder.rename(work / "damaged")
                staging.rename(folder)
            finally:
                await _remove(work)
    except OSError as error:
        raise FailedPrecondition(
            "INSTALL_FAILED",
            f"Cannot install into {folder.parent}: {error.strerror or error}. "
            "Set SANDLOT_AGENTS_DIR to a writable folder with room.",
        ) from None


@asynccontextmanager
async def _locked(path: Path, progress: Progress) -> AsyncIterator[None]:
    lock = filelock.FileLock(path, blocking=False)

    def taken() -> bool:
        try:
            lock.acquire()
        except filelock.Timeout:
            return False
        return True

    if not taken():
        progress("Waiting for another installation of it to finish")
        while not taken():
            await anyio.sleep(LOCK_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


async def _remove(folder: Path) -> None:
    with anyio.CancelScope(shield=True):
        await anyio.to_thread.run_sync(functools.partial(shutil.rmtree, folder, ignore_errors=True))
