"""The environments that callers have stored, and those of the config file."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.config.messages import mistake, read_message
from sandlot_server.environments import addresses
from sandlot_server.environments.remotes import Remotes
from sandlot_server.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    SandlotError,
)
from sandlot_server.masking.vault import Vault
from sandlot_server.projects import limits
from sandlot_server.projects.directory import Directory
from sandlot_server.sandboxes.hosts import HostPattern
from sandlot_server.scoping import DEFAULT, ID, SCOPED_ID, project_of, scoped
from sandlot_server.settings import updates, validation
from sandlot_server.store.contract import Records, records_of

_KIND = "environment"
_DEFAULT_SECONDS, _MAX_SECONDS = 1800, 86_400
_MAX_SCRIPT_BYTES = 100_000  # it is one argument
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class _Stored(msgspec.Struct):
    environment: bytes
    sealed_secrets: bytes


class Library:
    """What it returns has the secrets. `shown` takes them out."""

    def __init__(
        self,
        records: Records,
        vault: Vault,
        remotes: Remotes,
        directory: Directory,
        configured: Mapping[str, pb.Environment],
    ) -> None:
        self._records, self._vault, self._remotes, self._configured = records, vault, remotes, configured
        self._directory = directory
        self._writing = anyio.Lock()

    async def get(self, environment_id: str) -> pb.Environment:
        if environment_id in self._configured:
            return copy.copy(self._configured[environment_id])
        environment, sealed = await self._load(environment_id)
        environment.setup_secrets.update(self._vault.unseal_secrets(sealed))
        return environment

    async def shown(self, environment_id: str) -> pb.Environment:
        environment = self._configured.get(environment_id) or (await self._load(environment_id))[0]
        return laid_over(environment, pb.Environment(), ["setup_secrets"])

    async def ids(self, project: str) -> list[str]:
        stored = [key async for key, _ in records_of(self._records, _KIND, project)]
        return sorted({*stored, *(key for key in self._configured if project_of(key) == project)})

    def check_limits(self, environment: pb.Environment) -> None:
        project = self._directory.of(environment.id)
        self._remotes.find(environment.git_url, limits.git_tables(project))
        if environment.setup.strip() or environment.refresh.strip():
            limits.check_network(project, environment.setup_network)

    async def create(self, environment: pb.Environment) -> None:
        validate(environment)
        self.check_limits(environment)
        async with self._writing:
            try:
                existing = await self.get(environment.id)
            except NotFound:
                await self._save(environment)
                return
        if existing != environment:
            raise AlreadyExists(
                "ENVIRONMENT_EXISTS",
                f"The environment {environment.id!r} has other settings. Update it, or use another id.",
            )

    async def update(self, environment_id: str, values: pb.Environment, paths: Sequence[str]) -> None:
        self._require_stored(environment_id)
        async with self._writing:
            if "setup_secrets" in paths:  # which also mends those of a lost key
                updated = await self.shown(environment_id)
            else:
                updated = await self.get(environment_id)
            for path in paths:
                updates.replace(updated, values, path)
            updated = updated if paths else laid_over(updated, values)
            updated.id = environment_id
            validate(updated)
            self.check_limits(updated)
            await self._save(updated)

    async def delete(self, environment_id: str) -> None:
        self._require_stored(environment_id)
        await self._load(environment_id)
        await self._records.delete_record(_KIND, environment_id)

    def _require_stored(self, environment_id: str) -> None:
        if environment_id in self._configured:
            raise FailedPrecondition(
                "FROM_CONFIG", f"The environment {environment_id!r} is in the config file. Change it there."
            )

    async def _load(self, environment_id: str) -> tuple[pb.Environment, bytes]:
        data = (
            await self._records.get_record(_KIND, environment_id)
            if SCOPED_ID.fullmatch(environment_id)
            else None
        )
        if data is None:
            raise NotFound(
                "ENVIRONMENT_NOT_FOUND",
                f"There is no environment {environment_id[:140]!r}. Check the list of environments.",
            )
        stored = msgspec.json.decode(data, type=_Stored)
        return pb.Environment.FromString(stored.environment), stored.sealed_secrets

    async def _save(self, environment: pb.Environment) -> None:
        clear = laid_over(environment, pb.Environment(), ["setup_secrets"]).SerializeToString()
        stored = _Stored(clear, self._vault.seal_secrets(dict(environment.setup_secrets)))
        await self._records.put_record(_KIND, environment.id, msgspec.json.encode(stored))


def read_tables(
    tables: Mapping[str, Any], remotes: Remotes, environ: Mapping[str, str], path: Path
) -> dict[str, pb.Environment]:
    """In a secret, `${NAME}` is a variable of the server. `project` says whose it is."""
    found = {}
    for name, table in tables.items():
        where = f"environments.{name}"
        table = dict(table) if isinstance(table, dict) else table
        project = table.pop("project", DEFAULT) if isinstance(table, dict) else DEFAULT
        environment = read_message(table, pb.Environment(), path, where)
        if not (isinstance(project, str) and ID.fullmatch(project)):
            raise mistake(path, f"{where}.project", "expected a project's id.")
        if not ID.fullmatch(name) or environment.id:
            raise mistake(path, where, "its id is its table's name: letters, digits, '-' and '_'.")
        for key, value in environment.setup_secrets.items():
            if unset := [each for each in _VARIABLE.findall(value) if not environ.get(each)]:
                raise mistake(path, f"{where}.setup_secrets.{key}", f"{unset[0]} is not set for the server.")
            environment.setup_secrets[key] = _VARIABLE.sub(lambda variable: environ[variable[1]], value)
        try:
            validate(environment)
            remotes.find(environment.git_url, None)
        except SandlotError as error:
            raise mistake(path, where, error.message) from None
        environment.id, environment.from_config = scoped(project, name), True
        found[environment.id] = environment
    return found


def validate(environment: pb.Environment) -> None:
    """Fills in the defaults too."""
    validation.drop_output_fields(environment)
    if environment.ByteSize() > validation.MAX_SESSION_BYTES:
        raise InvalidArgument("BAD_SETTING", "An environment may take 512 KiB. Shorten its longest setting.")
    environment.git_url = environment.git_url.strip()
    if environment.ref:
        addresses.check_ref(environment.ref, "ref")
    for name in ("setup", "refresh"):
        script = getattr(environment, name).removeprefix("\ufeff").replace("\r\n", "\n")
        if "\0" in script or len(script.encode()) > _MAX_SCRIPT_BYTES:
            cause = f"{name} must have no NUL character, and at most {_MAX_SCRIPT_BYTES} bytes."
            raise InvalidArgument("BAD_SETTING", f"{cause} Let it call a script of the repository.")
        setattr(environment, name, script)
    if not environment.HasField("setup_timeout"):
        environment.setup_timeout.seconds = _DEFAULT_SECONDS
    if not 0 < environment.setup_timeout.ToNanoseconds() <= _MAX_SECONDS * 10**9:
        raise InvalidArgument("BAD_SETTING", "setup_timeout must be more than zero, and at most a day.")
    hosts = environment.setup_allowed_hosts
    environment.setup_network = environment.setup_network or (
        pb.Sandbox.ALLOW_LIST if hosts else pb.Sandbox.OPEN
    )
    if (environment.setup_network == pb.Sandbox.ALLOW_LIST) != bool(hosts):
        raise InvalidArgument(
            "BAD_NETWORK",
            "The setup_network ALLOW_LIST and setup_allowed_hosts go together. Set both or neither.",
        )
    for host in hosts:
        HostPattern.parse(host)
    if environment.sandbox.id or environment.sandbox.workspace:
        raise InvalidArgument(
            "BAD_SETTING", "Each session gets a new sandbox. Leave its id and workspace out."
        )
    secrets = environment.setup_secrets
    validation.check_variables(env=environment.env, setup_secrets=secrets)
    clear = laid_over(environment, pb.Environment(), ["setup_secrets"])
    validation.check_no_secret(clear, secrets.values(), "a secret")
    environment.setup_secret_names[:] = sorted(secrets)
