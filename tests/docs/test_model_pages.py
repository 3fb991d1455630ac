"""The commands of the pages about models, profiles and the built-in agent, as they stand."""

import subprocess

import pytest

from tests.support.manual import ROOT, blocks
from tests.support.server import bare_environment, install

MODELS, PROFILES, BUILTIN = (ROOT / "docs" / name for name in ("models.md", "profiles.md", "builtin.md"))


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "work").mkdir()
    return folder


@pytest.fixture
def shell(tmp_path, work):
    """Runs commands with no server, so that each starts its own."""

    def shell(text, **variables):
        env = bare_environment(tmp_path) | variables
        done = subprocess.run(
            ["bash", "-ec", text], env=env, cwd=work, input="", capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return shell


@pytest.mark.slow
def test_the_scripted_model(shell):
    install("codex")
    assert "Looking." in shell(blocks(MODELS, "sh")[0])


def test_credentials(shell, tmp_path):
    (folder := tmp_path / "home/.codex").mkdir(parents=True)
    (folder / "auth.json").write_text('{"OPENAI_API_KEY": "sk-made-up-for-this-test"}')
    printed = shell(blocks(MODELS, "sh")[1] + 'echo "exported $OPENAI_API_KEY"')
    listed, exported = printed.split("exported ")
    assert "auth.json" in listed and "made-up" not in listed
    assert exported.startswith("sk-made-up-for-this-test\n")


@pytest.mark.slow
def test_a_profile(shell, work):
    install("codex")
    (work / "examples").symlink_to(ROOT / "examples")
    assert "Fine." in shell(blocks(PROFILES, "sh")[0])


@pytest.mark.slow
def test_a_check(shell, work, model_url):
    install("codex")
    (work / "Makefile").write_text("test:\n\ttouch checked\n")
    shell(blocks(PROFILES, "sh")[1], OPENAI_BASE_URL=f"{model_url}/v1", OPENAI_API_KEY="dummy")
    assert (work / "checked").exists()


@pytest.mark.slow
def test_the_builtin_agent_on_ollama(shell, model_url):
    _, command = blocks(BUILTIN, "sh")[0].splitlines()
    assert "qwen3" in shell(command.replace("Explain this project.", "MODEL"), OLLAMA_HOST=model_url)
