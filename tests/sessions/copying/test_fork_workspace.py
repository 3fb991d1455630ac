"""A copied workspace is whole, and its repositories are its own. Real git is the judge."""

import os
import stat
import subprocess

import pytest

from sandlot_server.workspaces.folder_copy import FolderCopy
from sandlot_server.workspaces.git_links import make_independent


def git(folder, *arguments):
    settings = ["-c", "user.name=x", "-c", "user.email=x@x", "-c", "protocol.file.allow=always"]
    env = {"PATH": os.environ["PATH"]}
    done = subprocess.run(["git", *settings, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def top(tmp_path):
    """A repository `main` with a submodule, a worktree beside it and one inside it."""
    top = tmp_path.resolve() / "top"
    for name in ("library", "main"):
        (top / name).mkdir(parents=True)
        git(top / name, "init")
        (top / name / "a.txt").write_text("a\n")
        (top / name / ".gitignore").write_text("inner\n")
        git(top / name, "add", ".")
        git(top / name, "commit", "-m", "first")
    git(top / "main", "submodule", "add", "../library")
    git(top / "main", "commit", "-m", "second")
    git(top / "main", "worktree", "add", "../beside")
    git(top / "main", "worktree", "add", "inner")
    git(top / "beside", "submodule", "update", "--init")
    return top


def copied(source, target, **options):
    copier = FolderCopy(1 << 30, **options)
    copier.copy(source, target)
    make_independent(source, target, copier)
    return target


@pytest.mark.parametrize(
    ("source", "repositories"),
    [("main", ["library", "inner", "."]), ("beside", ["library", "."]), ("main/library", ["."])],
)
def test_each_repository_keeps_its_history_branch_and_index_and_commits_stay_in_the_copy(
    top, source, repositories
):
    (top / source / "a.txt").write_text("staged\n")
    git(top / source, "add", "a.txt")
    views = [("log", "--oneline", "--all"), ("status", "--short", "--branch")]
    expected = {each: [git(top / source / each, *view) for view in views] for each in repositories}
    before, copy = files(top), copied(top / source, top.parent / "copy")
    assert {each: [git(copy / each, *view) for view in views] for each in repositories} == expected
    for each in repositories:
        assert git(copy / each, "rev-parse", "--show-toplevel") == str(copy / each)
        git(copy / each, "commit", "--allow-empty", "-m", "in the copy")
        git(copy / each, "fsck")
    assert str(top) not in git(copy, "worktree", "list")
    assert files(top) == before


def test_a_pointer_that_an_agent_wrote_brings_in_no_other_repository(top):
    (source := top / "work").mkdir()
    for name, folder in {
        "a": "main/.git",
        "b": "main/.git/worktrees/beside",
        "c": "main/.git/modules/library",
    }.items():
        (source / name).mkdir()
        (source / name / ".git").write_text(f"gitdir: {top / folder}\n")
    (source / ".git").symlink_to(top / "main/.git")
    assert list(copied(source, top.parent / "copy").rglob(".git")) == []


def test_modes_times_and_links_are_kept_but_no_setuid_bit_pipe_or_private_folder(tmp_path):
    source = tmp_path.resolve() / "source"
    for name in ("empty", "private", "closed"):
        (source / name).mkdir(parents=True)
    (program := source / "closed/run").write_bytes(b"x" * 300_000)
    program.chmod(0o4750)
    os.utime(program, ns=(1, 1_234_567_890_123_456_789))
    (source / "closed").chmod(0o500)
    (source / "link").symlink_to(tmp_path)
    os.mkfifo(source / "pipe")
    copy = copied(source, source / "private/copy", private=[source / "private"])
    assert sorted(each.name for each in copy.iterdir()) == ["closed", "empty", "link"]
    assert (copy / "link").readlink() == tmp_path
    assert (copy / "closed/run").read_bytes() == program.read_bytes()
    assert (copy / "closed/run").stat().st_mtime_ns == program.stat().st_mtime_ns
    assert [stat.S_IMODE((copy / name).stat().st_mode) for name in ("closed", "closed/run")] == [0o500, 0o750]


def test_a_fork_of_a_session_in_a_worktree_commits_in_its_own_repository(server, top):
    session = server.session("keeper", cwd=top / "beside")
    session.ask("RUN echo new > b.txt")
    fork = session.fork(copy_workspace=True)
    fork.ask("RUN git add b.txt && git -c user.name=x -c user.email=x@x commit -m forked")
    assert git(fork.get().cwd, "log", "--format=%s").split() == ["forked", "second", "first"]
    assert "forked" not in git(top / "main", "log", "--all")
