"""An address to listen on: `HOST:PORT` or `unix:PATH`."""

import ipaddress
import os
from dataclasses import dataclass
from pathlib import Path

from sandlot_server.config.loader import typed_path
from sandlot_server.errors import InvalidArgument

MAX_SOCKET_PATH_BYTES = 103  # macOS's limit; Linux allows four more


@dataclass(frozen=True)
class Address:
    host: str = ""
    port: int = 0  # 0 picks a free one
    path: Path | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and len(text) > len("unix:"):
            path = typed_path(text.removeprefix("unix:").removeprefix("//")).absolute()
            if len(os.fsencode(path)) > MAX_SOCKET_PATH_BYTES:
                raise InvalidArgument("BAD_ADDRESS", f"{path} is too long for a socket. Use a shorter path.")
            return cls(path=path)
        host, _, port = text.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
            raise InvalidArgument("BAD_ADDRESS", f"{text!r} is not an address. Write HOST:PORT or unix:PATH.")
        return cls(host.strip("[]"), int(port))

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.path is not None or self.host.lower() == "localhost"

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
