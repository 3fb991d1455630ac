"""Maps a JWT from a mesh or a single sign-on to a project and a role."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import anyio
import jwt
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from sandlot import v1 as pb
from sandlot_server.config.certificates import tls_context
from sandlot_server.config.messages import mistake
from sandlot_server.config.schema import JwtConfig
from sandlot_server.errors import InvalidArgument, PermissionDenied, Unauthenticated, Unavailable
from sandlot_server.projects.directory import no_such_project
from sandlot_server.rpc.access import Caller

_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_SKEW_SECONDS = 30
_FETCH_SECONDS = 10


class Issuers:
    def __init__(self, tables: Mapping[str, JwtConfig], path: Path, environ: Mapping[str, str]) -> None:
        self._by_issuer: dict[str, tuple[JwtConfig, Any]] = {}
        self._threads = anyio.CapacityLimiter(4)  # so that a slow issuer holds up nothing else
        for name, table in tables.items():
            if bool(table.jwks_url) == bool(table.public_key_file) or table.issuer in self._by_issuer:
                raise mistake(
                    path, f"jwt.{name}", "it needs its own issuer, and jwks_url or public_key_file."
                )
            if bool(table.project_claim) != bool(table.role_claim) or not (table.grants or table.role_claim):
                raise mistake(path, f"jwt.{name}", "it needs grants, or both project_claim and role_claim.")
            try:
                keys = (
                    load_pem_public_key(table.public_key_file.read_bytes())
                    if table.public_key_file
                    else jwt.PyJWKClient(
                        str(table.jwks_url), timeout=_FETCH_SECONDS, ssl_context=tls_context(environ)
                    )
                )
            except (OSError, ValueError):
                raise mistake(path, f"jwt.{name}.public_key_file", "it is not a public key in PEM.") from None
            self._by_issuer[table.issuer] = table, keys

    async def identify(self, token: str, project: str) -> Caller:
        try:
            table, claims = await anyio.to_thread.run_sync(self._verify, token, limiter=self._threads)
        except jwt.ExpiredSignatureError:
            raise Unauthenticated("TOKEN_EXPIRED", "The token has expired. Get a new one.") from None
        except jwt.PyJWKClientConnectionError:
            raise Unavailable(
                "ISSUER_UNAVAILABLE", "The issuer's keys could not be fetched. Try again."
            ) from None
        except (jwt.PyJWTError, TypeError, ValueError) as error:
            raise Unauthenticated("BAD_TOKEN", f"The JWT is not accepted: {str(error)[:200]}.") from None
        roles = dict(sorted(_roles(table, claims)))  # of several in one project, the highest stays
        if not roles:
            raise PermissionDenied(
                "TOKEN_SCOPE", "The JWT's claims give no role in any project. Ask the operator."
            )
        if not project and len(roles) > 1:
            raise InvalidArgument(
                "MISSING_PROJECT", f"Name one of {', '.join(roles)} in the header sandlot-project."
            )
        if (project := project or next(iter(roles))) not in roles:
            raise no_such_project(project)
        actor = f"jwt:{claims['sub']!s:.200}".replace("\0", "")
        return Caller(
            actor,
            expires=float(claims["exp"]),
            project=project,
            role=roles[project],
            actor=actor,
            is_scoped=False,
        )

    def _verify(self, token: str) -> tuple[JwtConfig, dict[str, Any]]:
        issuer = str(jwt.decode(token, options={"verify_signature": False}).get("iss"))
        if issuer not in self._by_issuer:
            raise jwt.InvalidIssuerError("its issuer is in no [jwt.NAME] table")
        table, keys = self._by_issuer[issuer]
        key = keys.get_signing_key_from_jwt(token).key if isinstance(keys, jwt.PyJWKClient) else keys
        checks: dict[str, Any] = {"audience": table.audience, "issuer": issuer, "leeway": _SKEW_SECONDS}
        return table, jwt.decode(token, key, _ALGORITHMS, options={"require": ["exp", "sub"]}, **checks)


def _roles(table: JwtConfig, claims: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    def values(name: str) -> list[str]:
        found = claims.get(name, [])
        return list(map(str, found if isinstance(found, list) else [found]))

    pairs = [(grant.project, str(grant.role)) for grant in table.grants if grant.value in values(grant.claim)]
    pairs += [(project, role) for project in values(table.project_claim) for role in values(table.role_claim)]
    known = dict(pb.Key.Role.items()[1:])
    return ((project, known[role.upper()]) for project, role in pairs if role.upper() in known)
