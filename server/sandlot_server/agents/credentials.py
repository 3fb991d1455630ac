"""Finds the keys and logins that a user already has, in variables and in the agents' own files."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandlot_server.config.loader import read_text
from sandlot_server.errors import InvalidArgument
from sandlot_server.models.endpoints import KEY_VARIABLES

_MAX_FILE_BYTES = 64 << 20
# By provider. A key from a file is exported under the first name.
_VARIABLES = {name: names for name, names in KEY_VARIABLES.items() if names} | {
    "amp": ["AMP_API_KEY"],
    "cursor": ["CURSOR_API_KEY"],
}


@dataclass(frozen=True)
class Credential:
    provider: str
    source: str  # `$NAME`, or a file's path
    value: str = field(repr=False)
    is_login: bool = False  # an account's token, which expires and which only its agent can renew

    @property
    def variable(self) -> str:
        """Where the server looks for it; empty if nowhere."""
        return "" if self.is_login else _VARIABLES.get(self.provider, [""])[0]

    @property
    def masked(self) -> str:
        return "****" + (self.value[-4:] if len(self.value) >= 20 else "")


@dataclass
class Findings:
    credentials: list[Credential] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # files that could not be read

    def variables(self) -> dict[str, str]:
        """The first key found for each variable."""
        chosen: dict[str, str] = {}
        for credential in self.credentials:
            if credential.variable:
                chosen.setdefault(credential.variable, credential.value)
        return chosen


# The provider, what the file has in the secret's place, and whether that is a login.
_Found = Iterator[tuple[str, object, bool]]
_Reader = Callable[[str], _Found]


def discover(home: Path, environ: Mapping[str, str]) -> Findings:
    """Variables come first. It runs no program and opens no keychain."""
    findings = Findings()

    def add(provider: str, source: str, value: object, is_login: bool = False) -> None:
        if isinstance(value, str) and value.strip():
            if value.strip().isprintable():
                findings.credentials.append(Credential(provider, source, value.strip(), is_login))
            else:
                findings.problems.append(f"{source}: a key has control characters in it. Copy it again.")

    for provider, names in _VARIABLES.items():
        for name in names:
            add(provider, f"${name}", environ.get(name))
    for path, reader in _files(home, environ):
        try:
            if not path.is_file():
                continue
            if path.stat().st_size > _MAX_FILE_BYTES:
                findings.problems.append(f"{path}: it is over {_MAX_FILE_BYTES >> 20} MiB, and was not read.")
                continue
            for provider, value, is_login in reader(read_text(path)):
                add(provider, str(path), value, is_login)
        except OSError as error:
            findings.problems.append(f"{path}: cannot read it: {error.strerror}.")
        except InvalidArgument as error:
            findings.problems.append(error.message)
        except (ValueError, RecursionError) as error:
            place = f"line {error.lineno} is not JSON" if isinstance(error, json.JSONDecodeError) else ""
            cause = place or "it is not a JSON object"
            findings.problems.append(f"{path}: {cause}. Repair it, or log in to its agent again.")
    return findings


def _files(home: Path, environ: Mapping[str, str]) -> list[tuple[Path, _Reader]]:
    def folder(variable: str, usual: str) -> Path:
        given = environ.get(variable, "")
        return home / given[2:] if given.startswith("~/") else Path(given or home / usual)

    claude = folder("CLAUDE_CONFIG_DIR", ".claude")
    data = folder("XDG_DATA_HOME", ".local/share")
    gemini = folder("GEMINI_CLI_HOME", "") / ".gemini"
    return [
        (claude / "settings.json", _fields("anthropic", key="env.ANTHROPIC_API_KEY")),
        (folder("CLAUDE_CONFIG_DIR", "") / ".claude.json", _fields("anthropic", key="primaryApiKey")),
        (claude / ".credentials.json", _fields("anthropic", login="claudeAiOauth.accessToken")),
        (
            folder("CODEX_HOME", ".codex") / "auth.json",
            _fields("openai", key="OPENAI_API_KEY", login="tokens.access_token"),
        ),
        (data / "opencode/auth.json", _by_provider),
        (folder("PI_CODING_AGENT_DIR", ".pi/agent") / "auth.json", _by_provider),
        (gemini / ".env", _dotenv),
        (gemini / "oauth_creds.json", _fields("google", login="access_token")),
        (data / "amp/secrets.json", _amp),
        (
            folder("XDG_CONFIG_HOME", ".config") / "cursor/auth.json",
            _fields("cursor", key="apiKey", login="accessToken"),
        ),
    ]


def _fields(provider: str, key: str = "", login: str = "") -> _Reader:
    def read(text: str) -> _Found:
        document = _json_object(text)
        for place, is_login in (key, False), (login, True):
            if place:
                yield provider, _at(document, place), is_login

    return read


def _by_provider(text: str) -> _Found:
    for provider, entry in _json_object(text).items():
        key = _at(entry, "key")
        # Pi takes a command to run, or a variable's name, in place of a key.
        if _at(entry, "type") in ("api", "api_key") and not re.match(r"[!$]|[A-Z_]+$", str(key)):
            yield provider, key, False
        yield provider, _at(entry, "access"), True


def _amp(text: str) -> _Found:
    for name, value in _json_object(text).items():
        if name.rstrip("/") == "apiKey@https://ampcode.com":  # other keys belong to other servers
            yield "amp", value, False


def _dotenv(text: str) -> _Found:
    for line in text.split("\n"):
        found = re.match(r"""\s*(?:export\s+)?(\w+)\s*=\s*["']?([^\s"'#]*)""", line)
        if found and found[1] in _VARIABLES["google"]:
            yield "google", found[2], False


def _json_object(text: str) -> dict[str, Any]:
    document = json.loads(text) if text.strip() else {}
    if not isinstance(document, dict):
        raise ValueError
    return document


def _at(value: object, place: str) -> object:
    for name in place.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value
