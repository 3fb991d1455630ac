"""Git works inside, and nothing that a sandbox leaves makes the user's own git run a program."""

import pytest

from tests.support.box import Box
from tests.support.repositories import commit_all, git, write

PLACES = "isolating"

PLANT = "printf '#!/bin/sh\\ntouch %s\\n' $MARK > evil; chmod +x evil"
WAYS = {
    "a hook": "cp evil $(git rev-parse --git-common-dir)/hooks/pre-commit",
    "a monitor": "git config core.fsmonitor $PWD/evil",
    "other hooks": "mkdir h; cp evil h/pre-commit; git config core.hooksPath $PWD/h",
    "an include": "git config -f more core.fsmonitor $PWD/evil; git config include.path $PWD/more",
    "a filter": "echo '* filter=x' > .gitattributes; git config filter.x.clean $PWD/evil",
    "a repository inside": "git init -q in; git -C in commit -q --allow-empty -m x; git add in; "
    "git -C in config core.fsmonitor $PWD/evil",
}


@pytest.fixture
def server(place, start_server):
    server = start_server(env=place.environ)
    write(server.folder / "home", {".gitconfig": "[user]\nname = Ada\nemail = ada@example.test\n"})
    return server


@pytest.fixture
def repository(tmp_path):
    write(tmp_path / "main", {"sub/file": "1"})
    commit_all(tmp_path / "main")
    git(tmp_path / "main", "worktree", "add", "../beside")
    return tmp_path


def use(folder):
    """As its owner would."""
    for command in (["status"], ["add", "-A"], ["commit", "--allow-empty", "-m", "mine"]):
        git(folder, *command)


@pytest.mark.parametrize("cwd", ["main", "main/sub", "beside"])
def test_commits_work_and_what_git_would_run_does_not_last(place, server, repository, cwd):
    folder, mark = repository / cwd, repository / "ran"
    box = Box.create(server, workspace=str(folder), **place.fields)
    assert box.exec("touch new && git add new && git commit -qm made && git branch side").exit_code == 0
    assert git(folder, "log", "-1", "--format=%s %an") == b"made Ada\n"
    for name, line in WAYS.items():
        done = box.exec(f"set -e; {PLANT}; {line}", env={"MARK": str(mark)})
        assert done.exit_code or "Put back" in done.notices[0].message, name
        use(folder)
        assert not mark.exists(), name
    box.exec("cp /bin/sh own; chmod ug+s own")
    assert not (folder / "own").stat().st_mode & 0o6000
