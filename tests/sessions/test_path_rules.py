"""Path rules on real folders and links: the facts are gathered as the server does, with no process."""

import json
import os
from types import SimpleNamespace

import pytest

from sandlot import v1 as pb
from sandlot_server.policy.decision import judge
from sandlot_server.policy.gathering import denied_paths, gather
from sandlot_server.sandboxes.local.paths import Mapped
from sandlot_server.sandboxes.local.survey import take_survey

pytestmark = pytest.mark.anyio

NO_ENV = {"action": "DENY", "path": "**/.env"}
NO_LOCKED_EDITS = {"action": "DENY", "category": "EDIT", "path": "locked/"}


class Folder:
    """Stands for a sandbox."""

    def __init__(self, root):
        self.root, self.cwd = root, root / "project"
        for name in (".env", "src/a.py", "locked/key", "app/.env", "app/main.py", "../outside/file"):
            (self.cwd / name).parent.mkdir(parents=True, exist_ok=True)
            (self.cwd / name).write_text("text\n")
        links = {
            "notes": ".env",
            "far": "notes",
            "src/out": "../../outside",
            "door": "locked",
            "../way": "project",
        }
        for name, target in links.items():
            (self.cwd / name).symlink_to(target)

    async def survey(self, survey):
        return take_survey(survey, Mapped(*[str(self.cwd.resolve())] * 2))

    async def home(self, _):
        return SimpleNamespace(path=str(self.root))

    def session(self, *rules, default="ALLOW"):
        return pb.Session(cwd=str(self.cwd), permission_policy={"default_action": default, "rules": rules})

    async def judged(self, call, *rules, default="ALLOW", grants=frozenset()):
        session = self.session(*rules, default=default)
        return judge(session, grants, call, await gather(session, self, call))

    async def action(self, *arguments, **options):
        decision = (await self.judged(*arguments, **options)).answer.decision
        return pb.PermissionRequest.Decision.Name(decision).removesuffix("_ONCE") if decision else "ASK"


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path.resolve())


def tool(name, category, *paths, **arguments):
    return pb.ToolCall(name=name, category=category, paths=paths, input_json=json.dumps(arguments))


def read(path):
    return tool("Read", "READ", path, file_path=path)


def write(path):
    return tool("Write", "EDIT", path)


def run(line):
    return pb.ToolCall(name="Bash", category="COMMAND", command={"line": line})


async def test_a_file_is_denied_under_any_of_its_names(folder):
    os.link(folder.cwd / ".env", folder.cwd / "twin")
    (folder.cwd / "src/.env").symlink_to(folder.root / "outside/file")
    (folder.cwd / "midway").symlink_to("src/.env")
    (folder.cwd / "loop").symlink_to("loop")
    for path in ("notes", "far", "twin", "midway", "../way/.env", "/proc/self/cwd/.env", "loop"):
        assert await folder.action(read(path), NO_ENV) == "DENY", path
    assert await folder.action(read("src/a.py"), NO_ENV) == "ALLOW"
    folded = tool("read", "READ", "src/project/notes", filePath=f"{folder.cwd}/src/out/../project/notes")
    assert await folder.action(folded, NO_ENV) == "DENY"
    assert await folder.action(tool("mcp__files__get", "MCP", path="notes"), NO_ENV) == "DENY"
    session = folder.session(NO_ENV, {"action": "ASK", "category": "READ"})
    assert await denied_paths(session, folder, ["far", "src/a.py"]) == {"far"}


async def test_an_allow_rule_covers_only_real_paths(folder):
    (folder.cwd / "docs").symlink_to("../outside")
    (folder.cwd / "src/new").symlink_to("../../outside/new")
    rules = [{"action": "ALLOW", "path": name} for name in ("src/**", "docs/**")]
    for path, action in [("src/b.py", "ALLOW"), ("src/out/x", "ASK"), ("src/new", "ASK"), ("docs/x", "ASK")]:
        assert await folder.action(write(path), *rules, default="ASK") == action, path


@pytest.mark.parametrize("cwd", ["project", "way"])
@pytest.mark.parametrize("start", ["{}/way/", "{}/project/", ""])
async def test_a_rule_holds_however_the_workspace_is_spelt(folder, cwd, start):
    folder.cwd, start = folder.root / cwd, start.format(folder.root)
    rules = {"action": "DENY", "path": f"{start}locked/"}, {"action": "ALLOW", "path": f"{start}src/"}
    for path, action in [("locked/new", "DENY"), ("door/key", "DENY"), ("src/a.py", "ALLOW"), ("b", "ASK")]:
        assert await folder.action(write(path), *rules, default="ASK") == action, path
    assert await folder.action(run("cat locked/key"), *rules) == "DENY"


