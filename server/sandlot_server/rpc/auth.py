"""Who is calling: the main token, a key, a JWT or a scoped token.

A scoped token is its own claims, signed with the main token, so none is stored.
"""

import base64
import hmac
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.errors import (
    FailedPrecondition,
    InvalidArgument,
    PermissionDenied,
    SandlotError,
    Unauthenticated,
)
from sandlot_server.projects.directory import KEY_PREFIX, Directory, digest_of, no_such_project
from sandlot_server.rpc.access import ADMIN, DEVELOPER, MAIN, OPERATOR, Caller
from sandlot_server.scoping import DEFAULT
from sandlot_server.store.contract import Store

if TYPE_CHECKING:
    from sandlot_server.rpc.issuers import Issuers

PROJECT_HEADER = "sandlot-project"
_PREFIX = "scoped."
_DEFAULT_TTL_SECONDS = 3600
_MAX_TTL_SECONDS = 30 * 86_400


class Authenticator:
    def __init__(
        self, main_token: str | None, store: Store, directory: Directory, issuers: "Issuers | None"
    ) -> None:
        if main_token and not (main_token.isascii() and main_token.isprintable()):
            raise InvalidArgument("BAD_CONFIG", "No client can send that token. Use printable ASCII only.")
        self._main = main_token.encode() if main_token else None
        self._store, self._directory, self._issuers = store, directory, issuers
        self._open: dict[anyio.CancelScope, Caller] = {}
        directory.on_change.append(self._end_revoked_calls)

    async def identify(self, metadata: Mapping[str, object]) -> Caller:
        named = str(metadata.get(PROJECT_HEADER, "")).strip()
        caller = await self._caller(str(metadata.get("authorization", "")), named)
        directory = self._directory
        if caller.project not in directory.projects or (caller.key and caller.key not in directory.keys):
            await directory.refresh()
        self._check(caller)
        if named not in ("", caller.project):
            raise no_such_project(named)
        if caller.key:
            directory.note_use(caller.key)
        if caller.session_created_ns != await creation_ns(self._store, caller.session_id):
            raise Unauthenticated(
                "BAD_TOKEN",
                f"The token was made for an earlier session {caller.session_id!r}. Get a new one.",
            )
        return caller

    @contextmanager
    def while_valid(self, caller: Caller) -> Iterator[None]:
        """Ends the block when the caller's token expires or is revoked, however quiet the call is."""
        with anyio.move_on_after(caller.expires - time.time()) as scope:
            self._open[scope] = caller
            try:
                yield
            finally:
                del self._open[scope]
        if scope.cancelled_caught:
            self._check(caller)
            raise _expired()

    def require_tokens(self) -> None:
        if self._main is None:
            raise FailedPrecondition(
                "TOKENS_OFF", "This server checks no token. Start it without --no-token."
            )

    async def issue(self, maker: Caller, asked: pb.Token) -> pb.Token:
        created_ns = await creation_ns(self._store, asked.session_id)
        self.require_tokens()
        seconds = asked.ttl.ToNanoseconds() / 1e9 if asked.HasField("ttl") else _DEFAULT_TTL_SECONDS
        if not 0 < seconds <= _MAX_TTL_SECONDS:
            raise InvalidArgument("BAD_TOKEN_REQUEST", "ttl must be more than zero, and at most 30 days.")
        if asked.name == "main" or len(asked.name) > 128:
            raise InvalidArgument(
                "BAD_TOKEN_REQUEST", "name must have at most 128 characters, and not be 'main'."
            )
        if asked.admin and (asked.read_only or asked.session_id):
            raise InvalidArgument("BAD_TOKEN_REQUEST", "admin goes with neither read_only nor session_id.")
        if asked.admin and maker.rights < ADMIN:
            raise PermissionDenied(
                "TOKEN_SCOPE", "A token has no more rights than its maker. Leave admin out."
            )
        name = asked.name or "scoped"
        caller = msgspec.structs.replace(
            maker,
            name=name if maker.role == OPERATOR else f"{maker.name}/{name}",  # so that none poses as another
            read_only=asked.read_only,
            session_id=asked.session_id,
            expires=min(time.time() + seconds, maker.expires),
            session_created_ns=created_ns,
            role=ADMIN if asked.admin else DEVELOPER,
            is_scoped=True,
        )
        claims = _base64(msgspec.json.encode(caller))
        token = pb.Token(name=caller.name, read_only=caller.read_only, session_id=caller.session_id)
        token.admin = asked.admin
        token.secret = f"{_PREFIX}{claims}.{self._sign(claims)}"
        token.expire_time.FromNanoseconds(int(caller.expires * 1e9))
        return token

    async def _caller(self, authorization: str, project: str) -> Caller:
        if self._main is None:
            return Caller(
                "anonymous", project=project or DEFAULT, role=OPERATOR, actor="anonymous", is_scoped=False
            )
        scheme, _, token = authorization.strip().partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            raise Unauthenticated(
                "MISSING_TOKEN",
                "Send `authorization: Bearer TOKEN`. Unless the server was given one, it is in the file "
                "`token` in its data folder.",
            )
        if hmac.compare_digest(token.encode(errors="replace"), self._main):
            return msgspec.structs.replace(MAIN, project=project or DEFAULT)
        if token.startswith(KEY_PREFIX):
            if (digest := digest_of(token)) not in self._directory.keys:
                await self._directory.refresh()
            if key := self._directory.keys.get(digest):
                expires = key.expire_time.ToNanoseconds() / 1e9 or math.inf
                return Caller(
                    key.name or key.id, False, "", expires, 0, key.project, key.role, key.id, digest, False
                )
            raise _revoked()
        if self._issuers and not token.startswith(_PREFIX) and token.count(".") == 2:
            return await self._issuers.identify(token, project)
        claims, _, signature = token.removeprefix(_PREFIX).partition(".")
        if not (token.isascii() and hmac.compare_digest(signature, self._sign(claims))):
            raise Unauthenticated("BAD_TOKEN", "The token is not one of this server's. Check SANDLOT_TOKEN.")
        return msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="), type=Caller)

    def _check(self, caller: Caller) -> None:
        if time.time() >= caller.expires:
            raise _expired()
        if caller.key:
            self._directory.require_current()
            if caller.key not in self._directory.keys:
                raise _revoked()
        self._directory.get(caller.project)

    def _end_revoked_calls(self) -> None:
        for scope, caller in self._open.items():
            try:
                self._check(caller)
            except SandlotError:
                scope.cancel()

    def _sign(self, claims: str) -> str:
        assert self._main
        return _base64(hmac.digest(self._main, (_PREFIX + claims).encode(), "sha256"))


async def creation_ns(store: Store, session_id: str) -> int:
    """0 for no session. Raises NotFound for one that was deleted."""
    return (await store.get_session(session_id)).create_time.ToNanoseconds() if session_id else 0


def _expired() -> Unauthenticated:
    return Unauthenticated("TOKEN_EXPIRED", "The token has expired. Get a new one.")


def _revoked() -> Unauthenticated:
    return Unauthenticated("BAD_TOKEN", "The key is not one of this server's, or was revoked. Get a new one.")


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
