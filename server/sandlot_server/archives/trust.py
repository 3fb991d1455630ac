"""Takes out of a stranger's archive all that could run code or widen the agent's rights."""

import re
import sqlite3
from collections.abc import Callable
from pathlib import PurePosixPath

from sandlot import v1 as pb
from sandlot_server.archives.format import damaged
from sandlot_server.errors import InvalidArgument
from sandlot_server.masking import database
from sandlot_server.sessions.driver.agent import snapshots
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.truncation import content_id
from sandlot_server.sessions.machine import notes

# Any other field is left out, so one that is added later is safe until it is listed here.
_HARMLESS = {
    *("id", "agent", "model", "endpoint", "effort", "own_choice", "system_prompt", "mode", "budget"),
    *("labels", "include_raw", "inherited_policies", "permission_policy"),
    *("cwd", "sandbox", "sandbox_id", "secret_names"),  # these come from the request
    *("state", "error", "last_sequence", "usage", "create_time", "update_time", "forked_from"),
    *("checkpoints_off", "last_stop_reason", "started_warm"),
}


def vet_settings(session: pb.Session) -> list[str]:
    """Returns the names of the fields that it cleared or changed. A policy keeps what it denies or asks."""
    left_out = [field.name for field, _ in session.ListFields() if field.name not in _HARMLESS]
    for name in left_out:
        session.ClearField(name)  # type: ignore[arg-type]
    policy, allow = session.permission_policy, pb.PermissionPolicy.ALLOW
    if allow in (policy.default_action, *(rule.action for rule in policy.rules)):
        left_out.append("permission_policy")
        for rule in [rule for rule in policy.rules if rule.action == allow]:
            policy.rules.remove(rule)
        if policy.default_action == allow:
            policy.default_action = pb.PermissionPolicy.ASK
    return left_out


class MemoryVetter:
    """A snapshot becomes files in the agent's HOME, where its settings and hooks are too."""

    def __init__(self, services: Services, read_content: Callable[[str], bytes]) -> None:
        self.left_out: list[str] = []
        self._services = services
        self._read_content = read_content

    def vet_conversation(self, conversation: notes.Conversation) -> None:
        """In place of an id, an agent may take an option, or a path or an address to load."""
        if re.match(r"\s*(-|\S*/)", conversation.resume_token):
            conversation.resume_token = ""
            self.left_out.append("the agent's conversation id")

    def vet_snapshot(self, snapshot: notes.Snapshot) -> dict[str, bytes]:
        """Returns the new content that it now refers to."""
        self.vet_conversation(snapshot.conversation)
        try:
            adapter = self._services.catalog.get(snapshot.agent)
        except InvalidArgument:  # this server does not have that earlier agent
            snapshot.files.clear()
            return {}
        for path in list(snapshot.files):
            if path != str(PurePosixPath(path)) or not any(
                map(PurePosixPath(path).is_relative_to, adapter.state_paths)
            ):
                del snapshot.files[path]
                self.left_out.append(f"home/{path}")
        contents: dict[str, bytes] = {}
        for path, statements in adapter.state_rights.items():
            wal = self._file(snapshot.files.pop(f"{path}-wal", []))
            if path in snapshot.files:
                chunks = snapshots.to_chunks(
                    self._disarmed(path, self._file(snapshot.files[path]), wal, list(statements))
                )
                snapshot.files[path] = list(map(content_id, chunks))
                contents.update(zip(snapshot.files[path], chunks, strict=True))
        return contents

    def _file(self, chunk_ids: list[str]) -> bytes:
        if len(chunk_ids) * snapshots.CHUNK_BYTES > snapshots.MAX_STATE_BYTES:
            raise damaged("the agent's memory is too large")
        return b"".join(snapshots.from_chunk(self._read_content(each)) for each in chunk_ids)

    def _disarmed(self, path: str, data: bytes, wal: bytes, statements: list[str]) -> bytes:
        def disarm(db: sqlite3.Connection) -> None:
            # These could put the rights back.
            code = db.execute(
                "SELECT type, name FROM sqlite_master WHERE type IN ('trigger', 'view')"
            ).fetchall()
            for kind, name in code:
                db.execute(f"DROP {kind} IF EXISTS {database.quoted(name)}")
            for statement in statements:
                try:
                    db.execute(statement)
                except sqlite3.OperationalError as error:
                    if "no such" not in str(error):  # another version of the agent has other tables
                        raise
            if code or db.total_changes:
                self.left_out.append(f"rights in home/{path}")

        try:
            return database.edited(data, wal, disarm, self._services.scratch)
        except sqlite3.Error as error:
            raise damaged(f"{path} cannot be read ({str(error)[:200]})") from None
