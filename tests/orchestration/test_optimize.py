"""`sandlot eval --optimize`, on a real agent. The scripted model answers a case with all that it was told."""

import json
import subprocess
import sys
import tomllib

import pytest

from sandlot_server.settings.profiles.library import Profiles
from tests.support.server import bare_environment, install

CONFIG = """
[endpoints.demo]
script = "model.script"

[profiles.helper]
agent = "claude"
endpoint = "demo"
system_prompt = "Be brief."
permission_policy = { default_action = "deny", timeout = "90s" }
budget.max_tokens = 500_000
"""


def optimize(folder, wanted, *flags, proposal=None, code=0):
    install("claude")
    proposal = proposal or json.dumps(
        {"instructions": "Cite the TICKET.", "examples": [{"prompt": "task", "answer": "SIGNED"}]}
    )
    (folder / "model.script").write_text(
        f"WHEN *Improve a coding agent*\n  SAY {proposal}\nWHEN *\n  CONTEXT\n"
    )
    (folder / "sandlot.toml").write_text(CONFIG)
    cases = [
        {"name": f"case {n}", "prompt": f"task {n}", "expect": [{"contains": it}]}
        for n, it in enumerate(wanted)
    ]
    suite = {"config": "sandlot.toml", "targets": {"one": {"profile": "helper"}}, "cases": cases}
    (folder / "suite.yaml").write_text(json.dumps(suite))
    command = [sys.executable, "-m", "sandlot_server", "eval", "suite.yaml", "--optimize", "helper", *flags]
    done = subprocess.run(command, env=bare_environment(folder), cwd=folder, capture_output=True, text=True)
    assert done.returncode == code and (folder / "sandlot.toml").read_text() == CONFIG, done.stderr
    return done


def test_a_proposal_that_wins_on_held_out_cases_is_printed_as_a_table_that_loads(tmp_path):
    printed = optimize(tmp_path, ["TICKET", "SIGNED", "TICKET"]).stdout
    assert "profile passed 0%, the best proposal 100%" in printed
    found, given = (
        Profiles(tomllib.loads(it)["profiles"], tmp_path).get("helper") for it in (printed, CONFIG)
    )
    given.session.system_prompt = "Cite the TICKET."
    given.examples.add(prompt="task", answer="SIGNED")
    assert found == given


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [["TICKET", "ABSENT"], ["ABSENT", "TICKET"]])
def test_nothing_is_better_unless_it_wins_on_both_kinds_of_case(tmp_path, wanted):
    done = optimize(tmp_path, wanted, "--max-trials", "8")
    assert "Nothing was better" in done.stdout and "Be brief." in done.stdout and "TICKET" not in done.stdout
    assert done.stderr.count(" of 1 trials") <= 8


@pytest.mark.slow
def test_a_budget_that_is_too_small_and_a_model_that_fails(tmp_path):
    assert "takes 6 trials" in optimize(tmp_path, ["a", "b"], "--max-trials", "5", code=2).stderr
    assert "made no proposal" in optimize(tmp_path, ["ABSENT", "ABSENT"], proposal="Sorry.", code=1).stderr
