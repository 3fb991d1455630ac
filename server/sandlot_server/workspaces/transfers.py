"""Files as the API shows them, and uploads that must arrive whole."""

from collections.abc import AsyncIterable, AsyncIterator

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument
from sandlot_server.sandboxes.contract import FileInfo

_MAX_NANOSECONDS = 253_402_300_799 * 10**9  # the end of the year 9999, and of what a Timestamp holds


def describe(info: FileInfo) -> pb.File:
    file = pb.File(
        path=as_text(info.path),
        kind=pb.File.Kind.Value(info.kind.upper()),
        size_bytes=info.size,
        mode=info.mode,
        link_target=as_text(info.link_target),
    )
    file.modify_time.FromNanoseconds(min(max(info.modified_ns, 0), _MAX_NANOSECONDS))
    return file


def as_text(name: str) -> str:
    """A name need not be UTF-8, but a message's text must."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


async def whole(pieces: AsyncIterable[pb.WriteFileRequest], size: int | None) -> AsyncIterator[bytes]:
    """The upload's bytes. Fails before it ends, unless they are as many as was declared."""
    received = 0
    async for piece in pieces:
        size = piece.size_bytes if piece.HasField("size_bytes") else size
        received += len(piece.content.data)
        if size is not None and received > size:
            break
        yield piece.content.data
    if size is None:
        raise InvalidArgument("MISSING_SIZE", "Nothing was written. Give the file's size in size_bytes.")
    if received != size:
        raise InvalidArgument(
            "WRONG_SIZE",
            f"Nothing was written: size_bytes is {size}, and {received} bytes came. Send the file again.",
        )
