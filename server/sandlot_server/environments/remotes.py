"""Which repositories may be reached, and how git gets the credentials: never by an argument or an address."""

import base64
import os
import pwd
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sandlot_server.config.messages import mistake
from sandlot_server.config.schema import GitConfig
from sandlot_server.environments import addresses
from sandlot_server.errors import InvalidArgument, PermissionDenied
from sandlot_server.sandboxes.host import inherited_variables
from sandlot_server.sandboxes.local import git_config

_SETTINGS = {
    "http.followRedirects": "false",  # each is checked like any other address
    "http.lowSpeedLimit": "1",
    "http.lowSpeedTime": "300",
    "core.hooksPath": os.devnull,
    "gc.autoDetach": "false",
    "fetch.unpackLimit": "1",
}
_SSH = "ssh -o BatchMode=yes -o StrictHostKeyChecking=yes -o ConnectTimeout=30 -o ServerAliveInterval=60"
_NOT_THE_USERS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "LC_ALL")


@dataclass(frozen=True)
class Remote:
    name: str  # of its table
    url: str
    env: Mapping[str, str]  # for git
    push_branches: Collection[str]

    def check_branch(self, branch: str) -> None:
        addresses.check_ref(branch, "branch")
        if not any(fnmatchcase(branch, pattern) for pattern in self.push_branches):
            raise PermissionDenied(
                "BRANCH_NOT_ALLOWED",
                f"Only these branches may be pushed: {', '.join(self.push_branches) or 'none'}. Use one in "
                f"place of {branch!r}, or add it to push_branches of a [git.NAME] in the config file.",
            )


class Remotes:
    def __init__(
        self, tables: Mapping[str, GitConfig], environ: Mapping[str, str], path: Path, own: str = ""
    ) -> None:
        """`own` makes it work for one person, with that person's git. It is the repository given, or `-`."""
        self.tables = dict(tables)
        self._environ = environ
        self._is_personal = bool(own)
        self._prefixes: dict[str, addresses.Address] = {}
        for name, table in tables.items():
            try:
                self._prefixes[name] = prefix = addresses.parse(table.url_prefix)
            except InvalidArgument as error:
                raise mistake(path, f"git.{name}.url_prefix", error.message) from None
            if cause := _fault(table, prefix.scheme, environ):
                raise mistake(path, f"git.{name}", cause)
        if own not in ("", "-") and not any(
            prefix.covers(addresses.parse(own)) for prefix in self._prefixes.values()
        ):
            self.tables[""], self._prefixes[""] = GitConfig(own), addresses.parse(own)

    def find(self, url: str, allowed: Collection[str] | None) -> Remote:
        """By the longest prefix that covers it, among the tables that are `allowed`; None allows all."""
        address = addresses.parse(url)
        covering = [name for name, prefix in self._prefixes.items() if prefix.covers(address)]
        if covering and allowed is not None and not (covering := [it for it in covering if it in allowed]):
            raise PermissionDenied(
                "REPOSITORY_NOT_ALLOWED",
                f"The project may not use {url[:300]}. Ask the operator to add it to `git`.",
            )
        if not covering:
            raise PermissionDenied(
                "REPOSITORY_NOT_ALLOWED",
                f"No [git.NAME] table covers {url[:300]}. Add one with its url_prefix to the server's "
                "config file.",
            )
        name = max(covering, key=lambda each: len(self._prefixes[each].path))
        table = self.tables[name]
        return Remote(name, url, self._variables(table, address.scheme), table.push_branches)

    def _variables(self, table: GitConfig, scheme: str) -> dict[str, str]:
        environ, settings = self._environ, dict(_SETTINGS)
        home = Path(environ.get("HOME", "/"))
        if self._is_personal and not (table.token_env or table.ssh_key_file):
            env = {
                "GIT_CONFIG_NOSYSTEM": "0",
                **{k: v for k, v in environ.items() if k not in _NOT_THE_USERS},
            }
            has_ssh = {"GIT_SSH", "GIT_SSH_COMMAND"} & env.keys()
            if scheme == "ssh" and not (
                has_ssh or "core.sshcommand" in dict(git_config.of_the_user(env, home))
            ):
                env["GIT_SSH_COMMAND"] = f"{_SSH} {shlex.join(_ssh_files_in(home))}"
        else:
            env = inherited_variables(environ) | {k: v for k, v in environ.items() if k == "GIT_SSL_CAINFO"}
            hosts = table.known_hosts_file or home / ".ssh/known_hosts"
            options = ["-F", os.devnull, "-o", f'UserKnownHostsFile="{hosts}"', "-o", "IdentityAgent=none"]
            options += ["-o", "IdentitiesOnly=yes", "-i", str(table.ssh_key_file or os.devnull)]
            env["GIT_SSH_COMMAND"] = f"{_SSH} {shlex.join(options)}"
            if table.token_env:
                settings["http.extraHeader"] = f"Authorization: Basic {_login(table, environ)}"
        first = int(env.get("GIT_CONFIG_COUNT") or 0)
        for number, (key, value) in enumerate(settings.items(), first):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return env | {"GIT_CONFIG_COUNT": str(first + len(settings)), "GIT_TERMINAL_PROMPT": "0"}


def tokens(tables: Mapping[str, GitConfig], environ: Mapping[str, str]) -> list[str]:
    """To be masked."""
    set_up = [table for table in tables.values() if environ.get(table.token_env)]
    return [form for table in set_up for form in (environ[table.token_env].strip(), _login(table, environ))]


def _login(table: GitConfig, environ: Mapping[str, str]) -> str:
    return base64.b64encode(f"{table.username}:{environ[table.token_env].strip()}".encode()).decode()


def _fault(table: GitConfig, scheme: str, environ: Mapping[str, str]) -> str:
    if table.token_env and not scheme.startswith("http"):
        return "token_env is for an https:// address. Remove it."
    if table.token_env and not environ.get(table.token_env, "").strip():
        return "the variable that token_env names is not set. Set it for the server."
    if (table.ssh_key_file or table.known_hosts_file) and scheme != "ssh":
        return "ssh_key_file and known_hosts_file are for an SSH address. Remove them."
    missing = [file for file in (table.ssh_key_file, table.known_hosts_file) if file and not file.is_file()]
    return f"{missing[0]} is not a file. Check the path." if missing else ""


def _ssh_files_in(home: Path) -> list[str]:
    """ssh finds the home folder in the user database, whatever HOME says."""
    if any(Path(user.pw_dir) == home for user in pwd.getpwall() if user.pw_uid == os.getuid()):
        return []
    config, keys = home / ".ssh/config", [key for key in home.glob(".ssh/id_*") if not key.suffix]
    options = ["-F", str(config) if config.exists() else os.devnull]
    options += ["-o", f'UserKnownHostsFile="{home}/.ssh/known_hosts"']
    return options + [word for key in keys or [Path(os.devnull)] for word in ("-i", str(key))]