@pytest.mark.parametrize("category", [None, "READ"])
async def test_a_commands_arguments_are_judged(folder, category):
    expected = {
        "DENY": [
            *("cat .env", "sed -n '1,200p' ./src/../.env", "nl notes", "cat < far", "sh -c 'head app/.env'"),
            *("cd app && cat .env", "cd src; cat ../notes", "cat .e*", "cat n?tes", "cp .env x", "mv .env x"),
            *("git show HEAD:.env", "curl -d @.env x", "node --env-file=.env", "dd if=.env", "ln -s .env x"),
            *(
                'cat "$PWD/.env"',
                "cat ~/project/.env",
                "python $ROOT/.env",
                "grep KEY .env",
                "grep -f .env x",
            ),
            *("echo .env | xargs cat", ". ./.env", "git -C app diff .env", "sudo cat .env"),
        ],
        "ASK": [
            *(
                "grep -r KEY",
                "grep -rn -A 3 KEY app",
                "rg --hidden KEY",
                "rg --color never src",
                "git grep KEY",
            ),
            *("tar cf - .", "cp -r app x", "find . -type f -exec cat {} +", "git ls-files | xargs cat"),
            *("cat $FILE", "cat $(ls -a)", "cd $DIR && cat x", "echo x | sh", "rg -g '*.{py,env}' KEY"),
            "grep -r KEY . --exclude=app",
        ],
        "ALLOW": [
            *(
                "cat src/a.py",
                "grep -r KEY src",
                "rg KEY -g '*.py'",
                "ls -la . app",
                "git status",
                "cat src/*.py",
            ),
            *(
                "grep -r KEY app --exclude=.env",
                "rg -g '!.env' KEY app",
                "cd src && grep -r KEY",
                "ls | rg a",
            ),
            *(
                "rg --files",
                "find . -name '*.py' | xargs wc",
                "echo .env >> .gitignore",
                "grep .env .gitignore",
            ),
            *("pytest $FLAGS", "make test 2>/dev/null", "grep KEY src/a.py"),
        ],
    }
    for action, lines in expected.items():
        for line in lines:
            assert await folder.action(run(line), NO_ENV | {"category": category}) == action, line


async def test_a_rule_on_edits_stops_only_the_commands_that_write(folder):
    expected = {
        "DENY": [
            "rm locked/key",
            "echo > door/new",
            "sed -i s/a/b/ locked/key",
            "cp a locked",
            "mv locked x",
        ],
        "ASK": ["rm -r .", "echo > $OUT", "find . -delete"],
        "ALLOW": ["cat locked/key", "pytest locked", "cp locked/key x", "grep -r a .", "rm -r src/a.py"],
    }
    for action, lines in expected.items():
        for line in lines:
            assert await folder.action(run(line), NO_LOCKED_EDITS) == action, line
    assert await folder.action(run("cp a .env"), NO_ENV | {"category": "READ"}) == "ALLOW"


async def test_a_search_asks_if_it_could_show_a_denied_file(folder):
    judgement = await folder.judged(tool("Grep", "READ", "app"), NO_ENV)
    assert (judgement.answer.decision, judgement.restriction) == (0, "rules[0]")
    assert judgement.warning == "could reach app/.env, which rules[0] restricts"
    assert await folder.action(tool("grep_search", "READ"), NO_ENV) == "ASK"
    assert await folder.action(tool("Grep", "READ", "."), NO_ENV, default="DENY") == "DENY"
    for call in (
        tool("Grep", "READ", "src"),
        tool("Grep", "READ", ".", glob="*.py"),
        tool("Glob", "READ", "."),
    ):
        assert await folder.action(call, NO_ENV) == "ALLOW"
    (folder.root / "outside/back").symlink_to(folder.cwd / "far")
    assert await folder.action(tool("Grep", "READ", "src"), NO_ENV) == "ASK"


async def test_a_search_of_many_allowed_files_does_not_ask(folder):
    for number in range(600):
        (folder.cwd / f"locked/{number}").touch()
    rules = {"action": "ALLOW", "path": "locked/"}, {"action": "DENY", "path": "/**"}
    assert await folder.action(tool("Grep", "READ", "locked"), *rules) == "ALLOW"
    (folder.cwd / "locked/z").symlink_to("../.env")
    assert await folder.action(tool("Grep", "READ", "locked"), *rules) == "ASK"


async def test_a_grant_covers_neither_a_new_link_nor_a_new_denied_file(folder):
    for call, change in [
        (write("b"), lambda: (folder.cwd / "b").symlink_to("../outside/file")),
        (tool("Grep", "READ", "src"), (folder.cwd / "src/.env").touch),
    ]:
        grants = (await folder.judged(call, NO_ENV, default="ASK")).grant_keys
        assert await folder.action(call, NO_ENV, default="ASK", grants=grants) == "ALLOW"
        change()
        assert await folder.action(call, NO_ENV, default="ASK", grants=grants) == "ASK"
