"""Drives one sandbox through SandboxService, over gRPC or HTTP."""

from pathlib import Path

from sandlot import v1 as pb
from tests.support.driver import WAIT_SECONDS

STDOUT, STDERR = pb.ProcessOutput.Chunk.STDOUT, pb.ProcessOutput.Chunk.STDERR


def joined(outputs, stream=STDOUT):
    return b"".join(chunk.data for output in outputs for chunk in output.chunks if chunk.stream == stream)


class Box:
    def __init__(self, server, sandbox_id, via="grpc"):
        self._server, self._via = server, via
        self.id = sandbox_id

    @classmethod
    def create(cls, server, via="grpc", **fields):
        box = cls(server, "", via)
        box.id = box.stub.CreateSandbox(pb.CreateSandboxRequest(sandbox=fields)).id
        return box

    @classmethod
    def of(cls, server, session):
        return cls(server, session.get().sandbox_id)

    @property
    def stub(self):
        return self._server.stub if self._via == "grpc" else self._server.http_stub

    @property
    def folder(self):
        return Path(self.call("GetSandbox").workspace)

    @property
    def state(self):
        return pb.Sandbox.State.Name(self.call("GetSandbox").state)

    def call(self, method, deadline=WAIT_SECONDS, **fields):
        request = getattr(pb, f"{method}Request")(sandbox_id=self.id, **fields)
        return getattr(self.stub, method)(request, timeout=deadline)

    def exec(self, command, **fields):
        return self.call("Exec", command=command, **fields)

    def start(self, command="", **fields):
        return self.call("StartProcess", process={"command": command, **fields}).id

    def type(self, process_id, data, **fields):
        return self.call("WriteProcessInput", process_id=process_id, data=data, **fields)

    def finish(self, process_id, **fields):
        """Its output, of which the last has `ended`."""
        return list(self.call("WatchProcessOutput", process_id=process_id, **fields))

    def expect(self, process_id, marker):
        stream, seen = self.call("WatchProcessOutput", process_id=process_id), b""
        try:
            while marker not in seen:
                seen += joined([next(stream)])
        finally:
            stream.cancel()
        return seen

    def write(self, path, data, **fields):
        first = pb.WriteFileRequest(sandbox_id=self.id, path=path, **{"size_bytes": len(data), **fields})
        first.content.data = data
        return self.stub.WriteFile(iter([first]))

    def read(self, path):
        return b"".join(piece.data for piece in self.call("ReadFile", path=path))

    def download(self, path=""):
        return b"".join(piece.data for piece in self.call("DownloadArchive", path=path))

    def upload(self, archive, path=""):
        request = pb.UploadArchiveRequest(sandbox_id=self.id, path=path, archive={"data": archive})
        return self.stub.UploadArchive(iter([request]))
