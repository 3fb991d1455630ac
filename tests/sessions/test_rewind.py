"""Turn.file_changes and RewindSession, through a real server and real git."""

import os
from pathlib import Path

import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, refused, select
from tests.support.repositories import contents, git, write
from tests.support.server import FORKABLE_AGENT


def kinds(changes):
    return {change.path: pb.FileChange.Kind.Name(change.kind) for change in changes}


def test_a_turn_shows_what_its_commands_changed(server, tmp_path):
    moved = "".join(f"line {number}\n" for number in range(50))
    write(tmp_path, {"edit": "one\ntwo\n", "gone": "x\n", "old": moved, "link": "file\n", "same": "s"})
    session = server.session(cwd=tmp_path)
    line = (
        "sed -i s/two/2/ edit; rm gone; mv old new; printf 'a\\0b' > 'odd \"näme\"'; ln -sf edit link; "
        "echo 'diff --git a/x b/x' > z; touch same"
    )
    changes = {change.path: change for change in session.run(f"RUN {line}").turn.file_changes}
    assert kinds(changes.values()) == {
        **dict.fromkeys(["edit", "new", "link"], "MODIFIED"),
        "gone": "DELETED",
        'odd "näme"': "ADDED",
        "z": "ADDED",
    }
    assert changes["edit"].diff == "--- a/edit\n+++ b/edit\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"
    assert changes["z"].diff == "--- /dev/null\n+++ b/z\n@@ -0,0 +1 @@\n+diff --git a/x b/x\n"
    assert (changes["new"].old_path, changes['odd "näme"'].diff) == ("old", "")

    write(tmp_path, {"same": "changed by a person, between turns"})
    assert not session.run("SAY nothing").turn.file_changes


def test_a_rewind_restores_files_exactly_and_can_be_undone(server, tmp_path):
    write(
        tmp_path, {"crlf": b"a\r\nb\r\n", ".gitattributes": "* text=auto ident", "dir/deep": "$Id$", "f": "1"}
    )
    write(tmp_path, {os.fsdecode(b"latin\xe9"): "x", "-rf": "y", ":(top)*": "z"})
    (tmp_path / "link").symlink_to("/nowhere")
    before = contents(tmp_path)
    session = server.session(cwd=tmp_path)
    first = session.run("RUN rm -r ./*; mkdir -p f/g; echo new > f/g/h; echo file > dir; echo > ':!x'").turn
    second = session.run("RUN chmod +x dir").turn
    write(tmp_path, {"mine": "written by a person since"})
    before["mine"] = contents(tmp_path)["mine"]
    after, log = contents(tmp_path), session.events()

    rewind = session.call("RewindSession", turn_id=first.id, id="back")
    assert contents(tmp_path) == before
    assert "mine" not in kinds(rewind.file_changes)
    assert rewind.forgotten_turn_ids == [first.id, second.id]
    assert session.events()[: len(log)] == log

    third = session.run("RUN echo later > later").turn
    assert session.call("RewindSession", turn_id=first.id, id="back") == rewind
    assert (tmp_path / "later").exists(), "a retry must not rewind again"
    with refused("ALREADY_EXISTS"):
        session.call("RewindSession", turn_id=second.id, id="back")

    assert session.call("RewindSession", undo_id="back").forgotten_turn_ids == [third.id]
    assert contents(tmp_path) == after | {"later": (b"later\n", 0o644)}
    assert len(select(session.events(), "session_rewound")) == 2


def test_the_users_repository_is_untouched_and_its_ignore_rules_hold(server, tmp_path):
    git(tmp_path, "init", "-q")
    rules = "\ufeff*.log\r\n/apps/*/dist/\r\n/top\r\n"
    write(tmp_path, {".gitignore": rules, ".git/info/exclude": "private", "apps/a/.gitignore": ".env"})
    write(tmp_path, {"apps/a/.env": "KEY=1", "apps/a/code": "old"})
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-qm", "start")
    repository, workspace = contents(tmp_path / ".git"), tmp_path / "apps/a"
    session = server.session(cwd=workspace)

    turn = session.run("RUN mkdir dist; touch dist/x a.log private top; echo new > code").turn
    assert kinds(turn.file_changes) == {"code": "MODIFIED", "top": "ADDED"}
    session.run("RUN rm .gitignore")
    session.call("RewindSession", turn_id=turn.id)
    assert set(contents(workspace)) == {".env", ".gitignore", "code", "dist/x", "a.log", "private"}
    assert (workspace / "code").read_text() == "old"
    assert contents(tmp_path / ".git") == repository


