"""Makes an edit's request show what would really be lost. Agents often state only what they write."""

import posixpath
from contextlib import aclosing
from typing import Any, cast

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.mapping import change_from_texts
from sandlot_server.errors import NotFound, SandlotError
from sandlot_server.policy.uses import arguments_of
from sandlot_server.sandboxes.contract import Command, Sandbox
from sandlot_server.sandboxes.one_shot import run_command
from sandlot_server.scoping import folder_name

_MAX_FILE_BYTES = 1 << 20
_READ_SECONDS = 10
_READ = f'[ -f "$0" ] && head -c {_MAX_FILE_BYTES + 1} "$0"'

Change = pb.FileChange


async def true_changes(session: pb.Session, sandbox: Sandbox, call: pb.ToolCall) -> list[Change]:
    """The call's changes, measured against the files as they are now."""
    arguments = arguments_of(call)
    stated = list(call.file_changes)
    if not stated and len(call.paths) == 1 and isinstance(content := arguments.get("content"), str):
        stated = [change_from_texts(call.paths[0], None, content, session.cwd)]
    changes = []
    for change in stated:
        before = await _content(session, sandbox, change.path)
        if before is None:
            changes.append(change)
            continue
        if change.old_path:  # it is moved over another file
            changes += [await _measured(change.path, before, None, session.cwd), change]
        elif change.kind == Change.DELETED:
            changes.append(await _measured(change.path, before, None, session.cwd))
        elif (after := _text_after(change, before, arguments if len(stated) == 1 else {})) is not None:
            changes.append(await _measured(change.path, before, after, session.cwd))
        else:
            changes.append(change)
    return changes


def _text_after(change: Change, before: bytes, arguments: dict[str, Any]) -> str | None:
    """None if the agent's own diff is all that is known."""
    if isinstance(content := arguments.get("content"), str):
        return content
    old = arguments.get("old_string", arguments.get("old_str"))
    new = arguments.get("new_string", arguments.get("new_str"))
    if old and isinstance(old, str) and isinstance(new, str):
        text = before.decode(errors="replace")
        # An edit whose text is there several times replaces them all, or fails.
        return text.replace(old, new) if old in text and len(before) <= _MAX_FILE_BYTES else None
    if change.kind != Change.ADDED:
        return None
    lines = change.diff.split("\n")[3:]
    added = "".join(f"{line[1:]}\n" for line in lines if line.startswith("+"))
    return added[:-1] if any(line.startswith("\\") for line in lines) else added


async def _measured(path: str, before: bytes, after: str | None, cwd: str) -> Change:
    kind = Change.DELETED if after is None else Change.MODIFIED
    if b"\0" in before:
        return Change(path=path, kind=kind, omission=Change.BINARY)
    if len(before) > _MAX_FILE_BYTES:
        return Change(path=path, kind=kind, omission=Change.TOO_LARGE)
    text = before.decode(errors="replace")
    return await anyio.to_thread.run_sync(change_from_texts, path, text, after, cwd, abandon_on_cancel=True)


async def _content(session: pb.Session, sandbox: Sandbox, path: str) -> bytes | None:
    """Its start, if it is large. None if it is no file that the agent could read."""
    data = bytearray()
    try:
        async with aclosing(cast(Any, sandbox.files.read(path))) as pieces:
            async for piece in pieces:
                data += piece
                if len(data) > _MAX_FILE_BYTES:
                    break
        return bytes(data)
    except NotFound:
        return None
    except SandlotError:
        # It is outside the workspace. A command reads it, and so sees no more than the agent does.
        command = Command(
            ["sh", "-c", _READ, posixpath.join(session.cwd, path)], {}, session_id=folder_name(session)
        )
        result = await run_command(
            sandbox, command, seconds=_READ_SECONDS, max_output_bytes=2 * _MAX_FILE_BYTES
        )
        return None if result.exit_code else result.stdout.encode()
