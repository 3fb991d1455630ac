"""Other people's ACP agents, as the manual configures them, in the default sandbox and in bubblewrap."""

import pytest

from sandlot_server.models.scripted import INPUT_TOKENS
from tests.support import other_agents
from tests.support.container_engine import require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("other agents")]

DENY_COMMANDS = {"default_action": "ALLOW", "rules": [{"action": "DENY", "category": "COMMAND"}]}


@pytest.fixture
def server(server_with):
    return server_with(other_agents.config())


@pytest.mark.parametrize("agent", ["claude-acp", "qwen", "pi-acp"])
@pytest.mark.parametrize("provider", ["", "bubblewrap"])
def test_it_works_on_an_endpoint_and_its_budget_holds(server, agent, provider):
    require({"bwrap": "bubblewrap"} if provider else {})
    session = server.session(agent, sandbox={"provider": provider})
    result = session.run("RUN echo made | tee file\nSAY done", "ALLOW_ONCE")
    assert (result.outcome, result.text) == ("COMPLETED", "done"), result.turn.error
    [call] = (item.tool_call for item in result.items("tool_call"))
    assert (call.command.line, "made" in call.output) == ("echo made | tee file", True)
    shown = {item.tool_call.command.line for item in result.all("item_started")}
    assert "Terminal" not in shown
    assert [change.path for change in result.turn.file_changes] == ["file"]
    assert result.turn.usage.input_tokens >= 2 * INPUT_TOKENS
    stopped = session.run("RUN true\nRUN true\nHANG", "ALLOW_ONCE", budget={"max_tokens": 1})
    assert stopped.outcome == "LIMIT_REACHED LIMIT"


@pytest.mark.parametrize("agent", ["claude-acp", "qwen"])
def test_a_rule_and_plan_mode_hold(server, agent, tmp_path):
    (tmp_path / "kept").touch()
    session = server.session(agent, cwd=tmp_path, permission_policy=DENY_COMMANDS)
    assert session.run("RUN rm kept").outcome == "COMPLETED"
    session.update(mode="PLAN")
    session.run(f"WRITE {tmp_path}/new text", "DENY")
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_one_that_never_asks_is_stopped(server, tmp_path):
    session = server.session("pi-acp", cwd=tmp_path, permission_policy=DENY_COMMANDS)
    result = session.run("RUN true\nHANG")
    assert result.outcome == "FAILED AGENT_ERROR"
    assert "without asking, although rules[0]" in result.turn.error.message
