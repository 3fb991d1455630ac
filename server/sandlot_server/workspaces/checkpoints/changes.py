"""The difference between two checkpoints, as FileChange messages."""

import re
import tempfile

from sandlot import v1 as pb
from sandlot_server.agents.mapping import change_from_hunks
from sandlot_server.workspaces.checkpoints.git import Git, fields

MAX_DIFFS_BYTES = 8 << 20
_COMPARE = ("-c", "core.bigFileThreshold=1m", "diff-tree", "-r", "--find-renames")
_KINDS = {b"A": pb.FileChange.ADDED, b"D": pb.FileChange.DELETED}


def file_changes(git: Git, before: str, after: str) -> list[pb.FileChange]:
    entries = iter(fields(git.run(*_COMPARE, "-z", "--name-status", before, after)))
    with tempfile.NamedTemporaryFile(dir=git.folder) as file:
        git.run(*_COMPARE, "--patch", f"--output={file.name}", before, after)
        patch = file.read(MAX_DIFFS_BYTES + 1)
    sections = re.split(rb"(?m)^diff --git ", patch)[1:]
    hunks = map(_hunks, sections[:-1] if len(patch) > MAX_DIFFS_BYTES else sections)
    changes = []
    for status in entries:
        old_path = next(entries).decode(errors="replace") if status.startswith(b"R") else ""
        path, kind = next(entries).decode(errors="replace"), _KINDS.get(status, pb.FileChange.MODIFIED)
        # git shows a file that became a link, or the reverse, as one removed and one added.
        text = next(hunks, "") + (next(hunks, "") if status == b"T" else "")
        change = change_from_hunks(path, kind, text, "/")
        changes.append(pb.FileChange(path=path, kind=kind, old_path=old_path, diff=text and change.diff))
    return changes


def _hunks(section: bytes) -> str:
    _, found, rest = section.partition(b"\n@@ ")
    return (found[1:] + rest).decode(errors="replace")
