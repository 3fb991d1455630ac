"""`sandlot sandboxes`, `exec`, `shell` and `cp`."""

import json
import os
import signal
import termios

import pytest

from tests.support.box import Box
from tests.support.sandboxes import Sleepers
from tests.support.server import DEFAULT_PROVIDER, until


@pytest.fixture
def box(server):
    return Box.create(server, id="box")


def test_sandboxes_and_their_processes_are_managed(cli, server, work):
    assert f"{DEFAULT_PROVIDER} (default)" in cli("sandboxes", "providers").out
    assert cli("sandboxes", "create", "--id", "box", "--workspace", ".", "--label", "a=b").out == "box\n"
    assert json.loads(cli("sandboxes", "list", "--json").out)["workspace"] == str(work)
    job = cli("exec", "box", "--detach", "-e", "A=said", "touch made; echo $A; exec sleep 600").out.strip()
    Box(server, "box").expect(job, b"said")
    assert cli("sandboxes", "logs", "box", job).out == "said\n"
    assert " made" in cli("sandboxes", "ls", "box").out
    cli("sandboxes", "kill", "box", job, "--signal", "term")
    assert cli("sandboxes", "logs", "box", job, "--follow").out == "said\n"
    assert "exited 143" in cli("sandboxes", "ps", "box").out
    cli("sandboxes", "suspend", "box")
    assert "suspended" in cli("sandboxes", "show", "box").out
    cli("sandboxes", "delete", "box")
    assert "no sandbox or session 'box'" in cli("exec", "box", "true", code=1).err


def test_exec_passes_exact_bytes_both_ways_and_the_exit_code(spawn, server):
    session, data = server.session(), os.urandom(20 << 20)
    process = spawn("exec", "-i", session.id, "--", "sh", "-c", 'cat; echo "$0" >&2; exit 7', "a  b")
    assert (*process.communicate(data), process.returncode) == (data, b"a  b\n", 7)
    assert not Box.of(server, session).call("ListProcesses").processes


@pytest.mark.parametrize(
    "line", ["box", "-e A=1 box", "box -eA=1", "box --cwd . --env=A=1", "box --", "-de A=1 box"]
)
def test_options_after_the_command_are_the_commands(cli, box, line):
    out = cli("exec", *line.split(), "echo", "said", "-i", "--help", "--", "-d").out
    if "-de" in line:
        out = cli("sandboxes", "logs", "box", out.strip(), "--follow").out
    assert out == "said -i --help -- -d\n"


def test_exec_closes_stdin_and_times_out(spawn, box):
    process = spawn("exec", "box", "--timeout", "2s", "cat; echo early; sleep 600")
    assert (process.stdout.read(), process.wait()) == (b"early\n", 124)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_exec_kills_the_command(spawn, box, number):
    sleepers = Sleepers()
    process = spawn("exec", "box", f"echo begun; {sleepers.line}")
    assert process.stdout.readline() == b"begun\n"
    until(lambda: len(sleepers.alive()) == Sleepers.COUNT)
    process.send_signal(number)
    assert (process.wait(), sleepers.alive()) == (130, [])


def test_shell_follows_the_terminals_size_passes_ctrl_c_and_restores_the_terminal(at_terminal, box):
    terminal = at_terminal("shell", "box")
    terminal.type("stty size\n")
    terminal.expect("24 100")
    assert not termios.tcgetattr(terminal.device)[3] & termios.ECHO
    terminal.resize(33, 111)
    terminal.type("sh -c 'until stty size | grep 33; do sleep 0.05; done; echo $((6*7)); exec sleep 600'\r")
    assert "33 111" in terminal.expect("42\r\n")
    terminal.type("\x03")
    terminal.expect("^C")
    terminal.type("exit 5\r")
    assert terminal.process.wait() == 5
    assert termios.tcgetattr(terminal.device)[3] & termios.ECHO


def test_cp_places_things_as_cp_does(cli, box, work):
    (work / "dir").mkdir()
    (work / "dir/file").write_text("hi")
    for source, target in [
        ("dir", ""),
        ("dir", "named"),
        ("dir/.", "dir"),
        ("dir/file", "new/"),
        ("dir/file", "f"),
    ]:
        cli("cp", source, f"box:{target}")
    assert box.exec("find . -type f | sort").stdout.split() == [
        "./dir/file",
        "./f",
        "./named/file",
        "./new/file",
    ]
    cli("cp", "box:named", ".")
    cli("cp", "box:f", "dir")
    cli("cp", "box:f", "renamed")
    cli("cp", "box:", "all")
    assert [(work / name).read_text() for name in ("named/file", "dir/f", "renamed", "all/new/file")] == [
        "hi"
    ] * 4
    assert cli("cp", "box:f", "-").out == "hi"
    assert "leads out" in cli("cp", "box:../x", ".", code=1).err
    assert "missing: No such file" in cli("cp", "missing", "box:", code=1).err
    assert "SANDBOX:PATH" in cli("cp", "dir", "other", code=2).err


def test_cp_reads_stdin_and_shows_progress_at_a_terminal(spawn, at_terminal, box, work):
    assert spawn("cp", "-", "box:piped").communicate(bytes(3_000_000)) == (b"", b"")
    terminal = at_terminal("cp", "box:piped", ".")
    terminal.expect("3.0/3.0 MB")
    assert (terminal.process.wait(), (work / "piped").stat().st_size) == (0, 3_000_000)
