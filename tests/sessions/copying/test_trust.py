"""Without `trust_settings`, nothing in an archive runs code or widens the agent's rights."""

import io
import json
import tarfile
from pathlib import Path

import pytest

from sandlot_server.workspaces.git_vetting import vet
from tests.sessions.copying.test_fork_workspace import git
from tests.support.archives import download, upload, with_memory

DENIAL = {"action": "DENY", "command": "rm *"}


def test_settings_are_this_servers_unless_they_are_trusted(server):
    settings = {
        "permission_policy": {
            "default_action": "ALLOW",
            "rules": [{"action": "ALLOW", "command": "sh *"}, DENIAL],
        },
        "mcp_servers": [{"name": "tools", "command": ["true"]}],
        "check": {"command": "touch checked"},
        "env": {"BASH_ENV": "start.sh"},
        "tools": [{"name": "pay", "description": "Pays."}],
        "retry_policy": {"max_retries": 2},
        "sandbox": {"labels": {"from": "elsewhere"}},
    }
    session = server.session("keeper", model="large", labels={"a": "b"}, **settings)
    turn = session.run("SAY one\nRUN true").turn
    session.ask("RUN true")
    Path(session.get().cwd, "checked").unlink()
    archive, plain = download(session), server.session("keeper", permission_policy={"rules": [DENIAL]}).get()

    copy = upload(server, archive, id="copy")
    assert sorted(copy.get().left_out) == sorted(settings)
    # A fork must not find them in the log either.
    for made in (copy.get(), copy.fork(turn_id=turn.id).get()):
        assert (made.model, dict(made.labels), dict(made.sandbox.labels)) == ("large", {"a": "b"}, {})
        assert [name for name in settings if getattr(made, name) != getattr(plain, name)] == ["sandbox"]
    copy.run("PERMIT touch ran", "DENY")
    assert list(Path(copy.get().cwd).iterdir()) == []

    trusted, original = upload(server, archive, id="trusted", trust_settings=True).get(), session.get()
    assert (trusted.left_out, dict(trusted.sandbox.labels)) == ([], {"from": "elsewhere"})
    assert [name for name in settings if getattr(trusted, name) != getattr(original, name)] == ["sandbox"]


def test_the_saved_memory_brings_no_other_file_into_home_and_names_none_to_load(server):
    session = server.session("keeper")
    session.ask("SAY one")
    archive = with_memory(download(session), lambda files: files | {".bashrc": b"x", ".acp-agent-x/a": b"x"})
    copy = upload(server, archive, id="homely")
    assert copy.get().left_out == ["home/.bashrc", "home/.acp-agent-x/a"]
    assert copy.ask("RECALL") == "SAY one"
    assert ".bashrc" not in copy.run("RUN ls -A ~", "ALLOW_ONCE").items("tool_call")[0].tool_call.output

    path = {"conversation": {"resume_token": json.dumps(["../../other", 0]), "begun": True}}
    copy = upload(server, with_memory(archive, dict, **path), id="elsewhere")
    assert "the agent's conversation id" in copy.get().left_out


def test_a_carried_repository_keeps_its_history_and_runs_nothing(server, tmp_path):
    session = server.session("keeper")
    folder, ran = Path(session.get().cwd), tmp_path / "ran"
    git(folder, "init")
    git(folder, "commit", "--allow-empty", "-m", "first")
    git(folder, "remote", "add", "origin", "https://example.test/a.git")
    git(folder, "config", "core.fsmonitor", f"touch {ran}; false")
    (hook := folder / ".git/hooks/pre-commit").write_text(f"#!/bin/sh\ntouch {ran}\n")
    hook.chmod(0o755)
    archive = download(session)

    copy = upload(server, archive, id="careful").get()
    assert sorted(copy.left_out) == ["workspace/.git/config", "workspace/.git/hooks/pre-commit"]
    git(copy.cwd, "commit", "--allow-empty", "-m", "second")
    assert git(copy.cwd, "log", "--format=%s").split() == ["second", "first"]
    assert git(copy.cwd, "remote", "get-url", "origin") == "https://example.test/a.git"
    assert not ran.exists()
    git(
        upload(server, archive, id="trusting", trust_settings=True).get().cwd,
        "commit",
        "--allow-empty",
        "-m",
        "x",
    )
    assert ran.exists()


REPOSITORY = {
    **{
        f"{folder}/{name}": ""
        for folder in (".git", ".git/modules/m", "bare")
        for name in ("HEAD", "objects/a")
    },
    ".git/modules/m/config": "[core]\nworktree = ../../../m\n",
    ".git/hooks/pre-push.sample": "",
    "m/.git": "gitdir: ../.git/modules/m\n",
    "src/hooks/config": "",
    "out": "-> /",
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("./.GIT//hooks/post-checkout", ""),
        (".git/modules/m/hooks/pre-commit", ""),
        (".git/hooks", "-> ../src/hooks"),
        (".git/objects/info/alternates", "/other/.git/objects"),
        (".git/commondir", "/other/.git"),
        (".git/rebase-merge/git-rebase-todo", "exec x"),
        (".git/config", "[include]\npath = ../x"),
        (".git/config", '[filter "a"]\nclean = x'),
        (".git/config", '[remote "a"]\nurl = ext::x'),
        (".git/config", "[core]\nworktree = ../out/home"),
        (".git/config", "[damaged"),
        ("bare/config", "[core]\npager = x"),
        ("other/.git", "gitdir: /other/.git"),
        ("other/.git", "gitdir: ../out/../.git"),
        ("other/.git", "-> /other/.git"),
    ],
)
def test_every_way_into_git_is_found(name, content):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for path, text in (REPOSITORY | {name: content}).items():
            member = tarfile.TarInfo(path)
            if text.startswith("-> "):
                member.type, member.linkname = tarfile.SYMTYPE, text[3:]
            else:
                member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as tar:
        assert [(member.name, bool(kept)) for member, kept in vet(tar).items()] == [(name, False)]
