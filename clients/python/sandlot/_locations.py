"""Where a local server is, so that the server and its clients agree without being told."""

import os
from pathlib import Path

DEFAULT_ADDRESS = "127.0.0.1:7460"
DEFAULT_HTTP_ADDRESS = "127.0.0.1:7461"

# Files in the data folder.
TOKEN_FILE = "token"
READY_FILE = "server.json"  # {"pid", "address", "http_url"}; there while the server is serving


def data_dir() -> Path:
    return _folder("SANDLOT_DATA_DIR", "XDG_DATA_HOME", "~/.local/share", "sandlot")


def agents_dir() -> Path:
    return _folder("SANDLOT_AGENTS_DIR", "XDG_CACHE_HOME", "~/.cache", "sandlot/agents")


def _folder(variable: str, base_variable: str, base: str, name: str) -> Path:
    chosen = os.environ.get(variable) or Path(os.environ.get(base_variable) or base) / name
    return Path(chosen).expanduser().absolute()
