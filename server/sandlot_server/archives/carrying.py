"""The workspace in an archive. Secrets are masked in it, and an import that is given them puts them back."""

import bisect
import mmap
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import PurePosixPath
from typing import IO

import anyio

from sandlot import v1 as pb
from sandlot_server.archives.format import WORKSPACE, Gap, damaged
from sandlot_server.errors import FailedPrecondition, ResourceExhausted
from sandlot_server.masking.masker import Masker
from sandlot_server.sessions.driver.services import Services
from sandlot_server.workspaces import archives, git_vetting

_PIECE_BYTES = 1 << 20


def too_large(services: Services) -> ResourceExhausted:
    return ResourceExhausted(
        "ARCHIVE_TOO_LARGE",
        f"With its workspace, the archive would be over {services.limits.max_archive_bytes} bytes "
        f"(limits.max_archive_bytes) or {archives.MAX_ENTRIES} files. Set without_workspace, and copy the "
        "files that you need by themselves.",
    )


async def pack(services: Services, session: pb.Session, tar: IO[bytes]) -> bool:
    """False if the workspace is gone."""
    try:
        async with (
            services.workspaces.hold(session.sandbox_id) as sandbox,
            aclosing(archives.pack(sandbox.files, ".")) as pieces,
        ):
            async for piece in pieces:
                if tar.tell() + len(piece) > services.limits.max_archive_bytes:
                    raise too_large(services)
                await anyio.to_thread.run_sync(tar.write, piece)
    except FailedPrecondition as error:
        if error.reason not in ("SANDBOX_GONE", "WORKSPACE_GONE"):
            raise
        return False
    return True


def mask(services: Services, tar: IO[bytes], masker: Masker, secrets: Mapping[str, str]) -> list[Gap]:
    """In place, through a mapping, so `tar` must have no buffer."""
    tar.seek(0)
    members = tarfile.TarFile(fileobj=tar).getmembers()
    if len(members) > archives.MAX_ENTRIES:
        raise too_large(services)
    names = {value.encode(): name for name, value in secrets.items()}
    with mmap.mmap(tar.fileno(), 0) as data:
        gaps, distinctive = [], set(masker.distinctive.spans(data))
        for start, end in masker.spans(data):
            member = members[bisect.bisect(members, start, key=lambda each: each.offset) - 1]
            first, last = member.offset_data, member.offset_data + member.size
            is_binary = b"\0" in data[first : min(first + 8000, last)]
            is_text = not is_binary and (
                ".git" not in (path := PurePosixPath(member.name)).parts or path.name == "config"
            )
            if first <= start and end <= last and (is_text or (start, end) in distinctive):
                gaps.append(Gap(_shown(member.name), names.get(data[start:end], ""), start, end - start))
        for gap in gaps:
            data[gap.offset : gap.offset + gap.length] = b"*" * gap.length
    return gaps


async def unpack(
    services: Services,
    session: pb.Session,
    archive: zipfile.ZipFile,
    gaps: Sequence[Gap],
    request: pb.ImportSessionRequest,
) -> list[str]:
    """Into the session's new workspace. Returns what it left out."""
    left_out: list[str] = []

    def extract() -> None:
        with archive.open(WORKSPACE) as member:
            shutil.copyfileobj(member, tar)
        size = tar.tell()
        for gap in gaps:
            if gap.offset + gap.length > size:
                raise damaged("its manifest does not fit its workspace")
            if len(value := request.secrets.get(gap.secret_name, "").encode()) == gap.length:
                tar.seek(gap.offset)
                tar.write(value)
            else:
                left_out.append(f"a secret in workspace/{gap.path}")
        tar.seek(0)

    def vet(files: tarfile.TarFile) -> archives.Changes:
        changes = {} if request.trust_settings else git_vetting.vet(files)
        left_out.extend(f"workspace/{_shown(member.name)}" for member in changes)
        return changes

    with tempfile.TemporaryFile(dir=services.scratch) as tar:
        await anyio.to_thread.run_sync(extract)
        async with services.workspaces.hold(session.sandbox_id) as sandbox:
            limit = services.limits.max_archive_bytes
            await archives.unpack(sandbox.files, ".", pieces_of(tar), services.scratch, limit, vet)
    return left_out


async def pieces_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while piece := await anyio.to_thread.run_sync(file.read, _PIECE_BYTES):
        yield piece


def _shown(name: str) -> str:
    return name.encode(errors="replace").decode()
