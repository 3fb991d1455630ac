"""Works out which server to call, and with what credentials."""

import ipaddress
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from sandlot import _locations
from sandlot._errors import InvalidArgument, Unauthenticated

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files. With no `ca_file` the public authorities are trusted; the other two are for mutual TLS."""

    ca_file: StrPath | None = None
    cert_file: StrPath | None = None
    key_file: StrPath | None = None


@dataclass(frozen=True)
class Target:
    address: str
    token: str = field(repr=False)
    tls: Tls | None = None
    project: str = ""

    @classmethod
    def find(
        cls, address: str | None, token: str | None, tls: Tls | None, project: str | None = None
    ) -> "Target":
        address = (address or os.environ.get("SANDLOT_ADDRESS") or "").strip()
        address = address or local_address(_locations.data_dir()) or _locations.DEFAULT_ADDRESS
        tls = tls or _tls_from_environment()
        scheme, _, rest = address.partition("://")
        if scheme in ("http", "https"):
            address = rest.rstrip("/")
            if not address.rpartition(":")[2].isdecimal():
                address += ":443" if scheme == "https" else ":80"
            if scheme == "https":
                tls = tls or Tls()
        if not address.startswith("unix:") and not address.rpartition(":")[2].isdecimal():
            raise InvalidArgument(
                "BAD_ADDRESS", f"{address!r} is not an address. Write HOST:PORT or unix:PATH."
            )

        if token is None:
            token = os.environ.get("SANDLOT_TOKEN") or None
        if token is None:
            token = local_token(_locations.data_dir()) if _is_local(address) else ""
        token = token.strip()
        if not (token.isascii() and token.isprintable()):
            raise Unauthenticated("BAD_TOKEN", "The token is not one line of ASCII. Check how it was copied.")
        project = (os.environ.get("SANDLOT_PROJECT", "") if project is None else project).strip()
        if not (project.isascii() and project.isprintable()):
            raise InvalidArgument("BAD_ID", f"{project!r} is not a project's id. Check how it was copied.")
        return cls(address, token, tls, project)

    @property
    def is_local(self) -> bool:
        return _is_local(self.address)

    def credentials(self) -> grpc.ChannelCredentials | None:
        if self.tls is None:
            return None
        if bool(self.tls.cert_file) != bool(self.tls.key_file):
            raise InvalidArgument("BAD_TLS", "Mutual TLS needs a certificate and its key. Give both.")
        return grpc.ssl_channel_credentials(
            _pem(self.tls.ca_file), _pem(self.tls.key_file), _pem(self.tls.cert_file)
        )


def local_address(data_dir: Path) -> str | None:
    """Where the server that uses this data folder said that it listens."""
    try:
        address = str(json.loads((data_dir / _locations.READY_FILE).read_bytes())["address"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    host, _, port = address.rpartition(":")
    return f"localhost:{port}" if host in ("0.0.0.0", "[::]") else address


def local_token(data_dir: Path) -> str:
    try:
        return (data_dir / _locations.TOKEN_FILE).read_text("utf-8-sig", "replace").strip()
    except OSError:
        return ""


def _is_local(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return address.startswith("unix:") or host.lower() == "localhost"


def _tls_from_environment() -> Tls | None:
    names = ("SANDLOT_CA_FILE", "SANDLOT_CLIENT_CERT_FILE", "SANDLOT_CLIENT_KEY_FILE")
    files = [os.environ.get(name) or None for name in names]
    return Tls(*files) if any(files) else None


def _pem(path: StrPath | None) -> bytes | None:
    if not path:
        return None
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InvalidArgument("BAD_TLS", f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if b"-----BEGIN" not in data:
        raise InvalidArgument("BAD_TLS", f"{path} is not a PEM file. Convert it, or check the path.")
    return data[data.index(b"-----BEGIN") :]
