# Generated from ../_async/sandbox.py by `make generate`: do not edit.
"""The calls about one sandbox: its commands, processes and files."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO

from sandlot import _fields, _inputs, _transfer
from sandlot import v1 as pb
from sandlot._sync import runtime
from sandlot._sync.calls import Calls
from sandlot._sync.process import Process
from sandlot._target import StrPath
from sandlot._transfer import OnProgress


class Sandbox:
    """A handle on a sandbox. Its paths are relative to its workspace. `info` is what it last heard of it."""

    def __init__(self, calls: Calls, info: pb.Sandbox) -> None:
        self._calls = calls
        self._stub = calls.sandboxes
        self.id = info.id
        self.info = info

    def __repr__(self) -> str:
        return f"<sandlot sandbox {self.id} ({self.info.provider})>"

    def refresh(self) -> pb.Sandbox:
        self.info = self._calls.unary(self._stub.GetSandbox, pb.GetSandboxRequest(sandbox_id=self.id))
        return self.info

    def suspend(self, *, force: bool = False) -> pb.Sandbox:
        """Suspends its sessions and ends its processes. With `force`, also if that cancels a turn."""
        request = pb.SuspendSandboxRequest(sandbox_id=self.id, force=force)
        self.info = self._calls.unary(self._stub.SuspendSandbox, request)
        return self.info

    def delete(self, *, force: bool = False) -> None:
        """With `force`, the sessions that use it are deleted too."""
        request = pb.DeleteSandboxRequest(sandbox_id=self.id, force=force)
        self._calls.delete(self._stub.DeleteSandbox, request)

    def exec(
        self,
        command: str,
        *,
        timeout: float | timedelta = 60,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
    ) -> pb.ExecResponse:
        """Runs a shell line to its end. It is never retried, and a failure is returned, not raised."""
        request = pb.ExecRequest(sandbox_id=self.id, command=command, cwd=cwd, env=env)
        request.timeout.FromTimedelta(_fields.duration(timeout, "timeout"))
        self.refresh()
        return self._calls.once(self._stub.Exec, request)

    def start(
        self,
        command: str | Sequence[str] = "",
        *,
        id: str | None = None,
        cwd: str = "",
        env: Mapping[str, str] | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        """Starts a shell line or a list of arguments. `terminal` is rows and columns; alone, a shell."""
        process = pb.Process(id=id or _inputs.new_id(), cwd=cwd, env=env)
        if isinstance(command, str):
            process.command = command
        else:
            process.argv.extend(command)
        if terminal:
            process.terminal.rows, process.terminal.columns = terminal
        request = pb.StartProcessRequest(sandbox_id=self.id, process=process)
        return Process(self._calls, self._calls.unary(self._stub.StartProcess, request))

    def process(self, process_id: str) -> Process:
        request = pb.GetProcessRequest(sandbox_id=self.id, process_id=process_id)
        return Process(self._calls, self._calls.unary(self._stub.GetProcess, request))

    def processes(self) -> Iterator[pb.Process]:
        request = pb.ListProcessesRequest(sandbox_id=self.id)
        for page in self._calls.pages(self._stub.ListProcesses, request):
            yield from page.processes

    def stat(self, path: str) -> pb.File:
        return self._calls.unary(self._stub.StatFile, pb.StatFileRequest(sandbox_id=self.id, path=path))

    def files(self, path: str = "", *, recursive: bool = False) -> Iterator[pb.File]:
        request = pb.ListFilesRequest(sandbox_id=self.id, path=path, recursive=recursive, page_size=1000)
        for page in self._calls.pages(self._stub.ListFiles, request):
            yield from page.files

    def read(self, path: str) -> bytes:
        self.download(path, buffer := io.BytesIO())
        return buffer.getvalue()

    def write(self, path: str, data: bytes | str, *, mode: int | None = None) -> pb.File:
        """Replaces the file whole, making its folders if need be."""
        return self._write(path, io.BytesIO(data.encode() if isinstance(data, str) else data), mode, None)

    def mkdir(self, path: str) -> pb.File:
        request = pb.MakeDirectoryRequest(sandbox_id=self.id, path=path)
        return self._calls.unary(self._stub.MakeDirectory, request)

    def move(self, path: str, new_path: str, *, overwrite: bool = False) -> pb.File:
        request = pb.MoveFileRequest(sandbox_id=self.id, path=path, new_path=new_path, overwrite=overwrite)
        self.refresh()
        return self._calls.once(self._stub.MoveFile, request)

    def remove(self, path: str, *, recursive: bool = False) -> None:
        request = pb.DeleteFileRequest(sandbox_id=self.id, path=path, recursive=recursive)
        self._calls.delete(self._stub.DeleteFile, request)

    def upload(
        self, source: StrPath | IO[bytes], path: str, *, on_progress: OnProgress | None = None
    ) -> None:
        """Copies a file or a stream to `path`, or what a folder holds into the folder `path`."""
        with tempfile.TemporaryFile() as spool:  # a retry starts from the beginning
            if not isinstance(source, str | os.PathLike):
                runtime.blocking(lambda: shutil.copyfileobj(source, spool))
                self._write(path, spool, None, on_progress)
            elif (local := Path(source).expanduser()).is_dir():
                runtime.blocking(_transfer.pack, local, spool)
                self._upload_archive(path, spool, on_progress)
            else:
                with local.open("rb") as file:
                    if file.seekable():
                        self._write(path, file, local.stat().st_mode & 0o777, on_progress)
                    else:
                        self.upload(file, path, on_progress=on_progress)

    def download(
        self, path: str, destination: StrPath | IO[bytes], *, on_progress: OnProgress | None = None
    ) -> None:
        """Copies a file, or what a folder holds into a folder. A download that fails writes nothing."""
        info = self.stat(path)
        size = info.size_bytes if info.kind == pb.File.FILE else None
        read = pb.ReadFileRequest(sandbox_id=self.id, path=path)

        def report(done: int) -> None:
            if on_progress:
                on_progress(done, size)

        with tempfile.TemporaryFile() as spool:
            if not isinstance(destination, str | os.PathLike):
                self._calls.download(self._stub.ReadFile, read, spool, report)
                spool.seek(0)
                runtime.blocking(lambda: shutil.copyfileobj(spool, destination))
            elif info.kind == pb.File.DIRECTORY:
                request = pb.DownloadArchiveRequest(sandbox_id=self.id, path=path)
                self._calls.download(self._stub.DownloadArchive, request, spool, report)
                runtime.blocking(_transfer.unpack, spool, Path(destination).expanduser())
            else:
                self._calls.download(self._stub.ReadFile, read, spool, report)
                mode = info.mode if info.kind == pb.File.FILE else 0o666
                runtime.blocking(_transfer.save, spool, Path(destination).expanduser(), mode)

    def _write(self, path: str, file: IO[bytes], mode: int | None, on_progress: OnProgress | None) -> pb.File:
        def requests() -> Iterator[pb.WriteFileRequest]:
            for data, size in _transfer.pieces(file, on_progress):
                request = pb.WriteFileRequest(sandbox_id=self.id, path=path, size_bytes=size, mode=mode)
                request.content.data = data
                yield request

        return self._calls.retrying(lambda: self._stub.WriteFile(requests(), metadata=self._calls.metadata))

    def _upload_archive(self, path: str, file: IO[bytes], on_progress: OnProgress | None) -> None:
        def requests() -> Iterator[pb.UploadArchiveRequest]:
            for data, _ in _transfer.pieces(file, on_progress):
                request = pb.UploadArchiveRequest(sandbox_id=self.id, path=path)
                request.archive.data = data
                yield request

        self._calls.retrying(lambda: self._stub.UploadArchive(requests(), metadata=self._calls.metadata))
