"""Git's addresses and names, in the forms that can mean only one thing."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from sandlot_server.errors import InvalidArgument

_HOST = r"(?:(?P<user>\w[\w.+-]*)@)?(?P<host>\w[\w.-]*|\[[0-9a-f:.]+\])"
_URL = re.compile(
    rf"(?P<scheme>https?|ssh|git)://{_HOST}(?::(?P<port>\d{{1,5}}))?(?P<path>/.*|)", re.A | re.I
)
_SHORT_SSH = re.compile(rf"{_HOST}:(?P<path>(?!//|[:-]).*)", re.A | re.I)
_WITH_LOGIN = re.compile(r"https?://[^/]*@|\w+://[^/]*:[^/]*@", re.I)
_PORTS = {"http": 80, "https": 443, "ssh": 22, "git": 9418}
_NOT_IN_A_PATH = re.compile(r"[\x00-\x1f\x7f?#\\;%/]|^\.\.?$")
_NOT_IN_A_REF = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|^[-+]|(^|/)(\.|/|$)|\.lock(/|$)|\.$|^@$")
COMMIT = re.compile(r"[0-9a-f]{40}")


class Address(NamedTuple):
    scheme: str
    user: str
    host: str
    port: int
    path: tuple[str, ...]

    def covers(self, other: "Address") -> bool:
        """As a prefix, which ends at a slash."""
        if (self.scheme, self.host, self.port) != (other.scheme, other.host, other.port):
            return False
        is_same = "/".join(self.path).removesuffix(".git") == "/".join(other.path).removesuffix(".git")
        return self.user in ("", other.user) and (is_same or other.path[: len(self.path)] == self.path)


def parse(url: str) -> Address:
    if _WITH_LOGIN.match(url):  # it is not quoted
        raise InvalidArgument(
            "BAD_GIT_URL",
            "The git address holds a user or a token. Leave that out: token_env in [git.NAME] gives it.",
        )
    if url.startswith("file:///") and _is_plain(url[7:]):
        return Address("file", "", "", 0, _parts(os.path.realpath(unquote(url[7:]))))
    found = _URL.fullmatch(url) or _SHORT_SSH.fullmatch(url)
    if not (found and _is_plain(found["path"])):
        raise InvalidArgument(
            "BAD_GIT_URL",
            f"{url[:200]!r} is not a git address. Write https://HOST/PATH, USER@HOST:PATH, "
            "ssh://USER@HOST/PATH or file:///PATH, with no `..` and no query.",
        )
    fields = found.groupdict()
    scheme = fields.get("scheme", "ssh").lower()
    port = int(fields.get("port") or _PORTS[scheme])
    return Address(
        scheme, fields["user"] or "", fields["host"].lower(), port, _parts(unquote(fields["path"]))
    )


def of_submodule(url: str, parent: str) -> str:
    """A relative address starts at its parent's, as if that were a folder."""
    if not url.startswith(("./", "../")):
        return url
    start = re.match(r"\w+://[^/]*/?|[^:]*:/?", parent)
    assert start
    parts = list(_parts(parent[start.end() :]))
    for part in _parts(url):
        if part == ".." and parts:
            parts.pop()
        elif part != ".":
            parts.append(part)
    return start[0] + "/".join(parts)


def check_ref(name: str, field: str) -> None:
    if len(name) > 250 or _NOT_IN_A_REF.search(name):
        raise InvalidArgument(
            "BAD_REF", f"{field} {name[:250]!r} is not a name that git allows. Use one such as `fix/login`."
        )


def _parts(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split("/")))


def _is_plain(path: str) -> bool:
    return len(path) < 2000 and not any(_NOT_IN_A_PATH.search(unquote(part)) for part in _parts(path))
