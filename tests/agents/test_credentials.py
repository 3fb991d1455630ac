import json

import pytest

from sandlot_server.agents.credentials import discover

FILES = {
    ".claude/settings.json": {"env": {"ANTHROPIC_API_KEY": "claude-setting"}},
    ".claude.json": {"primaryApiKey": "claude-key"},
    ".claude/.credentials.json": {"claudeAiOauth": {"accessToken": "claude-login"}},
    ".codex/auth.json": {"OPENAI_API_KEY": None, "tokens": {"access_token": "codex-login"}},
    ".local/share/opencode/auth.json": {
        "openai": {"type": "api", "key": "opencode-key"},
        "groq": {"type": "api", "key": "groq-key"},
    },
    ".pi/agent/auth.json": {
        "anthropic": {"type": "oauth", "access": "pi-login"},
        "google": {"type": "api_key", "key": "!pass show google"},
    },
    ".gemini/.env": '\ufeff# mine\r\n\r\nexport GEMINI_API_KEY="gemini-key" # note\r\nOTHER=x\r\n',
    ".gemini/oauth_creds.json": {"access_token": "gemini-login"},
    ".local/share/amp/secrets.json": {"apiKey@https://ampcode.com/": "amp-key", "apiKey@http://other": "x"},
    ".config/cursor/auth.json": {"accessToken": "cursor-login"},
}


def write(folder, files):
    for name, content in files.items():
        text = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def test_every_agents_files_are_read(tmp_path):
    write(tmp_path, FILES)
    findings = discover(tmp_path, {})
    assert findings.problems == []
    assert [(it.provider, it.value) for it in findings.credentials if it.is_login] == [
        ("anthropic", "claude-login"),
        ("openai", "codex-login"),
        ("anthropic", "pi-login"),
        ("google", "gemini-login"),
        ("cursor", "cursor-login"),
    ]
    keys = [it.value for it in findings.credentials if not it.is_login]
    assert keys == ["claude-setting", "claude-key", "opencode-key", "groq-key", "gemini-key", "amp-key"]
    assert findings.variables() == {
        "ANTHROPIC_API_KEY": "claude-setting",
        "OPENAI_API_KEY": "opencode-key",
        "GEMINI_API_KEY": "gemini-key",
        "AMP_API_KEY": "amp-key",
    }
    assert "claude-key" not in repr(findings)


def test_variables_come_first_and_can_move_a_folder(tmp_path):
    write(tmp_path, {"elsewhere/auth.json": {"OPENAI_API_KEY": "from-file"}})
    environ = {"CODEX_HOME": "~/elsewhere", "OPENAI_API_KEY": " from-variable\n", "AMP_API_KEY": " "}
    findings = discover(tmp_path, environ)
    assert [it.source for it in findings.credentials] == [
        "$OPENAI_API_KEY",
        f"{tmp_path}/elsewhere/auth.json",
    ]
    assert findings.variables() == {"OPENAI_API_KEY": "from-variable"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n"OPENAI_API_KEY": "secret', "line 2 is not JSON"),
        ('["secret"]', "not a JSON object"),
        (b"secret\xff", "not UTF-8"),
        ({"OPENAI_API_KEY": "secret\0"}, "control characters"),
    ],
)
def test_a_damaged_file_is_reported_and_the_rest_are_read(tmp_path, content, cause):
    write(tmp_path, {".codex/auth.json": content, ".gemini/.env": "GOOGLE_API_KEY=good"})
    findings = discover(tmp_path, {})
    [problem] = findings.problems
    assert problem.startswith(f"{tmp_path}/.codex/auth.json: ")
    assert cause in problem
    assert "secret" not in problem.removeprefix(str(tmp_path))
    assert findings.variables() == {"GEMINI_API_KEY": "good"}
