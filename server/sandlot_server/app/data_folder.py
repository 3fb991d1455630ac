"""The data folder: one server at a time, and the keys that it keeps there."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from sandlot._locations import READY_FILE
from sandlot_server.config.loader import read_text
from sandlot_server.errors import FailedPrecondition


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        held = filelock.FileLock(folder / "lock").acquire(blocking=False)
    except filelock.Timeout:
        cause = f"The data folder {folder} is in use by another server. Stop that one, or use --data-dir."
        raise FailedPrecondition("DATA_DIR_IN_USE", cause) from None
    except OSError as error:
        cause = f"Cannot use the data folder {folder}: {error.strerror}. Choose another with --data-dir."
        raise FailedPrecondition("BAD_DATA_DIR", cause) from None
    with held:
        (folder / READY_FILE).unlink(missing_ok=True)
        try:
            yield
        finally:
            (folder / READY_FILE).unlink(missing_ok=True)


def fresh_scratch(folder: Path) -> Path:
    shutil.rmtree(scratch := folder / "scratch", ignore_errors=True)
    scratch.mkdir(mode=0o700, exist_ok=True)
    return scratch


def kept_key(path: Path) -> str:
    """The key in a file, made on first use."""
    if not (path.exists() and read_text(path).strip()):
        # A delta's end waits while a key could begin with it, so keys begin as text seldom ends.
        _write_private(path, f"_sandlot_{secrets.token_hex(32)}\n")
    return read_text(path).strip()


def announce(folder: Path, address: str, http_url: str | None) -> None:
    _write_private(
        folder / READY_FILE, json.dumps({"pid": os.getpid(), "address": address, "http_url": http_url})
    )


def _write_private(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
