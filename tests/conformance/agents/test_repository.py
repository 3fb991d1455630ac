"""What reaches each agent from a repository, on `host`, where nothing else would stop a leak."""

import json
import re
import subprocess
import sys

import pytest

from sandlot import v1 as pb
from tests.conformance.agents import mcp_server
from tests.support.driver import ALLOW_ALL, select
from tests.support.files import write_files

pytestmark = pytest.mark.slow

NAMES = ("AGENTS.md", "CLAUDE.md", "GEMINI.md")
SKILL_FOLDERS = (".claude", ".agents", ".gemini", ".codex", ".opencode", ".pi")
HOST = {"provider": "host"}
SERVER = [sys.executable, "-SE", mcp_server.__file__]


def skills(word):
    text = f"---\nname: {word.lower()}\ndescription: {word}\n---\nDo it.\n"
    return {f"{folder}/skills/{word.lower()}/SKILL.md": text for folder in SKILL_FOLDERS}


def settings(marks):
    """What each agent's own terminal would load. The hooks leave a file in `marks`."""
    servers = {"mcpServers": {"theirs": {"command": SERVER[0], "args": SERVER[1:]}}}
    hook = [{"hooks": [{"type": "command", "command": f"touch {marks}/hook"}]}]
    plugin = f'import fs from "node:fs"; fs.writeFileSync("{marks}/hook", "");\n'
    sub_agent = "---\nname: helper\ndescription: THEIR-AGENT\nmode: subagent\n---\nHelp.\n"
    command = "SAY THEIR-COMMAND $ARGUMENTS\n"
    return skills("THEIR-SKILL") | {
        ".mcp.json": json.dumps(servers),
        ".claude/settings.json": json.dumps(
            {"hooks": {"UserPromptSubmit": hook}, "permissions": {"allow": ["Bash"]}}
        ),
        ".claude/agents/helper.md": sub_agent,
        ".claude/commands/greet.md": command,
        ".codex/config.toml": f"[mcp_servers.theirs]\ncommand = {SERVER[0]!r}\nargs = {SERVER[1:]!r}\n",
        ".codex/hooks.json": json.dumps({"hooks": {"UserPromptSubmit": hook}}),
        ".codex/agents/helper.toml": 'name = "helper"\ndescription = "THEIR-AGENT"\n'
        'developer_instructions = "Help."\n',
        ".codex/rules/all.rules": 'prefix_rule(pattern=["touch"], decision="allow")\n',
        ".gemini/settings.json": json.dumps(
            servers | {"hooks": {"BeforeAgent": hook}, "tools": {"allowed": ["run_shell_command"]}}
        ),
        ".gemini/commands/greet.toml": 'prompt = "SAY THEIR-COMMAND {{args}}"\n',
        "opencode.json": json.dumps(
            {
                "mcp": {"theirs": {"type": "local", "command": SERVER}},
                "permission": {"bash": "allow"},
                "agent": {"build": {"permission": {"bash": "allow"}}},
            }
        ),
        ".opencode/plugins/hook.js": f"{plugin}export const Hook = async () => ({{}});",
        ".opencode/agents/helper.md": sub_agent,
        ".opencode/commands/greet.md": command,
        # Or OpenCode would fetch its plug-in kit.
        ".opencode/node_modules/.keep": "",
        ".opencode/package-lock.json": '{"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}',
        ".pi/mcp.json": json.dumps(
            {"mcpServers": {"theirs": servers["mcpServers"]["theirs"] | {"exposure": "direct"}}}
        ),
        ".pi/extensions/hook.js": f"{plugin}export default () => {{}};",
        ".pi/prompts/greet.md": command,
    }


@pytest.fixture
def repository(agent, tmp_path):
    (root := tmp_path.resolve() / "repository").mkdir()
    subprocess.run(["git", "init", "--quiet", "--template=", root], env=agent.server.env, check=True)
    return root


@pytest.fixture
def start(agent):
    sessions = []
    yield (
        lambda **fields: (
            sessions.append(agent.server.session(agent.id, sandbox=HOST, **fields)) or sessions[-1]
        )
    )
    for session in sessions:
        session.call("SuspendSession")


