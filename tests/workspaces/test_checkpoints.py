"""Which files count, what a change says of itself, and what a rewind does to the files."""

import os
import shutil

import pytest

from sandlot import v1 as pb
from sandlot_server.workspaces.checkpoints import NoCheckpoint
from tests.support.repositories import commit_all, contents, git, numbered, write


@pytest.fixture
def folder(tmp_path):
    (made := tmp_path / "workspace").mkdir()
    return made


def told(change):
    counts = (change.added_lines, change.removed_lines) if change.HasField("added_lines") else None
    return counts, pb.FileChange.Omission.Name(change.omission) if change.omission else bool(change.diff)


def test_counts_are_true_and_a_file_with_no_body_says_why(checkpointed, folder):
    write(
        folder, {"big": numbered(200_000), "image": b"\0a", "run": "x\n", "old": numbered(9), "z.py": "a\n"}
    )
    sandlot = checkpointed(folder)
    changes = sandlot.changes(
        sandlot.turn(
            "seq 900000 > huge; sed -i 7s/line/LINE/ big; printf '\\0b' > image; chmod +x run; mv old new; "
            "touch empty; echo b > z.py; for n in 1 2 3 4; do seq ${n}00000 ${n}39999 > data$n; done"
        )
    )
    data = [told(changes.pop(f"data{number}")) for number in range(1, 5)]
    assert set(data) == {((40_000, 0), True), ((40_000, 0), "TOO_LARGE")}
    assert {path: told(change) for path, change in changes.items()} == {
        "huge": ((900_000, 0), "TOO_LARGE"),
        "big": ((1, 1), True),
        "image": (None, "BINARY"),
        "run": ((0, 0), "MODE_ONLY"),
        "new": ((0, 0), "MOVED_ONLY"),
        "empty": ((0, 0), "EMPTY"),
        "z.py": ((1, 1), True),
    }
    assert (changes["run"].old_mode, changes["run"].new_mode) == ("100644", "100755")
    assert changes["z.py"].diff == "--- a/z.py\n+++ b/z.py\n@@ -1 +1 @@\n-a\n+b\n"


def test_permissions_come_back_whenever_they_were_set(checkpointed, folder):
    write(folder, {"key": "1", "private/key": "2", "quiet": "3", "locked/file": "4"})
    sandlot = checkpointed(folder)
    sandlot.turn("true")
    for path, mode in {"key": 0o600, "private": 0o700, "private/key": 0o400, "quiet": 0o640}.items():
        (folder / path).chmod(mode)  # within the second in which git last looked
    before = contents(folder)
    sandlot.revert(sandlot.turn("rm -rf key private; chmod 666 quiet; echo > locked/file; chmod 555 locked"))
    assert contents(folder) == before
    assert [(folder / name).stat().st_mode & 0o777 for name in ("private", "locked")] == [0o700, 0o755]


@pytest.mark.parametrize("source", ["default", "global", "included", "local"])
def test_the_users_own_ignore_file_holds_wherever_it_is_named(checkpointed, folder, home, source):
    commit_all(folder)
    sandlot = checkpointed(folder)
    sandlot.turn("true")
    setting = "[core]\nexcludesFile = ~/rules\n"
    files = {
        "default": {".config/git/ignore": "*.secret"},
        "global": {".gitconfig": setting},
        "included": {".gitconfig": f'[includeIf "gitdir:{folder}/"]\npath = work', "work": setting},
        "local": {folder / ".git/config": setting},
    }
    write(home, {"rules": "*.secret", **files[source]})
    move = sandlot.turn("touch a.secret code")
    assert set(sandlot.changes(move)) == {"code"}
    sandlot.revert(move)
    assert set(contents(folder, with_git=False)) == {"a.secret"}


