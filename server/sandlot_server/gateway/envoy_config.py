"""Fills in deploy/envoy.yaml for one server."""

import re
from pathlib import Path
from typing import Any

from sandlot_server.config import Config, TlsConfig
from sandlot_server.config.address import Address
from sandlot_server.errors import InvalidArgument

# Envoy runs in this folder of links to deploy/, which become copies in a wheel. Each file has its own link,
# because an sdist leaves out a link to a folder.
DEPLOY_DIR = Path(__file__).parent / "deploy"
UI_DIR = Path(__file__).parent / "ui"

UI_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".json": "application/json",
    ".svg": "image/svg+xml",
    ".png": "image/png",
    ".woff2": "font/woff2",
    ".txt": "text/plain; charset=utf-8",
}
UI_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; "
    "img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

_NAME = r"(\[[0-9a-f:.]+\]|[\w-]+(\.[\w-]+)*)(:\d+)?"

Json = dict[str, Any]


def fill_in(*, listen: Address, host: str, upstream: Path | Address, config: Config) -> Json:
    """`listen` is an IP address with its port, or a socket. `host` is the name that it is called by."""
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    envoy: Json = yaml.load((DEPLOY_DIR / "envoy.yaml").read_bytes(), loader)
    [listener], [cluster] = envoy["static_resources"]["listeners"], envoy["static_resources"]["clusters"]
    [chain] = listener["filter_chains"]
    http = chain["filters"][0]["typed_config"]
    routes = http["route_config"]["virtual_hosts"][0]["routes"]

    if listen.path:
        listener["address"] = {"pipe": {"path": str(listen.path), "mode": 0o600}}
    else:
        address = {"address": listen.host, "port_value": listen.port, "ipv4_compat": listen.host == "::"}
        listener["address"] = {"socket_address": address}
    if config.tls:
        chain["transport_socket"] = _tls(config.tls)
    endpoint = cluster["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]
    if isinstance(upstream, Path):
        endpoint["address"] = {"pipe": {"path": str(upstream.absolute())}}
    else:
        endpoint["address"] = {"socket_address": {"address": upstream.host, "port_value": upstream.port}}
        cluster["type"] = "STRICT_DNS"

    api = _named(routes, "api")
    api["request_body_buffer_limit"] = max_body_bytes(config.limits.max_request_bytes)
    # One object, which every route shares through its YAML anchor.
    allowed = api["metadata"]["filter_metadata"]["guard"]
    allowed["hosts"] += [host.lower(), *map(_host, config.http.allowed_hosts)]
    allowed["origins"] += map(_origin, config.http.allowed_origins)

    routes[:0] = _ui_routes(like=_named(routes, "openapi"))
    return envoy


def max_body_bytes(max_request_bytes: int) -> int:
    """Room for the largest request in base64, and for the JSON around it."""
    return max_request_bytes * 4 // 3 + (64 << 10)


def _named(entries: list[Json], name: str) -> Json:
    return next(entry for entry in entries if entry["name"] == name)


def _host(given: str) -> str:
    host = given.strip().lower()
    if not re.fullmatch(rf"\*|\*(\.[\w-]+)+|{_NAME}", host):
        remedy = "Write NAME, NAME:PORT, *.DOMAIN or *."
        raise InvalidArgument("BAD_CONFIG", f"http.allowed_hosts: {given!r} is not a host. {remedy}")
    return host


def _origin(given: str) -> str:
    """As a browser writes it: in lower case, with no slash and no default port."""
    origin = given.strip().lower().removesuffix("/")
    if not re.fullmatch(rf"\*|[a-z][a-z0-9+.-]*://{_NAME}", origin):
        remedy = "Write SCHEME://HOST or SCHEME://HOST:PORT, with no path."
        raise InvalidArgument("BAD_CONFIG", f"http.allowed_origins: {given!r} is not an origin. {remedy}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _tls(tls: TlsConfig) -> Json:
    def file(path: Path) -> Json:
        return {"filename": str(path.absolute())}

    context: Json = {
        "alpn_protocols": ["h2", "http/1.1"],
        "tls_certificates": [{"certificate_chain": file(tls.cert_file), "private_key": file(tls.key_file)}],
    }
    if tls.client_ca_file:
        context["validation_context"] = {"trusted_ca": file(tls.client_ca_file)}
    return {
        "name": "tls",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
            "common_tls_context": context,
            "require_client_certificate": tls.client_ca_file is not None,
        },
    }


def _ui_routes(*, like: Json) -> list[Json]:
    """A route for each of the Inspector's files, so that no request ever names a path on disk."""

    def route(path: str, response: Json, headers: dict[str, str]) -> Json:
        added = [
            {"header": {"key": key, "value": value}, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD"}
            for key, value in headers.items()
        ]
        changes = {"name": path, "match": {"path": path}, "response_headers_to_add": added}
        return {**like, **changes, "direct_response": response}

    def serve(path: str, file: Path) -> Json:
        headers = {"content-type": UI_TYPES.get(file.suffix, "application/octet-stream"), **UI_HEADERS}
        return route(path, {"status": 200, "body": {"filename": str(file)}}, headers)

    index = UI_DIR / "index.html"
    if not index.is_file():
        return []
    files = [file for file in sorted(UI_DIR.rglob("*")) if file.is_file() and file.stat().st_size]
    return [
        *(route(path, {"status": 302}, {"location": "/ui/"}) for path in ("/", "/ui")),
        serve("/ui/", index),
        *(serve(f"/ui/{file.relative_to(UI_DIR)}", file) for file in files),
    ]
