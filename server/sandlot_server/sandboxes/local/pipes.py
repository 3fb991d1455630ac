"""Byte streams straight on descriptors. Nothing is read ahead, so a slow reader holds the writer back."""

import errno
import os
import select

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream
from anyio.lowlevel import checkpoint

END_OF_FILE_KEY = b"\x04"


class _End:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor

    def fileno(self) -> int:
        if self._descriptor < 0:
            raise anyio.ClosedResourceError
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            anyio.notify_closing(descriptor)
            os.close(descriptor)

    async def aclose(self) -> None:
        self.close()


class PipeReader(_End, ByteReceiveStream):
    _finished = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await checkpoint()
        while True:
            try:
                data = os.read(self.fileno(), max_bytes)
            except BlockingIOError:
                if self._finished:
                    raise anyio.EndOfStream from None
                try:
                    await anyio.wait_readable(self._descriptor)
                except anyio.ClosedResourceError:  # closed, or only finished: the next read tells
                    continue
            except OSError as error:
                if error.errno == errno.EIO:  # how a terminal ends
                    raise anyio.EndOfStream from None
                raise
            else:
                if not data:
                    raise anyio.EndOfStream
                return data

    def finish(self) -> None:
        """Ends the stream after what it holds now, even if a stray process has the other end."""
        self._finished = True
        if self._descriptor >= 0:
            anyio.notify_closing(self._descriptor)


class PipeWriter(_End, ByteSendStream):
    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._turn = anyio.Lock()

    async def send(self, item: bytes) -> None:
        async with self._turn:
            rest = memoryview(item)
            while rest:
                try:
                    rest = rest[os.write(self.fileno(), rest) :]
                except BlockingIOError:
                    await self._wait()
                except OSError as error:
                    raise anyio.BrokenResourceError from error

    async def _wait(self) -> None:
        await anyio.wait_writable(self._descriptor)


class TerminalWriter(PipeWriter):
    async def aclose(self) -> None:
        try:
            await self.send(END_OF_FILE_KEY)
        except (anyio.BrokenResourceError, anyio.ClosedResourceError):
            return

    async def _wait(self) -> None:
        """A full terminal that nobody holds any more is reported as ready for ever."""
        await super()._wait()
        poll = select.poll()
        poll.register(self.fileno(), select.POLLOUT)
        if any(events & select.POLLHUP for _, events in poll.poll(0)):
            raise anyio.BrokenResourceError
