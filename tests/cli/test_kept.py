"""With no server running, the sessions of `run` and `chat` are kept."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from sandlot_server.cli import kept
from tests.support.server import FAKE, until

pytestmark = pytest.mark.usefixtures("alone")
RUN = "run", "-a", FAKE


def name(done):
    return re.search(r"Session (\S+)", done.err)[1]


def test_a_run_is_continued_listed_rewound_and_deleted(cli, work, tmp_path, monkeypatch):
    assert "no session to continue" in cli("run", "--continue", "hi", code=1).err
    session = name(cli(*RUN, "RUN echo one > made"))
    assert "RUN echo one" in cli("run", "--continue", "RECALL").out
    assert re.search(rf"{session} .* suspended .*RUN echo one", cli("sessions", "list").out)
    assert "+one" in cli("sessions", "diff", session).out

    monkeypatch.chdir(tmp_path / "home")
    cli("run", "--continue", "hi", code=1)
    assert f"works in {work}, not in" in cli("run", "-s", session, "RUN echo two > more").err
    cli("sessions", "rewind", session)
    assert [path.name for path in work.iterdir()] == ["made"]
    cli("sessions", "delete", session)
    assert list((tmp_path / "home").glob(".local/share/sandlot/runs/*")) == []


def test_runs_at_once_have_their_own_variables_and_ends(spawn, cli, environ, work):
    def start(mark):
        prompt = f"SAY begun\nAWAIT {work}/{mark}\nENV PATH"
        process = spawn(*RUN, prompt, env=environ | {"PATH": f"{environ['PATH']}:/opt/{mark}"})
        assert process.stdout.read(5) == b"begun"
        return process

    killed, other = start("killed"), start("other")
    assert cli("sessions", "list").out.count("running") == 2
    assert "sandlot attach" in cli("run", "--continue", "hi", code=1).err
    killed.kill()
    (work / "other").touch()
    out = other.stdout.read()
    assert (other.wait(), b"/opt/other" in out, b"/opt/killed" in out) == (0, True, False)

    until(lambda: not any(run.live_target() for run in kept.everything()))
    first = json.loads(cli("sessions", "list", "--json").out.splitlines()[-1])["id"]
    assert "Cancelled" in cli("sessions", "watch", first).out  # looking at it does not resume it


def test_a_chat_is_kept_unless_nothing_was_said(window, cli):
    chat = window("chat", "-a", FAKE, "SAY hello").ready()
    chat.see("Completed")
    chat.leave()
    window("chat", "-a", FAKE).ready().leave()
    window("chat", "--continue").see("> SAY hello")


def test_old_runs_are_removed(cli, monkeypatch):
    def names():
        return [key for run in kept.everything() for key in run.index.sessions]

    monkeypatch.setattr(kept, "KEEP_PER_FOLDER", 2)
    _, second, third = (name(cli(*RUN, "SAY hi")) for _ in range(3))
    assert names() == [third, second]
    monkeypatch.setattr(kept, "KEEP_PER_FOLDER", 50)
    os.utime((folder := kept.holding(second).folder) / "index.json", (0, time.time() - 31 * 86_400))
    assert [name(cli(*RUN, "SAY hi")), third] == names() and not folder.exists()


def test_a_run_in_the_home_folder_cannot_read_other_runs(cli, environ, monkeypatch):
    cli(*RUN, "SAY hi")
    token = (kept.everything()[0].folder / "token").read_text().strip()
    monkeypatch.chdir(Path(environ["HOME"]))
    done = cli(*RUN, "RUN cat .local/share/sandlot/runs/*/token", code=1)
    assert token not in done.out + done.err and "holds the server" in done.err
