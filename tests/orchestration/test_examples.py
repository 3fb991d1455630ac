"""The examples of profiles, retries, evaluation and observability, on real agents."""

import json
import subprocess
import sys

import pytest

from tests.support.manual import ROOT, blocks
from tests.support.server import bare_environment, install

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def _agents():
    install("claude"), install("codex")


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("profiles", ["refund.py:7: the query lacks a limit.", "The profile now has 3 examples."]),
        (
            "retries",
            [
                "Attempt 1 failed as RATE_LIMIT. The next starts in",
                "Attempt 2 failed as RATE_LIMIT. Falling back to claude on scripted.",
                "The check failed with exit code",
                "The check passed.",
                "Done now.",
            ],
        ),
        (
            "observability",
            [
                "turn.ended Hello.",
                "gen_ai_client_inference_usage_input",
                "gen_ai_client_inference_usage_output",
            ],
        ),
    ],
)
@pytest.mark.slow
def test_a_program(tmp_path, name, lines):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    ran = subprocess.run(
        command, env=bare_environment(tmp_path), cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    assert [line[: len(start)] for line, start in zip(ran.stdout.splitlines(), lines, strict=True)] == lines


@pytest.mark.slow
def test_the_suite(sandlot_command):
    ran = sandlot_command("eval", EXAMPLES / "eval/suite.yaml", "--json")
    assert ran.returncode == 0, ran.stderr
    report = json.loads(ran.stdout)
    figures = [(each["target"], each["passed"], each["toolSuccessRate"]) for each in report["targets"]]
    assert figures == [("claude", 2, 1), ("codex", 2, 1)]
    assert {(trial["inputTokens"], trial["outputTokens"]) for trial in report["trials"]} == {(200, 40)}
    assert all(each["costUsd"] > 0 for each in report["targets"])


def test_the_manual_shows_these_files_and_its_profiles_work(start_server):
    assert blocks(ROOT / "docs/eval.md", "yaml")[0] in (EXAMPLES / "eval/suite.yaml").read_text()
    profiles = blocks(ROOT / "docs/profiles.md", "toml")
    assert profiles[0] == (EXAMPLES / "profiles.toml").read_text()
    start_server("".join(profiles))
