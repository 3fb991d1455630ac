"""Lends an agent the login of the server's user, and keeps the tokens that the agent renews.

A provider may accept only the newest token. So a renewal is stored, encrypted, and every session gets it
until the user logs in again. The user's own file is never written: a sandbox must not change it.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anyio

from sandlot_server.errors import FailedPrecondition, NotFound, SandlotError
from sandlot_server.sandboxes.contract import FileInfo, Files
from sandlot_server.sessions.driver.live_session import LiveSession

_RECORD_KIND = "login"
_MAX_BYTES = 1 << 20
_TOKEN = re.compile(r'"[^"]*(?:token|key|secret|access|refresh)[^"]*"\s*:\s*"([^"\s]{16,})"', re.I)
_RENEWABLE_KEY = re.compile(r"token|key|secret|access|refresh|expir", re.I)
_RENEWABLE_VALUE = re.compile(r"[\w.~+/=:-]+", re.ASCII)  # some agents would run `!command` or expand `$NAME`


class Login:
    """With no paths, it does nothing."""

    def __init__(self, live: LiveSession, home: Files, paths: Sequence[str]) -> None:
        self._live = live
        self._home = home
        self._paths = paths
        self._seen: dict[str, FileInfo] = {}
        self._lock = anyio.Lock()

    async def lend(self) -> None:
        """Before the agent starts."""
        for path in self._paths:
            await self._reconcile(path, starting=True)

    async def refresh(self) -> None:
        """Takes the agent's renewal, or gives it another session's."""
        for path in self._paths:
            with suppress(SandlotError, OSError):  # the next start tries again, and reports it
                await self._reconcile(path)

    async def notice_renewal(self) -> None:
        """Cheap enough to come before all that the agent says, which may quote a new token."""
        for path in self._paths:
            with suppress(SandlotError, OSError):
                if (info := await self._home.stat(path)) != self._seen.get(path):
                    await self._reconcile(path)
                    self._seen[path] = info

    async def _reconcile(self, path: str, *, starting: bool = False) -> None:
        services, home = self._live.services, self._home
        # Beside the copy: the digest of the login that it was made from.
        marker, record_key = f"{path}.origin", _digest(path.encode()).decode()
        async with self._lock:
            if not (source := services.login_home / path).is_file():  # the user has logged out
                await services.store.delete_record(_RECORD_KIND, record_key)
                if await self._read(marker):
                    with suppress(NotFound):
                        await home.delete(path)
                return
            current = users = source.read_bytes()
            if record := await services.store.get_record(_RECORD_KIND, record_key):
                with suppress(FailedPrecondition):  # the secrets key was changed
                    origin, _, renewal = services.vault.unseal(record).partition(b"\n")
                    current = renewal if origin == _digest(users) else users
            held, is_current = await self._read(path), await self._read(marker) == _digest(current)
            self._live.keep_masking(_TOKEN.findall((current + held).decode(errors="replace")))
            if is_current and (renewed := _renewed(current, held)) != current:
                sealed = services.vault.seal(_digest(users) + b"\n" + renewed)
                await services.store.put_record(_RECORD_KIND, record_key, sealed)
                await home.write(marker, _digest(renewed))
            elif not is_current or (starting and held != current):
                await home.write(path, current, mode=0o600)
                await home.write(marker, _digest(current))

    async def _read(self, path: str) -> bytes:
        with suppress(NotFound):
            info = await self._home.stat(path)
            if info.kind == "file" and info.size <= _MAX_BYTES:
                return b"".join([piece async for piece in self._home.read(path)])
        return b""


def _renewed(login: bytes, held: bytes) -> bytes:
    """The login with the agent's tokens and their times. Other sessions get it, so nothing else is taken."""
    with suppress(ValueError, RecursionError):
        old, new = json.loads(login), json.loads(held)
        if (merged := _merge(old, new, "")) != old:
            return held if merged == new else json.dumps(merged).encode()
    return login


def _merge(old: Any, new: Any, key: str) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        taken = {name: _merge(old.get(name), value, name) for name, value in new.items()}
        return old | {name: value for name, value in taken.items() if value is not None}
    is_plain = isinstance(new, int | float) or (isinstance(new, str) and _RENEWABLE_VALUE.fullmatch(new))
    return new if is_plain and _RENEWABLE_KEY.search(key) else old


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
