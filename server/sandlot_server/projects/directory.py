"""The projects and their keys. Each server has all in memory, and looks for changes each second."""

import hashlib
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress

import anyio
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, NotFound, SandlotError, Unavailable
from sandlot_server.scoping import DEFAULT, project_of
from sandlot_server.store.contract import Records

KEY_PREFIX = "slk_"
_PROJECT, _KEY, _USE, _AUDIT, _VERSION = "project", "key", "key use", "audit", "directory"  # kinds of record
_POLL_SECONDS = 1
_TRUSTED_SECONDS = 4  # without word from the store, in which a key may have been revoked
_RELOAD_SECONDS = 60  # in case a server died between a change and telling of it
_USE_SECONDS = 60

logger = logging.getLogger(__name__)


class Directory:
    def __init__(self, records: Records, configured: Mapping[str, pb.Project], *, is_shared: bool) -> None:
        self.projects: Mapping[str, pb.Project] = {}
        self.keys: Mapping[str, pb.Key] = {}  # by the digest of the secret
        self.on_change: list[Callable[[], None]] = []  # also called while the store is out of reach
        self.writing = anyio.Lock()
        self._records, self._configured, self._is_shared = records, configured, is_shared
        self._version: bytes | None = None
        self._loaded_time = self._checked_time = -float(_RELOAD_SECONDS)
        self._loading = anyio.Lock()
        self._used: dict[str, int] = {}  # by digest: the latest use that is, or is about to be, stored
        self._unsaved: dict[str, int] = {}

    def get(self, project_id: str) -> pb.Project:
        if (project := self.projects.get(project_id)) is None:
            raise no_such_project(project_id)
        return project

    def of(self, scoped_id: str) -> pb.Project:
        return self.get(project_of(scoped_id))

    def require_current(self) -> None:
        if self._is_shared and anyio.current_time() > self._checked_time + _TRUSTED_SECONDS:
            raise Unavailable("STORE_UNAVAILABLE", "Keys cannot be checked without the database. Try again.")

    def note_use(self, digest: str) -> None:
        if (now := int(time.time())) >= self._used.get(digest, 0) + _USE_SECONDS:
            self._used[digest] = self._unsaved[digest] = now

    async def last_use(self, digest: str) -> int:
        """In seconds; 0 if never."""
        stored = await self._records.get_record(_USE, digest)
        return max(int(stored or 0), self._used.get(digest, 0))

    async def refresh(self) -> None:
        """Call it before concluding that something does not exist."""
        asked = anyio.current_time()
        async with self._loading:
            if self._checked_time > asked:
                return
            began, version = anyio.current_time(), await self._records.get_record(_VERSION, "version")
            if version != self._version or not self.projects or began > self._loaded_time + _RELOAD_SECONDS:
                stored = {key: pb.Project.FromString(data) async for key, data in self._all(_PROJECT)}
                keys = {digest: pb.Key.FromString(data) async for digest, data in self._all(_KEY)}
                self.projects, self.keys = (
                    {DEFAULT: pb.Project(id=DEFAULT), **stored, **self._configured},
                    keys,
                )
                self._version, self._loaded_time, self._checked_time = version, began, began
                self._tell()
            self._checked_time = began

    async def keep_current(self) -> None:
        while True:
            await anyio.sleep(_POLL_SECONDS)
            with suppress(SandlotError), anyio.move_on_after(_TRUSTED_SECONDS - _POLL_SECONDS):
                if self._is_shared:
                    await self.refresh()
                await self.save_uses()
            if self._is_shared and anyio.current_time() > self._checked_time + _TRUSTED_SECONDS:
                self._tell()

    async def save_uses(self) -> None:
        while self._unsaved:
            digest, seconds = self._unsaved.popitem()
            await self._records.put_record(_USE, digest, str(seconds).encode())

    async def put_project(self, project: pb.Project, actor: str, action: str) -> None:
        self.require_changeable(project.id)
        await self._change(
            _PROJECT, project.id, project, pb.AuditEntry(actor=actor, action=action, project=project.id)
        )

    async def delete_project(self, project_id: str, actor: str) -> None:
        for digest in [digest for digest, key in self.keys.items() if key.project == project_id]:
            await self.delete_key(digest, actor)
        entry = pb.AuditEntry(actor=actor, action="DeleteProject", project=project_id)
        await self._change(_PROJECT, project_id, None, entry)

    async def add_key(self, key: pb.Key) -> str:
        """Returns its secret."""
        secret = KEY_PREFIX + secrets.token_urlsafe(32)
        entry = pb.AuditEntry(actor=key.created_by, action="CreateKey", project=key.project, key_id=key.id)
        await self._change(_KEY, digest_of(secret), key, entry)
        return secret

    async def delete_key(self, digest: str, actor: str) -> None:
        key = self.keys[digest]
        await self._change(
            _KEY,
            digest,
            None,
            pb.AuditEntry(actor=actor, action="DeleteKey", project=key.project, key_id=key.id),
        )
        await self._records.delete_record(_USE, digest)

    async def audit(
        self, project_id: str | None, after: str
    ) -> AsyncGenerator[tuple[str, pb.AuditEntry], None]:
        async for key, data in self._all(_AUDIT, after):
            if project_id in (None, (entry := pb.AuditEntry.FromString(data)).project):
                yield key, entry

    def require_changeable(self, project_id: str) -> None:
        if project_id in self._configured:
            raise FailedPrecondition(
                "FROM_CONFIG", f"The project {project_id!r} is in the config file. Change it there."
            )

    async def _change(self, kind: str, key: str, value: Message | None, entry: pb.AuditEntry) -> None:
        """It is logged first, so that no crash leaves a change without its entry."""
        entry.time.FromNanoseconds(now := time.time_ns())
        entry.value_json = MessageToJson(value, indent=None) if value else ""
        await self._records.put_record(_AUDIT, f"{now:020}", entry.SerializeToString())
        logger.info(entry.action, extra={"actor": entry.actor, "project": entry.project, "key": entry.key_id})
        if value:
            await self._records.put_record(kind, key, value.SerializeToString())
        else:
            await self._records.delete_record(kind, key)
        await self._records.put_record(_VERSION, "version", secrets.token_bytes(8))
        await self.refresh()

    async def _all(self, kind: str, after: str = "") -> AsyncGenerator[tuple[str, bytes], None]:
        while page := await self._records.list_records(kind, after):
            for after, value in page:
                yield after, value

    def _tell(self) -> None:
        for tell in self.on_change:
            tell()


def digest_of(secret: str) -> str:
    """A secret is random and long, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def no_such_project(project_id: str) -> NotFound:
    return NotFound(
        "PROJECT_NOT_FOUND", f"There is no project {project_id[:100]!r}. Check the list of projects."
    )