def test_a_file_that_is_ignored_by_now_is_kept_before_it_is_replaced(server, tmp_path):
    write(tmp_path, {"notes": "first"})
    session = server.session(cwd=tmp_path)
    turn = session.run("RUN rm notes; echo notes > .gitignore").turn
    write(tmp_path, {"notes": "second"})
    with refused("FAILED_PRECONDITION", "REWIND_CONFLICT", "notes"):
        session.call("RewindSession", turn_id=turn.id)
    rewind = session.call("RewindSession", turn_id=turn.id, force=True)
    assert (tmp_path / "notes").read_text() == "first"
    session.call("RewindSession", undo_id=rewind.id)
    assert (tmp_path / "notes").read_text() == "second"


def test_a_repository_inside_is_plain_files_and_its_settings_run_nothing(server, tmp_path):
    inner = tmp_path / "workspace/inner"
    write(inner, {"file": "old\n", ".gitattributes": "* filter=run"})
    git(inner, "init", "-q")
    git(inner, "add", ".")
    git(inner, "commit", "-qm", "start")
    for key in ("core.fsmonitor", "filter.run.clean"):
        git(inner, "config", key, f"touch {tmp_path}/ran")
    session = server.session(cwd=inner.parent)
    turn = session.run("RUN echo new > inner/file").turn
    assert kinds(turn.file_changes) == {"inner/file": "MODIFIED"}
    session.call("RewindSession", turn_id=turn.id)
    assert (inner / "file").read_text() == "old\n"
    assert not (tmp_path / "ran").exists()


def test_a_rewind_does_not_write_through_a_link(server, tmp_path):
    write(tmp_path, {"workspace/dir/file": "inside", "outside/file": "outside"})
    session = server.session(cwd=tmp_path / "workspace")
    session.call("RewindSession", turn_id=session.run("RUN rm -r dir; ln -s ../outside dir").turn.id)
    assert (tmp_path / "outside/file").read_text() == "outside"
    assert (tmp_path / "workspace/dir/file").read_text() == "inside"


def test_the_servers_own_data_is_never_part_of_a_checkpoint(start_server):
    server = start_server()
    turn = (
        server.session(cwd=server.folder, sandbox={"provider": "host"})
        .run("RUN echo '!data' > .gitignore")
        .turn
    )
    assert set(kinds(turn.file_changes)) == {".gitignore"}


def test_a_turn_that_a_crash_cut_off_has_its_changes_and_can_be_rewound(start_server, tmp_path):
    server = start_server()
    session = server.session(cwd=tmp_path)
    turn = session.start("RUN echo half > done\nONCE HANG")
    session.wait_for("item_completed", lambda item: item.HasField("tool_call"), turn=turn)
    server.restart()
    assert kinds(session.finish(turn).turn.file_changes) == {"done": "ADDED"}
    session.call("RewindSession", turn_id=turn.id)
    assert contents(tmp_path) == {}


def test_an_agent_whose_memory_cannot_be_copied_gets_only_the_earlier_turns_as_text(server):
    session = server.session()
    session.ask("SAY apple")
    session.call("RewindSession", turn_id=session.run("SAY banana").turn.id)
    assert [notice.kind for notice in select(session.events(), "notice")] == [pb.Notice.CONTEXT_LOST]
    told = session.ask("ECHO\nRECALL")
    assert "apple" in told
    assert "banana" not in told


@pytest.mark.parametrize(
    ("config", "env", "why"),
    [
        ("[checkpoints]\nmax_files = 2", {}, "checkpoints.max_files"),
        ("[checkpoints]\nmax_bytes = 10", {}, "checkpoints.max_bytes"),
        ("[checkpoints]\nenabled = false", {}, "checkpoints.enabled"),
        ("", {"PATH": "/nonexistent"}, "no git"),
    ],
)
def test_a_session_says_when_checkpoints_are_off(start_server, tmp_path, config, env, why):
    write(tmp_path, dict.fromkeys("abc", "12345"))
    session = start_server(config, env=env).session(cwd=tmp_path)
    result = session.run("WRITE d text", "ALLOW_ONCE")
    assert (result.outcome, list(result.turn.file_changes)) == ("COMPLETED", [])
    assert why in session.get().checkpoints_off
    with refused("FAILED_PRECONDITION", "NO_CHECKPOINT", why):
        session.call("RewindSession", turn_id=result.turn.id)
    assert session.call("RewindSession", turn_id=result.turn.id, keep_files=True).forgotten_turn_ids
    assert (tmp_path / "d").exists()