@pytest.mark.parametrize("layout", ["plain", "split", "sparse", "sha256"])
def test_a_tracked_file_counts_under_an_ignore_rule(checkpointed, folder, layout):
    write(folder, {".gitignore": "dist/", "dist/app.js": "old", "far/away": "x"})
    commit_all(folder, "dist/app.js", init=["--object-format=sha256"] if layout == "sha256" else [])
    if layout == "split":
        git(folder, "update-index", "--split-index")
    if layout == "sparse":
        git(folder, "sparse-checkout", "set", "--sparse-index", "dist")
    sandlot = checkpointed(folder)
    move = sandlot.turn("echo new > dist/app.js; touch dist/other dist/added; git add -f dist/added")
    assert set(sandlot.changes(move)) == {"dist/app.js", "dist/added"}
    sandlot.revert(move)
    assert {path: data for path, (data, _) in contents(folder / "dist").items()} == {
        "app.js": b"old",
        "other": b"",
    }


def test_each_repository_inside_has_its_own_rules_and_none_runs_anything(checkpointed, folder, tmp_path):
    write(library := tmp_path / "library", {".gitignore": "*.o", "kept.o": "1", "a.log": "1"})
    commit_all(library, "kept.o")
    write(
        folder,
        {".gitignore": "*.log\nvendor/\nskipped/", ".gitattributes": "* filter=run diff=run merge=run"},
    )
    commit_all(folder)
    git(folder, "submodule", "add", "-f", library, "vendor/sub")
    for name in ("nested", "skipped"):
        git(folder, "clone", "-q", library, name)
    write(folder, {"vendor/sub/.git-info": "", "nested/.git/info/exclude": "mine", "text": numbered(9)})
    write(tmp_path, {"hooks/post-index-change": f"#!/bin/sh\ntouch {tmp_path}/ran"})
    (tmp_path / "hooks/post-index-change").chmod(0o755)
    for each in (folder, folder / "vendor/sub", folder / "nested"):
        git(each, "config", "core.hooksPath", tmp_path / "hooks")
        drivers = ["filter.run.clean", "filter.run.smudge", "diff.run.textconv", "merge.run.driver"]
        for key in ["core.fsmonitor", "core.pager", "diff.external", *drivers]:
            git(each, "config", key, f"touch {tmp_path}/ran")
    sandlot, before = checkpointed(folder), contents(folder)
    line = "for d in vendor/sub nested skipped; do for f in kept.o a.log; do echo 2 > $d/$f; done; done"
    move = sandlot.turn(f"{line}; touch vendor/sub/new.o nested/mine; sed -i 1s/line/x/ text")
    inside = {f"{each}/{name}" for each in ("vendor/sub", "nested") for name in ("kept.o", "a.log")}
    assert set(sandlot.changes(move)) == {"text", *inside}
    assert b"+++ b/vendor/sub/kept.o" in sandlot.patch(move)
    write(folder, {"text": numbered(9, l1="x 1", l9="mine")})
    sandlot.revert(move)
    assert (folder / "text").read_text() == numbered(9, l9="mine")
    assert all(contents(folder)[path] == before[path] for path in inside)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("rule", ["*", "build/"])
def test_a_folder_that_its_repository_ignores_whole_stands_alone(checkpointed, folder, rule):
    write(folder, {".gitignore": rule, "build/x/file": "old"})
    commit_all(folder)
    sandlot = checkpointed(folder / "build/x")
    assert set(sandlot.changes(sandlot.turn("echo new > file"))) == {"file"}


def test_a_change_of_the_rules_is_no_change_of_the_files(checkpointed, folder):
    files = {
        ".env": "KEY=1",
        "edited.key": "1",
        "venv/lib": "x",
        "venv/changed": "x",
        "notes": "n",
        "draft": "d",
    }
    write(folder, {".gitignore": ".env\n*.key\nvenv/", "logs/a.key": "", **files})
    commit_all(folder)
    git(folder, "rm", "-q", "--cached", "notes", "draft")
    sandlot, before = checkpointed(folder), contents(folder)
    move = sandlot.turn(
        "touch ../tick; until touch ../tock; [ ../tock -nt ../tick ]; do :; done; "  # files' times are coarse
        "printf 'notes\\ndraft' > .gitignore; echo secret > draft; echo 2 > edited.key; "
        "echo 2 > venv/changed; touch new.key logs/new"
    )
    changes = sandlot.changes(move)
    assert set(changes) == {".gitignore", "draft", "new.key", "logs/new", "venv/changed"}
    assert told(changes["draft"]) == (None, "IGNORED")
    assert b"secret" not in sandlot.patch(move)
    sandlot.revert(move)
    assert contents(folder) == before | dict.fromkeys(["edited.key", "venv/changed"], (b"2\n", 0o644))


