"""With no settings, an agent has the user's programs, and nothing else of the user's or the server's."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from sandlot import v1 as pb
from sandlot_server.sandboxes.landlock import kernel
from sandlot_server.sandboxes.registry import Registry
from tests.support.box import Box
from tests.support.driver import refused
from tests.support.repositories import commit_all, git, write
from tests.support.sandboxes import NEEDS_LANDLOCK, workspaces_in
from tests.support.server import bare_environment


def output(session, line):
    return session.run(f"RUN {line}").items("tool_call")[0].tool_call.output


@NEEDS_LANDLOCK
def test_a_command_reaches_nothing_of_the_server_the_user_or_another_session(start_server, tmp_path):
    server = start_server()
    session, other = server.session(), server.session()
    other.ask("RUN echo stolen > file; echo stolen > ~/file; echo stolen > $TMPDIR/file")
    write(server.folder / "home", {".ssh/id": "stolen"})
    theirs = output(other, "echo $PWD/file ~/file $TMPDIR/file").split()
    ours = [server.data_dir / "secrets.key", server.data_dir / "sandlot.db", server.folder / "config.toml"]
    private = [*theirs, *ours, server.folder / "home/.ssh/id", f"/proc/{server.process.pid}/environ"]
    said = output(session, f"cat {' '.join(map(str, private))} 2>&1")
    assert [line.rpartition(": ")[2] for line in said.splitlines()] == ["Permission denied"] * len(private)
    assert "Permission denied" in output(session, f"touch {tmp_path}/planted 2>&1")
    assert "not permitted" in output(session, "cp /bin/sh own; chmod u+s own 2>&1")

    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(path := str(server.folder / "engine.sock"))
        engine.listen()
        connect = f"{sys.executable} -c 'import socket; socket.socket(1).connect(\"{path}\")' 2>&1"
        is_stopped = kernel.abi() >= kernel.SINCE[kernel.RESOLVE_UNIX]
        assert ("PermissionError" in output(session, connect)) == is_stopped
    signalled = output(session, f"kill -{signal.SIGCONT} {server.process.pid} 2>&1")
    assert ("not permitted" in signalled) == (kernel.abi() >= kernel.SCOPES_SINCE)


@NEEDS_LANDLOCK
def test_the_users_toolchains_work_and_their_credentials_stay_out(start_server, tmp_path):
    home = tmp_path.resolve() / "home"
    programs = {
        ".pyenv/shims/snake": '#!/bin/sh\nexec "$PYENV_ROOT/versions/3/bin/snake"',
        ".pyenv/versions/3/bin/snake": "#!/bin/sh\necho snake",
        ".cargo/bin/crab": '#!/bin/sh\ncat "$RUSTUP_HOME/word"',
        ".local/share/pipx/venvs/tool/bin/tool": '#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/../lib/word"',
    }
    private = [".cargo/credentials.toml", ".local/share/keyrings/login", ".local/state/history", ".netrc"]
    write(home, programs | dict.fromkeys(private, "stolen\n"))
    write(home, {".rustup/word": "crab\n", ".local/share/pipx/venvs/tool/lib/word": "tool\n"})
    for name in programs:
        (home / name).chmod(0o755)
    (home / ".local/bin").mkdir()
    (home / ".local/bin/tool").symlink_to(home / ".local/share/pipx/venvs/tool/bin/tool")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "venv"], check=True)
    folders = [str(home / name) for name in ("venv/bin", ".pyenv/shims", ".cargo/bin", ".local/bin")]
    path = os.pathsep.join([*folders, bare_environment(tmp_path)["PATH"]])

    box = Box.create(start_server(env={"HOME": str(home), "PATH": path}))
    line = "snake; crab; tool; python -c 'import ssl, sys; print(sys.prefix)'"
    assert box.exec(line).stdout.split() == ["snake", "crab", "tool", str(home / "venv")]
    assert (
        box.exec(f"cd {home}; cat {' '.join(private)}; ls . .local; touch venv/x && echo wrote").stdout == ""
    )


@NEEDS_LANDLOCK
def test_readable_and_writable_widen_it_and_a_workspace_around_the_data_is_refused(start_server, tmp_path):
    write(tmp_path, {"read/file": "read\n", "write/file": ""})
    server = start_server(f'[sandboxes]\nreadable = ["{tmp_path}/read"]\nwritable = ["{tmp_path}/write"]\n')
    line = f"cd {tmp_path}; cat read/file; for each in read write; do touch $each/new && echo $each; done"
    assert Box.create(server).exec(line).stdout == "read\nwrite\n"
    with refused("PERMISSION_DENIED", "CWD_NOT_ALLOWED", saying="bubblewrap"):
        server.session(cwd=server.folder)


@pytest.mark.anyio
@pytest.mark.parametrize("working", [["bubblewrap", "host"], ["host"]])
async def test_without_landlock_it_is_bubblewrap_or_nothing(tmp_path, monkeypatch, working):
    async def describe(_, name):
        return pb.Provider(id=name, available=name in working, remedy=f"Get {name}.")

    monkeypatch.setattr(Registry, "_describe", describe)
    async with workspaces_in(tmp_path, default="") as workspaces:
        if "bubblewrap" in working:
            assert [each.id for each in await workspaces.providers() if each.is_default] == ["bubblewrap"]
        else:
            with pytest.raises(Exception, match=r"Get landlock\..*Get bubblewrap\..*--sandbox host"):
                await workspaces.create(pb.Sandbox())


def test_a_commit_has_the_users_name_and_none_of_their_helpers(start_server, tmp_path):
    server = start_server()
    settings = "[user]\nname = Ada\nemail = ada@example.test\n[credential]\nhelper = store\n"
    write(server.folder / "home", {".gitconfig": settings})
    write(tmp_path, {"main/sub/file": "1"})
    commit_all(tmp_path / "main")
    git(tmp_path / "main", "worktree", "add", "../beside")
    for cwd in (tmp_path / "main/sub", tmp_path / "beside"):
        line = "touch new && git add new && git commit -qm made; git config credential.helper"
        assert output(server.session(cwd=cwd), line) == ""
        assert git(cwd, "log", "-1", "--format=%s %an %ae") == b"made Ada ada@example.test\n"


@NEEDS_LANDLOCK
@pytest.mark.parametrize("crash", [False, True])
def test_the_users_own_hook_stays_and_an_agents_is_put_back_also_after_a_crash(start_server, tmp_path, crash):
    commit_all(tmp_path)
    server, hook = start_server(), tmp_path / ".git/hooks/pre-push"
    session = server.session(cwd=tmp_path)
    session.ask("SAY ready")
    hook.write_text("mine")
    turn = session.start(f"SAY busy\nAWAIT {tmp_path}/gate\nRUN echo theirs > {hook}\nHANG")
    session.wait_for("item_delta", turn=turn)
    if crash:
        server.stop(signal.SIGKILL)
        hook.write_text("theirs\n")
        server.start()
    else:  # the turn goes on
        (tmp_path / "gate").touch()
        session.wait_for("notice", lambda notice: "Put back .git/hooks" in notice.message, turn=turn)
    assert hook.read_text() == "mine"
    assert "theirs\n" in {file.read_text() for file in (tmp_path / ".git/sandlot-set-aside").iterdir()}
