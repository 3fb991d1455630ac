import json
import subprocess
import sys

import pytest

KEY = "sk-it's $(a) `key` with spaces-1234"


@pytest.fixture
def credentials(tmp_path):
    def run(*arguments):
        argv = [sys.executable, "-c", "from sandlot_server.cli.main import main; main()", "credentials"]
        return subprocess.run(
            [*argv, *arguments], env={"HOME": str(tmp_path)}, capture_output=True, text=True
        )

    return run


def test_keys_are_masked_until_exported(credentials, tmp_path):
    (tmp_path / ".claude.json").write_text(json.dumps({"primaryApiKey": KEY}))
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/auth.json").write_text("{")

    listed = credentials()
    assert listed.returncode == 0
    assert listed.stdout.split()[4:] == ["anthropic", "key", "****1234", f"{tmp_path}/.claude.json"]
    assert "auth.json: line 1 is not JSON" in listed.stderr

    script = credentials("export").stdout + 'printf %s "$ANTHROPIC_API_KEY"'
    assert subprocess.run(["/bin/sh", "-c", script], env={}, capture_output=True, text=True).stdout == KEY


def test_exporting_nothing_fails_with_the_remedy(credentials):
    result = credentials("export")
    assert (result.returncode, result.stdout) == (1, "")
    assert "use_login" in result.stderr
