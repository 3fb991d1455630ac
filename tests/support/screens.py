"""A command on a real pseudo-terminal, read through a terminal emulator, as a person would see it."""

import os
import select
import signal
import subprocess
import sys
import termios
import time

import pyte

from tests.support.driver import WAIT_SECONDS

_CLAIM = f"import fcntl, os, sys; fcntl.ioctl(0, {termios.TIOCSCTTY}, 0); os.execv(sys.argv[1], sys.argv[1:])"


class Window:
    def __init__(self, arguments, env, cwd=None, columns=80, rows=30):
        self.keyboard, self._device = os.openpty()
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""
        termios.tcsetwinsize(self.keyboard, (rows, columns))
        self.process = subprocess.Popen(
            [sys.executable, "-Sc", _CLAIM, sys.executable, "-m", "sandlot_server", *map(str, arguments)],
            env=env | {"TERM": "xterm-256color", "LANG": "C.UTF-8"},
            cwd=cwd,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._device),
        )

    @property
    def text(self):
        """The scrollback, and then the screen."""
        above = (
            "".join(line[x].data for x in range(self.screen.columns)) for line in self.screen.history.top
        )
        return "\n".join(line.rstrip() for line in [*above, *self.screen.display]).rstrip()

    @property
    def status(self):
        return self.text.rpartition("\n")[2]

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def enter(self, line):
        self.type(line + "\r")

    def resize(self, columns):
        self.screen.resize(self.screen.lines, columns)
        termios.tcsetwinsize(self.keyboard, (self.screen.lines, columns))
        self.process.send_signal(signal.SIGWINCH)

    def until(self, condition):
        deadline = time.monotonic() + WAIT_SECONDS
        while not condition():
            ended = self.process.poll() is not None
            if select.select([self.keyboard], [], [], 0.1)[0]:
                self.raw += (data := os.read(self.keyboard, 1 << 16))
                self._stream.feed(data)
            else:
                assert not ended or condition(), self.text
            assert time.monotonic() < deadline, self.text

    def see(self, text, times=1):
        self.until(lambda: self.text.count(text) >= times)

    def ready(self):
        self.see(" · context ")
        return self

    def leave(self):
        self.type("\x04")
        self.until(lambda: self.process.poll() is not None)
        assert self.process.returncode == 0, self.text

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self._device)