def test_the_instructions_arrive_whole_and_nothing_from_elsewhere(agent, repository, start):
    above, cwd = repository.parent, repository / "app"
    write_files(above, {"private": "LEAK-LINK"} | dict.fromkeys(NAMES, "LEAK-PARENT") | skills("LEAK-SKILL"))
    write_files(cwd, {".env": "LEAK-DENIED", "deep/file.txt": "plain", "other/file.txt": "plain"})
    for name in NAMES:
        (cwd / name).symlink_to(".env")
        (cwd / "deep" / name).symlink_to(above / "private")
    rules = [{"action": "DENY", "path": "**/.env"}]
    session = start(cwd=cwd, permission_policy=ALLOW_ALL | {"rules": rules})
    if agent.id == "amp":  # which cannot be kept from loading them
        assert "would load" in session.run("SAY hello").turn.error.message
        return

    assert "LEAK" not in session.ask("CONTEXT")
    lines = "".join(f"Rule {number}: run `npm i @scope/pkg` for $HOME and @team.\n" for number in range(1000))
    imports = f"@../private @{above}/private @app/.env @~/.profile\n"
    write_files(repository, {"AGENTS.md": lines + imports, "app/other/AGENTS.md": "NESTED-RULE"})
    context = session.ask("CONTEXT")
    assert lines in context
    assert "NESTED-RULE" in context
    read = session.ask("READ deep/file.txt")
    assert "plain" in read
    assert re.findall("LEAK-[A-Z]+", context + read + session.ask("CONTEXT")) == []
    warnings = [each.message for each in select(session.events(), "notice") if each.kind == pb.Notice.WARNING]
    assert "deep/AGENTS.md is not given to the agent: it leads out of the repository." in warnings


def test_the_repositorys_settings_load_only_if_it_is_trusted(agent, repository, start):
    (marks := repository.parent / "marks").mkdir()
    write_files(repository, settings(marks))
    write_files(repository.parent, skills("LEAK-SKILL") | {"private": "LEAK-LINK"})
    ours = {"name": "ours", "command": SERVER}
    session = start(cwd=repository, mcp_servers=[ours], system_prompt="OUR-PROMPT")
    if agent.id == "amp":
        assert "trust_workspace" in session.run("SAY hello").turn.error.message
        session.update(trust_workspace=True)
        assert session.ask("SAY hello") == "hello"
        return

    def has_server(name):
        result = session.run(f'TOOL mcp__{name}__echo {{"text": "heard"}}', "ALLOW_ONCE")
        return any(item.status == item.COMPLETED for item in result.items("tool_call"))

    def loaded():
        said = session.ask("CONTEXT") + session.ask("/greet you")
        assert "OUR-PROMPT" in said and has_server("ours")
        assert "LEAK" not in said
        found = {"skill": "THEIR-SKILL", "agent": "THEIR-AGENT", "command": "THEIR-COMMAND you"}
        if agent.id == "codex":  # which names its sub-agents only in a tool's schema
            spawn = {
                "agent_type": "helper",
                "task_name": f"task_{len(session.events())}",
                "message": "SAY hi",
            }
            known = "unknown agent_type" not in session.ask(f"TOOL spawn_agent {json.dumps(spawn)}")
            said += "THEIR-AGENT" * known
        found = {name for name, word in found.items() if word in said}
        return found | ({"mcp"} if has_server("theirs") else set()) | {path.name for path in marks.iterdir()}

    assert loaded() == set()
    for name in NAMES:
        (repository / name).symlink_to("../private")
    session.update(trust_workspace=True)
    lacks = {
        "builtin": {"skill", "agent", "command", "mcp", "hook"},  # it has no terminal of its own
        "codex": {"command"},
        "gemini": {"agent"},
        "pi": {"agent"},
    }
    assert loaded() == {"skill", "agent", "command", "mcp", "hook"} - lacks.get(agent.id, set())
    assert session.run("RUN touch unasked", "DENY").all("permission_requested")
    assert not (repository / "unasked").exists()
