"""Which outgoing proxy the usual variables name for a host."""

import ipaddress
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from sandlot_server.errors import InvalidArgument

LOOPBACK_NAMES = "localhost,127.0.0.1,::1"


def proxy_for(scheme: str, host: str, port: int, environ: Mapping[str, str]) -> str | None:
    """The proxy's URL, or None if the host is reached directly."""
    direct = not_proxied(environ)
    if urllib.request.proxy_bypass_environment(f"{host}:{port}", {"no": direct}):  # type: ignore[attr-defined]
        return None
    for entry in direct.split(","):
        with suppress(ValueError):  # a name, not an address or a range such as 10.0.0.0/8
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return None
    return _proxy(scheme, environ)


def has_proxy(environ: Mapping[str, str]) -> bool:
    return any(_proxy(scheme, environ) for scheme in ("http", "https"))


def not_proxied(environ: Mapping[str, str]) -> str:
    """The value for NO_PROXY. Sandlot's own services are on loopback, which a proxy cannot reach."""
    given = _variable("no", environ)
    return given if given == "*" else f"{given},{LOOPBACK_NAMES}".lstrip(",")


def proxy_passwords(environ: Mapping[str, str]) -> list[str]:
    """Also refuses a proxy that is no URL, so that the server does not start with one."""
    found = []
    for scheme in ("http", "https"):
        try:
            url = urlsplit(_proxy(scheme, environ) or "http://none")
            if not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise InvalidArgument(
                "BAD_CONFIG",
                f"{scheme.upper()}_PROXY is not a proxy's address. Write http://[USER:PASSWORD@]HOST:PORT, "
                "with special characters in the password percent-encoded.",
            ) from None
        found += [url.password, unquote(url.password)] if url.password else []
    return found


def _proxy(scheme: str, environ: Mapping[str, str]) -> str | None:
    """Only an HTTP proxy counts: a SOCKS one is left to the programs that speak that."""
    for url in (_variable(scheme, environ), _variable("all", environ)):
        if url and "://" not in url:
            return f"http://{url}"
        if url.lower().startswith(("http://", "https://")):
            return url
    return None


def _variable(name: str, environ: Mapping[str, str]) -> str:
    return (environ.get(f"{name}_proxy") or environ.get(f"{name.upper()}_PROXY", "")).strip()
