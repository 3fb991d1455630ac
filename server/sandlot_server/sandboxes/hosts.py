"""The patterns of `Sandbox.allowed_hosts`."""

import ipaddress
import re
from typing import NamedTuple

from sandlot_server.errors import InvalidArgument

_WEB_PORTS = (80, 443)
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f:.]+")
_PATTERN = re.compile(
    r"(?:(?P<name>(?:\*\.)?[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63}){0,20})\.?|\[(?P<v6>[0-9a-f:.]{2,45})\])"
    r"(?::(?P<port>[0-9]{1,5}))?"
)


class HostPattern(NamedTuple):
    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "HostPattern":
        match = _PATTERN.fullmatch(text.strip().lower())
        try:
            if match and (match["port"] is None or 0 < int(match["port"]) < 65536):
                host = match["name"] or str(ipaddress.IPv6Address(match["v6"]))
                return cls(host, int(match["port"]) if match["port"] else None)
        except ValueError:
            pass
        raise InvalidArgument(
            "BAD_HOST",
            f"{text[:300]!r} is not a host. Write example.com, *.example.com or example.com:8443, "
            "with no scheme or path.",
        )

    def allows(self, host: str, port: int) -> bool:
        host = host.lower().removesuffix(".")
        if not _HOST.fullmatch(host):  # a resolver might read only part of anything stranger
            return False
        named = host.endswith(self.host[1:]) if self.host.startswith("*.") else host == self.host
        return named and port in (_WEB_PORTS if self.port is None else (self.port,))
