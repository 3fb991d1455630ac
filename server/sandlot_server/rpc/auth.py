"""Who may call what. A scoped token is its own claims, signed with the main token, so none is stored."""

import base64
import hmac
import math
import time

import msgspec
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.descriptor_pb2 import MethodOptions
from google.protobuf.message import Message

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument, PermissionDenied, Unauthenticated
from sandlot_server.store.contract import Store

_PREFIX = "scoped."
_DEFAULT_TTL_SECONDS = 3600
_MAX_TTL_SECONDS = 30 * 86_400
_MAIN_ONLY = {"CreateToken"}
_STARTS_AN_AGENT = {"ListModels"}
_ABOUT_NO_SESSION = {"ListAgents", "GetAgent"}
_BEYOND_ONE_SESSION = {"MarkTurn", "UpdateSession", "ForkSession", "RewindSession", "PushSession"}
_BEYOND_ONE_SANDBOX = {"CreateSandbox", "ListSandboxes", "SuspendSandbox", "DeleteSandbox"}


class Caller(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    read_only: bool = False
    session_id: str = ""
    expires: float = math.inf
    session_created_ns: int = 0  # tells that session from a later one of the same id

    def check_expiry(self) -> None:
        if time.time() >= self.expires:
            raise Unauthenticated("TOKEN_EXPIRED", "The token has expired. Get a new one.")

    async def check_session(self, store: Store) -> None:
        if self.session_created_ns != await creation_ns(store, self.session_id):
            raise Unauthenticated(
                "BAD_TOKEN", f"The token was made for an earlier session {self.session_id!r}. Get a new one."
            )

    def authorize(self, method: MethodDescriptor, request: Message | None) -> None:
        name = method.name
        reads = method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
        if self.expires != math.inf and name in _MAIN_ONLY:
            raise PermissionDenied("TOKEN_SCOPE", f"{name} needs the server's main token.")
        if self.read_only and (not reads or name in _STARTS_AN_AGENT):
            raise PermissionDenied(
                "TOKEN_SCOPE", f"The token is read-only. {name} needs one with more rights."
            )
        if method.containing_service.name == "SandboxService" and name not in _BEYOND_ONE_SANDBOX:
            if self.session_id and not reads:  # it would go past the session's policy
                raise PermissionDenied(
                    "TOKEN_SCOPE", f"A token for one session only reads its sandbox. {name} needs another."
                )
            return  # the servicer looks the sandbox up, and calls `authorize_sandbox`
        if self.session_id and name not in _ABOUT_NO_SESSION:
            ours = getattr(request, "session_id", None) == self.session_id
            if not ours or name in _BEYOND_ONE_SESSION or method.containing_service.name != "AgentService":
                raise PermissionDenied(
                    "TOKEN_SCOPE",
                    f"The token is only for working in the session {self.session_id!r}. Use another.",
                )
            if getattr(request, "turn", pb.Turn()).HasField("check"):  # it would run past the policy
                raise PermissionDenied(
                    "TOKEN_SCOPE", "A token for one session cannot set `check`. Leave it out."
                )

    def authorize_sandbox(self, sandbox: pb.Sandbox) -> None:
        """A shared sandbox holds other sessions' work too."""
        if self.session_id not in ("", sandbox.owner_session_id):
            raise PermissionDenied(
                "TOKEN_SCOPE",
                f"The token reaches only the sandbox that the session {self.session_id!r} owns. Use another.",
            )


class Authenticator:
    def __init__(self, main_token: str | None) -> None:
        if main_token and not (main_token.isascii() and main_token.isprintable()):
            raise InvalidArgument("BAD_CONFIG", "No client can send that token. Use printable ASCII only.")
        self._main = main_token.encode() if main_token else None

    def identify(self, authorization: str) -> Caller:
        if self._main is None:
            return Caller("anonymous")
        scheme, _, token = authorization.strip().partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            raise Unauthenticated(
                "MISSING_TOKEN",
                "Send `authorization: Bearer TOKEN`. Unless the server was given one, it is in the file "
                "`token` in its data folder.",
            )
        if hmac.compare_digest(token.encode(errors="replace"), self._main):
            return Caller("main")
        claims, _, signature = token.removeprefix(_PREFIX).partition(".")
        if not (token.isascii() and hmac.compare_digest(signature, self._sign(claims))):
            raise Unauthenticated("BAD_TOKEN", "The token is not one of this server's. Check SANDLOT_TOKEN.")
        caller = msgspec.json.decode(base64.urlsafe_b64decode(claims + "=="), type=Caller)
        caller.check_expiry()
        return caller

    def issue(self, asked: pb.Token, session_created_ns: int = 0) -> pb.Token:
        if self._main is None:
            raise FailedPrecondition(
                "TOKENS_OFF", "This server checks no token. Start it without --no-token."
            )
        seconds = asked.ttl.ToNanoseconds() / 1e9 if asked.HasField("ttl") else _DEFAULT_TTL_SECONDS
        if not 0 < seconds <= _MAX_TTL_SECONDS:
            raise InvalidArgument("BAD_TOKEN_REQUEST", "ttl must be more than zero, and at most 30 days.")
        if asked.name == "main" or len(asked.name) > 128:
            raise InvalidArgument(
                "BAD_TOKEN_REQUEST", "name must have at most 128 characters, and not be 'main'."
            )
        caller = Caller(
            asked.name or "scoped",
            asked.read_only,
            asked.session_id,
            time.time() + seconds,
            session_created_ns,
        )
        claims = _base64(msgspec.json.encode(caller))
        token = pb.Token(name=caller.name, read_only=caller.read_only, session_id=caller.session_id)
        token.secret = f"{_PREFIX}{claims}.{self._sign(claims)}"
        token.expire_time.FromNanoseconds(int(caller.expires * 1e9))
        return token

    def _sign(self, claims: str) -> str:
        assert self._main
        return _base64(hmac.digest(self._main, (_PREFIX + claims).encode(), "sha256"))


async def creation_ns(store: Store, session_id: str) -> int:
    """0 for no session. Raises NotFound for one that was deleted."""
    return (await store.get_session(session_id)).create_time.ToNanoseconds() if session_id else 0


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