def test_an_ignored_file_that_an_edit_tool_changes_is_listed_and_restored(checkpointed, folder):
    write(folder, {".gitignore": ".env*\nbuild/", ".env": "KEY=old", "build/out": "1", "build/other": "1"})
    (folder / ".env").chmod(0o600)
    (folder / "link").symlink_to(".env")
    sandlot, before = checkpointed(folder), contents(folder)
    edits = ["link", "build/out", "build/new", ".env.same", "code", "../outside"]
    move = sandlot.turn(
        "for f in link build/out build/new build/other code; do echo KEY=new > $f; done", edits
    )
    changes = sandlot.changes(move)
    assert {path: told(change) for path, change in changes.items()} == {
        **dict.fromkeys([".env", "build/out", "build/new"], (None, "IGNORED")),
        "code": ((1, 0), True),
    }
    assert set(sandlot.changes(sandlot.call("combine", [move]))) == set(changes)
    assert sandlot.patch(move).count(b"diff --git") == 1
    after = contents(folder)
    rewind = sandlot.revert(move)
    assert not any(change.diff for path, change in sandlot.changes(rewind).items() if path != "code")
    assert contents(folder) == before | {"build/other": (b"KEY=new\n", 0o644)}
    sandlot.revert(rewind)
    assert contents(folder) == after


def test_a_diff_leaves_out_what_others_did_between_the_turns(checkpointed, folder):
    write(folder, {"file": numbered(20)})
    sandlot = checkpointed(folder)
    first = sandlot.turn("sed -i '1s/.*/one/' file")
    write(folder, {"file": numbered(20, l1="one", l10="mine"), "thesis": "mine"})
    second = sandlot.turn("sed -i '20s/.*/two/' file")
    changes = sandlot.changes(sandlot.call("combine", [first, second]))
    assert {path: told(change) for path, change in changes.items()} == {"file": ((2, 2), True)}
    sandlot.revert(first, second)
    assert (folder / "file").read_text() == numbered(20, l10="mine")


def test_later_files_in_the_way_are_conflicts_that_can_be_overridden_and_undone(checkpointed, folder):
    write(folder, {"file": "1", "folder/inside": "2"})
    sandlot, before = checkpointed(folder), contents(folder)
    move = sandlot.turn("rm -r file folder")
    write(folder, {"file/mine": "3", "folder": "4"})
    later = contents(folder)
    rewind = sandlot.revert(move, conflicts=["file/mine", "folder"])
    assert contents(folder) == before
    sandlot.revert(rewind)
    assert contents(folder) == later


def test_a_plan_that_was_cut_off_is_finished_and_one_that_is_outdated_changes_nothing(checkpointed, folder):
    write(folder, dict.fromkeys("abc", "old"))
    sandlot, before = checkpointed(folder), contents(folder)
    plan = sandlot.plan(sandlot.turn("for f in a b c; do echo new > $f; done"))
    write(folder, {"a": "old", "c": "a person's"})
    sandlot.restart()
    assert sandlot.call("apply", plan.move) == ["c"]
    assert (folder / "b").read_text() == "new\n"
    write(folder, {"c": "new\n"})
    assert sandlot.call("apply", plan.move) == sandlot.call("apply", plan.move) == []
    assert contents(folder) == before


def test_a_rewind_that_fails_in_the_middle_puts_back_what_it_changed(checkpointed, folder, monkeypatch):
    write(folder, dict.fromkeys("abc", "old"))
    sandlot = checkpointed(folder)
    move = sandlot.turn("for f in a b c d; do echo new > $f; done")
    after, rename = contents(folder), os.rename

    def failing(source, target, **folders):
        if target == "b":
            raise PermissionError
        rename(source, target, **folders)

    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(NoCheckpoint):
        sandlot.revert(move)
    assert contents(folder) == after


def test_a_diff_outlives_its_workspace(checkpointed, folder):
    sandlot = checkpointed(folder)
    move = sandlot.turn("echo text > file")
    shutil.rmtree(folder)
    assert b"+text" in sandlot.patch(move)
