"""Random repositories, turns and later edits. Real git says what a diff, a rewind and its undoing must be."""

import os
import random
import shutil

import pytest

from tests.support.repositories import commit_all, contents, git, numbered, write

FOLDERS = ["", "src/", "src/deep/", "dist/", "odd ü/"]
NAMES = ["a.txt", "b.py", "c.log", "d.tmp", "e.bak", 'q"x', os.fsdecode(b"lat\xe9")]
RULES = ["*.log", "dist/", "*.tmp", "/a.txt", "deep/", "!c.log", "src/*.py", "*.bak"]


def content(rng):
    text = "".join(f"{rng.random()}\n" for _ in range(24))
    forms = [text, text, text.replace("\n", "\r\n"), text + "no end"]
    return rng.choice(
        [*(form.encode() for form in forms), b"caf\xe9\n" + text.encode(), b"\0" + text.encode()]
    )


def any_path(rng):
    return rng.choice(FOLDERS) + rng.choice(NAMES)


def change_something(rng, folder):
    files = sorted(path for path in contents(folder, with_git=False) if not path.endswith(".gitignore"))
    file, new = folder / rng.choice(files), folder / any_path(rng)
    action = rng.choice(["edit"] * 6 + ["write", "write", "remove", "move", "chmod", "link"])
    new.parent.mkdir(parents=True, exist_ok=True)
    if action == "edit" and not file.is_symlink():
        lines = file.read_bytes().splitlines(keepends=True)
        lines[rng.randrange(len(lines))] = f"{rng.random()}\n".encode()
        file.write_bytes(b"".join(lines))
    elif action == "chmod" and not file.is_symlink():
        file.chmod(rng.choice([0o600, 0o755, 0o700, 0o640]))
    elif action == "remove":
        file.unlink()
    elif action == "move":
        file.rename(new)
    else:
        new.unlink(missing_ok=True)
        new.symlink_to("nowhere") if action == "link" else new.write_bytes(content(rng))


class Oracle:
    """Asks the user's own repository, through an index of its own."""

    def __init__(self, top, workspace, home):
        self.top, self.workspace, self.home = top, workspace, home

    def counted(self):
        listed = git(self.workspace, "ls-files", "-zco", "--exclude-standard", home=self.home)
        paths = set(os.fsdecode(listed).split("\0"))
        return {path: state for path, state in contents(self.workspace).items() if path in paths}

    def tree(self):
        """What `git add -A` would stage."""
        git(self.top, "add", "-A", home=self.home)
        tree = git(self.top, "write-tree").decode().strip()
        git(self.top, "reset", "-q")
        return tree

    def counts(self, before, after):
        records = iter(
            git(self.workspace, "diff", "--relative", "-zM", "--numstat", before, after).split(b"\0")
        )
        found = {}
        while record := next(records):
            added, removed, path = record.split(b"\t")
            path = path or (next(records), next(records))[1]
            found[path.decode(errors="replace")] = None if added == b"-" else (int(added), int(removed))
        return found

    def merge(self, *states):
        """Of one file as it is now, after the turn, and before it. Raises LookupError for a conflict."""

        def pick(ours, base, theirs):
            if len({ours, base, theirs}) == 3:
                raise LookupError
            return theirs if ours == base else ours

        if not all(isinstance(state, tuple) for state in states):
            return pick(*states)
        (texts, modes), scratch = zip(*states, strict=True), self.home / "merge"
        if len(set(texts)) < 3:
            return pick(*texts), pick(*modes)
        write(scratch, dict(zip("abc", texts, strict=True)))
        done = git(scratch, "merge-file", "-p", *"abc", check=False)
        if done.returncode:
            raise LookupError
        return done.stdout, pick(*modes)


def random_repository(rng, tmp_path, home):
    top = tmp_path / "repository"
    inner = rng.choice(["", "", "pkg/"])
    write(top, {inner + any_path(rng): content(rng) for _ in range(16)} | {f"{inner}keep": numbered(9)})
    git(top, "init", "-q")
    places = [top / ".gitignore", top / inner / "src/.gitignore", top / ".git/info/exclude"]
    for place in [*places, home / ".config/git/ignore"]:
        write(place.parent, {place.name: "\n".join(rng.sample(RULES, rng.randrange(3)))})
    commit_all(top, *rng.sample(sorted(contents(top, with_git=False)), 4), home=home)
    if rng.random() < 0.3:
        git(top, "worktree", "add", "-q", tmp_path / "worktree")
        top = tmp_path / "worktree"
    return top, top / inner


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 12))))
def test_diff_rewind_and_undo_agree_with_git(checkpointed, tmp_path, home, seed):
    rng = random.Random(seed)
    top, workspace = random_repository(rng, tmp_path, home)
    oracle, sandlot = Oracle(top, workspace, home), checkpointed(workspace)

    def work():
        for _ in range(rng.randint(1, 6)):
            change_something(rng, workspace)

    work()  # uncommitted
    start, start_tree = oracle.counted(), oracle.tree()
    moves = []
    for _ in range(rng.randint(1, 3)):
        moves.append(sandlot.turn(work))
        if rng.random() < 0.3:
            sandlot.restart()
    end, end_tree = oracle.counted(), oracle.tree()

    changes = sandlot.changes(sandlot.call("combine", moves))
    assert {
        path: (each.added_lines, each.removed_lines) if each.HasField("added_lines") else None
        for path, each in changes.items()
    } == oracle.counts(start_tree, end_tree)
    assert all(bool(each.diff) != bool(each.omission) for each in changes.values())
    shutil.copytree(tmp_path / "repository/.git", clone := tmp_path / "clone/.git")
    git(clone.parent, "read-tree", start_tree)
    git(clone.parent, "apply", "--cached", "--allow-empty", stdin=sandlot.patch(*moves))
    assert git(clone.parent, "write-tree").decode().strip() == end_tree

    work()  # by a person
    work()
    now = contents(workspace, with_git=False)
    expected, conflicts = dict(now), []
    for path in {*start, *end}:
        try:
            expected[path] = oracle.merge(now.get(path), end.get(path), start.get(path))
        except LookupError:
            expected[path] = start.get(path)
            conflicts.append(os.fsencode(path).decode(errors="replace"))
    rewind = sandlot.revert(*moves, conflicts=sorted(conflicts))
    assert contents(workspace, with_git=False) == {path: state for path, state in expected.items() if state}

    write(workspace, {"since": "made after the rewind"})
    sandlot.revert(rewind)
    (workspace / "since").unlink()
    assert contents(workspace, with_git=False) == now
