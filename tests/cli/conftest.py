import os
import select
import subprocess
import sys
import termios
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest

from sandlot_server.cli.main import main
from tests.support.driver import WAIT_SECONDS
from tests.support.screens import Window
from tests.support.server import FAKE_AGENTS, bare_environment

SANDLOT = [sys.executable, "-m", "sandlot_server"]


class Done(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def environ(server, tmp_path):
    return bare_environment(tmp_path) | {"SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token}


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The current folder."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def cli(environ, work, monkeypatch, capsys):
    """Runs a command in this process, which spares an interpreter's start, and checks its exit code."""
    monkeypatch.setattr(os, "environ", environ)

    def cli(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sandlot", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        done = Done(caught.value.code, *capsys.readouterr())
        assert done.code == code, done
        return done

    return cli


@pytest.fixture
def spawn(environ, work):
    """Starts a command as a process of its own, with pipes."""
    with ExitStack() as stack:

        def spawn(*arguments, before=(), **options):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            argv = [*before, *SANDLOT, *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(argv, **{"env": environ, **pipes, **options}))
            stack.callback(process.kill)
            return process

        yield spawn


class Terminal:
    def __init__(self):
        self.keyboard, self.device = os.openpty()
        self.unread = ""
        self.resize(24, 100)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.keyboard, (rows, columns))

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def expect(self, text):
        """Returns what was shown before it."""
        deadline = time.monotonic() + WAIT_SECONDS
        while text not in self.unread:
            ended = self.process.poll() is not None
            if select.select([self.keyboard], [], [], 0.2)[0]:
                self.unread += os.read(self.keyboard, 65536).decode(errors="replace")
            else:
                assert not ended and time.monotonic() < deadline, f"no {text!r} in {self.unread!r}"
        before, _, self.unread = self.unread.partition(text)
        return before


@pytest.fixture
def at_terminal(spawn, environ):
    """Starts a command on a real terminal, which is its controlling one."""
    terminal = Terminal()
    claim = (
        f"import fcntl, os, sys; fcntl.ioctl(0, {termios.TIOCSCTTY}, 0); os.execv(sys.argv[1], sys.argv[1:])"
    )

    def start(*arguments, before=()):
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.device)
        terminal.process = spawn(
            *arguments,
            before=[*before, sys.executable, "-Sc", claim],
            env=environ | {"TERM": "xterm"},
            start_new_session=True,
            **ends,
        )
        return terminal

    yield start
    os.close(terminal.keyboard)
    os.close(terminal.device)


@pytest.fixture
def window(environ, work):
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            closing(Window(arguments, **{"env": environ, **options}))
        )


@pytest.fixture
def alone(environ, tmp_path):
    """No server runs, and the embedded ones know the scripted agents."""
    del environ["SANDLOT_ADDRESS"], environ["SANDLOT_TOKEN"]
    (tmp_path / "config.toml").write_text(FAKE_AGENTS)
    environ["SANDLOT_CONFIG"] = str(tmp_path / "config.toml")
