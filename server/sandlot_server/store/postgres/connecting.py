"""Connects by a URL in libpq's terms, some of which asyncpg lacks, and through a pooler."""

import socket
import ssl
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, urlencode

import asyncpg

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record]
else:
    Connection = asyncpg.Connection

_CONNECT_SECONDS = 10
# Set once connected, since a pooler refuses or drops settings that come with the connection.
_SETTINGS = """
    SET search_path = sandlot;
    SET jit = off;
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '30s';
    SET tcp_user_timeout = '60s'  -- a listener that reads nothing would let notifications pile up
"""
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_WITHOUT_EFFECT = ("sslcompression", "fallback_application_name", "load_balance_hosts", "gssdelegation")
# Protections that cannot be given: the values that ask for none, and what to do instead.
_PROTECTIONS = {
    "gssencmode": (("disable", "prefer"), "Use sslmode=verify-full"),
    "sslsni": (("1",), "Remove it: the host's name is always sent"),
    "sslcertmode": (("allow",), "Remove it, and set sslcert or leave that out"),
    "require_auth": ((), "Remove it, and use sslmode=verify-full"),
    "requirepeer": ((), "Remove it, and rely on the socket's permissions"),
}


class Connector:
    """Raises ValueError, with the remedy, for a parameter that it cannot honour."""

    def __init__(self, url: str) -> None:
        base, _, query = url.partition("?")
        given = dict(parse_qsl(query))
        for name, (harmless, remedy) in _PROTECTIONS.items():
            if (value := given.pop(name, None)) not in (None, *harmless):
                raise ValueError(f"{name}={value} is not supported. {remedy}")
        self.verifies_for_channel_binding = given.pop("channel_binding", "") not in ("", "disable", "prefer")
        if self.verifies_for_channel_binding:  # asyncpg has none; this too rules out a man in the middle
            given = {"sslrootcert": "system", **given, "sslmode": "verify-full"}
        if given.get("sslrootcert") == "system":
            if not (trusted := ssl.get_default_verify_paths().cafile):
                raise ValueError("this system has no file of trusted certificates. Name one in sslrootcert")
            given |= {"sslrootcert": trusted, "sslmode": "verify-full"}
        self._seconds = _number(given, "connect_timeout", _CONNECT_SECONDS) or _CONNECT_SECONDS
        self._keepalives = _number(given, "keepalives", 1)
        self._tcp = {option: _number(given, name, 0) for name, option in _TCP_OPTIONS.items()}
        passed_on = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT}
        self._url = f"{base}?{urlencode({'application_name': 'sandlot', **passed_on}, quote_via=quote)}"

    async def connect(self) -> Connection:
        db = await self._open()
        try:
            await db.execute(_SETTINGS, timeout=self._seconds)
        except BaseException:
            db.terminate()
            raise
        return db

    async def require_own_backends(self) -> None:
        """A pooler in transaction mode lends one connection's backend to the next."""
        first, second, sql = await self._open(statement_cache_size=0), None, "SELECT pg_backend_pid()"
        try:
            second = await self._open(statement_cache_size=0)
            seen = set()
            # An order that shows it whether the pooler takes its backends in turn, or the latest first.
            for db in (first, first, second, second, first):
                async with db.transaction():
                    seen.add((db is first, await db.fetchval(sql, timeout=self._seconds)))
            if len(seen) == len({pid for _, pid in seen}) == 2:
                return
        finally:
            for db in filter(None, (first, second)):
                db.terminate()
        raise ValueError("its pooler is in transaction mode. Use session mode, or the database's own port")

    async def _open(self, **options: Any) -> Connection:
        db: Any = await asyncpg.connect(self._url, timeout=self._seconds, **options)
        if (connected := db._transport.get_extra_info("socket")).family != socket.AF_UNIX:
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, self._keepalives)
            for option, value in self._tcp.items():
                if value and hasattr(socket, option):  # as in libpq, each applies where the system has it
                    connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        return db  # type: ignore[no-any-return]


def _number(given: dict[str, str], name: str, default: int) -> int:
    if not (text := given.pop(name, str(default))).isdecimal() or len(text) > 9:
        raise ValueError(f"{name} must be a whole number")
    return int(text)