def test_what_cannot_be_rewound_is_refused(server):
    session = server.session()
    running, queued = session.start("HANG"), session.start("SAY never")
    with refused("FAILED_PRECONDITION", "SESSION_BUSY"):
        session.call("RewindSession", turn_id=running.id)
    session.call("SuspendSession")
    with refused("FAILED_PRECONDITION", "NO_CHECKPOINT", "never ran"):
        session.call("RewindSession", turn_id=queued.id)
    with refused("NOT_FOUND", "TURN_NOT_FOUND"):
        session.call("RewindSession", turn_id="other")
    with refused("NOT_FOUND", "REWIND_NOT_FOUND"):
        session.call("RewindSession", undo_id="other")
    with refused("INVALID_ARGUMENT", "BAD_REWIND"):
        session.call("RewindSession")


def test_a_rewind_past_a_swap_brings_back_the_first_agent_with_its_own_memory(server, tmp_path):
    session = server.session("codex", via="http", cwd=tmp_path, permission_policy=ALLOW_ALL)
    session.ask("SAY apple")
    turn = session.run("RUN echo banana > fruit").turn
    session.update(agent="claude", endpoint="scripted")
    session.ask("SAY cherry")

    rewind = session.call("RewindSession", turn_id=turn.id)
    assert (session.get().agent, contents(tmp_path)) == ("codex", {})
    memory = session.ask("RECALL")
    assert [word in memory for word in ("apple", "banana", "cherry", "handover")] == [
        True,
        False,
        False,
        False,
    ]

    session.call("RewindSession", undo_id=rewind.id)
    assert (session.get().agent, set(contents(tmp_path))) == ("claude", {"fruit"})
    assert "cherry" in session.ask("RECALL")


def test_a_fork_shares_the_workspace_or_takes_a_copy_from_that_turn(server):
    session = server.session("codex", permission_policy=ALLOW_ALL)
    folder = Path(session.get().cwd)
    git(folder, "init", "-q")
    write(folder, {".gitignore": "cache", "cache": "ignored"})
    first = session.run("RUN echo one > file; ln -s file link").turn
    then = contents(folder)
    session.run("RUN echo two > file; touch later")
    now = contents(folder)

    assert session.fork().get().cwd == str(folder)
    assert contents(Path(session.fork(copy_workspace=True).get().cwd)) == now
    fork = session.fork(turn_id=first.id, copy_workspace=True)
    copy = Path(fork.get().cwd)
    assert contents(copy) == then

    assert kinds(fork.run("RUN rm link").turn.file_changes) == {"link": "DELETED"}
    assert contents(folder) == now
    session.call("DeleteSession")
    fork.call("RewindSession", turn_id=first.id)
    assert sorted(path.name for path in copy.iterdir()) == [".git", ".gitignore", "cache"]


def test_a_shared_sandbox_is_not_rewound(server):
    sandbox = server.stub.CreateSandbox(pb.CreateSandboxRequest())
    session = server.session(sandbox_id=sandbox.id)
    turn = session.run("RUN touch file").turn
    assert kinds(turn.file_changes) == {"file": "ADDED"}
    with refused("FAILED_PRECONDITION", "SANDBOX_SHARED"):
        session.call("RewindSession", turn_id=turn.id)
    session.call("DeleteSession")
    assert not list(server.data_dir.rglob(session.id))
    server.stub.DeleteSandbox(pb.DeleteSandboxRequest(sandbox_id=sandbox.id))


def test_a_rewind_is_whole_even_if_it_leaves_more_files_than_can_be_copied(start_server, tmp_path):
    session = start_server("[checkpoints]\nmax_files = 3").session(cwd=tmp_path)
    turn = session.run("RUN echo deps > .gitignore; mkdir deps; touch code deps/a deps/b deps/c deps/d").turn
    rewind = session.call("RewindSession", turn_id=turn.id)
    assert kinds(rewind.file_changes) == {".gitignore": "DELETED", "code": "DELETED"}
    assert set(contents(tmp_path)) == {"deps/a", "deps/b", "deps/c", "deps/d"}


def test_a_file_that_a_rewind_leaves_alone_is_not_among_its_changes(server, tmp_path):
    write(tmp_path, {".gitignore": ".env", ".env": "KEY=1"})
    session = server.session(cwd=tmp_path)
    rewind = session.call("RewindSession", turn_id=session.run("RUN rm .gitignore").turn.id)
    assert kinds(rewind.file_changes) == {".gitignore": "ADDED"}


