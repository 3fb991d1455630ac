"""Each control has its option or its command."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.conformance.agents import mcp_server
from tests.conformance.agents.test_inputs import PNG


@pytest.fixture
def sandlot(server, tmp_path):
    def call(line, *arguments, code=0):
        done = subprocess.run(
            [sys.executable, "-m", "sandlot_server", *line.split(), *arguments],
            env=server.env | {"SANDLOT_ADDRESS": server.address},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    return call


def test_a_model_an_effort_and_an_image(sandlot, tmp_path):
    assert "large" in sandlot("agents models fake")
    (tmp_path / "dot.png").write_bytes(PNG)
    settings = json.loads(sandlot("run -a fake --model large --effort high --attach dot.png SETTINGS"))
    assert (settings["model"], settings["effort"], settings["images"]) == ("large", "high", ["image/png"])


def test_a_system_prompt_a_skill_and_an_mcp_server(sandlot, tmp_path):
    (tmp_path / "tides").mkdir()
    (tmp_path / "tides/SKILL.md").write_text("---\nname: tides\ndescription: When it turns.\n---\nAt noon.\n")
    mcp = f"near={shlex.join([sys.executable, mcp_server.__file__])}"
    prompt = 'SYSTEM\nTOOL mcp__near__echo {"text": "ahoy"}'
    said = sandlot("run -a amp --yes --skill tides --system-prompt Whisper.", "--mcp", mcp, prompt)
    assert [text for text in ("Whisper.", "When it turns.", "RESULT ahoy") if text not in said] == []


def test_a_plan_structured_output_and_a_budget(sandlot, tmp_path):
    assert "Step one." in sandlot("run -a amp --mode plan --yes", "PLAN Step one.\nWRITE done.txt yes")
    assert (tmp_path / "done.txt").exists()
    prompt = 'SAY Not JSON.\nNEXT\nSAY Here: {"n": 1}'
    assert sandlot('run -a amp --output-schema {"type":"object"}', prompt) == '{"n": 1}\n'
    assert "max_tokens is 5" in sandlot("run -a fake --max-tokens 5", "USAGE 9 9", code=1)


def test_a_running_turn_is_steered_and_its_question_answered(sandlot, server):
    session = server.session()
    turn = session.start("ASK multi")
    session.wait_for("question_asked", turn=turn)
    sandlot(f"sessions steer {session.id}", "SAY steered")
    sandlot(f"sessions answer {session.id} red,blue")
    assert session.finish(turn).text == 'answer ["red", "blue"]steered'


def test_a_session_is_forked_moved_and_swapped(sandlot, server):
    session = server.session("codex")
    first = session.run("SAY one").turn
    session.ask("SAY two")
    sandlot(f"sessions fork {session.id} --turn {first.id} --id branch")
    sandlot("sessions export branch --output branch.zip")
    sandlot("sessions import branch.zip --id moved")
    assert sandlot("run --session moved RECALL") == "SAY one\n"
    sandlot("sessions update moved --agent fake")
    assert "Assistant: one" in sandlot("run --session moved ECHO")
    assert "## Agent\n\none" in sandlot("sessions export branch --format markdown")


def test_compaction(sandlot, server):
    session = server.session("amp")
    session.ask("SAY A long story.")
    assert "stays as it was" in sandlot(f"sessions compact {session.id}", "FAIL 429", code=1)
    assert sandlot(f"sessions compact {session.id}", "SAY In short.") == "In short.\n"
    memory = session.ask("RECALL")
    assert "In short." in memory and "A long story." not in memory