def test_undoing_a_rewind_that_kept_the_files_keeps_them_too(server, tmp_path):
    session = server.session(cwd=tmp_path)
    rewind = session.call("RewindSession", turn_id=session.run("RUN touch file").turn.id, keep_files=True)
    write(tmp_path, {"mine": "since"})
    assert not session.call("RewindSession", undo_id=rewind.id).forgotten_turn_ids
    assert set(contents(tmp_path)) == {"file", "mine"}


def test_files_are_not_taken_from_under_another_sessions_turn(server, tmp_path):
    session, other = server.session(cwd=tmp_path), server.session(cwd=tmp_path)
    turn = session.run("RUN touch file").turn
    working = other.start("HANG")
    with refused("FAILED_PRECONDITION", "SESSION_BUSY", other.id):
        session.call("RewindSession", turn_id=turn.id)
    assert session.call("RewindSession", turn_id=turn.id, keep_files=True).forgotten_turn_ids
    assert set(contents(tmp_path)) == {"file"}
    other.finish(other.call("CancelTurn", turn_id=working.id))
    session.call("RewindSession", turn_id=turn.id)
    assert contents(tmp_path) == {}


def test_a_rewind_brings_back_no_agent_that_could_not_keep_the_present_settings(server, tmp_path):
    session = server.session(cwd=tmp_path)
    turn = session.run("RUN touch file").turn
    session.update(agent="amp", system_prompt="Be brief.")
    with refused("INVALID_ARGUMENT", "UNSUPPORTED_FEATURE", "system_prompt"):
        session.call("RewindSession", turn_id=turn.id)
    assert (session.get().agent, set(contents(tmp_path))) == ("amp", {"file"})


def test_a_rewind_to_before_a_routed_turn_keeps_the_memory_from_before_the_route(server_with):
    profiles = """
[profiles.router]
agent = "forkable"
routes = [{ profile = "other", min_prompt_chars = 20 }]

[profiles.other]
agent = "fake"
"""
    session = server_with(FORKABLE_AGENT + profiles).session("forkable", profile="router")
    session.ask("SAY apple")
    routed = session.run("SAY a prompt that is long enough").turn
    assert session.get().agent == "fake"
    session.call("RewindSession", turn_id=routed.id)
    assert (session.get().agent, session.get().HasField("own_choice")) == ("forkable", False)
    assert session.ask("RECALL") == "SAY apple"


def test_a_fork_can_rewind_its_memory_with_checkpoints_off(server_with):
    session = server_with(FORKABLE_AGENT + "[checkpoints]\nenabled = false").session("forkable")
    session.ask("SAY apple")
    turn = session.run("SAY banana").turn
    fork = session.fork()
    fork.call("RewindSession", turn_id=turn.id, keep_files=True)
    assert fork.ask("RECALL") == "SAY apple"


def test_a_rewind_keeps_the_memory_of_a_turn_that_a_crash_cut(start_server):
    server = start_server(FORKABLE_AGENT)
    session = server.session("forkable")
    session.ask("SAY apple")
    session.wait_for("item_delta", turn=session.start("SAY banana\nONCE HANG"))
    server.restart()
    session.call("RewindSession", turn_id=session.run("SAY cherry").turn.id)
    assert pb.Notice.CONTEXT_LOST not in [notice.kind for notice in select(session.events(), "notice")]
    told = session.ask("RECALL")
    assert [word in told for word in ("apple", "banana", "cherry")] == [True, True, False]


@pytest.mark.parametrize(
    ("before", "line"),
    [
        ("out", "rm out; mkdir out; touch out/code out/only.log"),
        ("out", "rm out; git init -q out; touch out/code"),
        ("a.log/.keep", "rm -r a.log; touch a.log"),
    ],
)
def test_a_rewind_destroys_nothing_that_no_checkpoint_has(server, tmp_path, before, line):
    write(tmp_path, {".gitignore": "*.log\n!*.log/", before: "old"})
    session = server.session(cwd=tmp_path)
    turn = session.run(f"RUN {line}").turn
    after = contents(tmp_path)
    with refused("FAILED_PRECONDITION", "NO_CHECKPOINT", "in the way"):
        session.call("RewindSession", turn_id=turn.id)
    assert contents(tmp_path) == after
