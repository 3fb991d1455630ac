import json

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.contract import Image, Prompt
from tests.agents.acp.driver import Driver, scripted

REMOTE = pb.McpServer(name="remote", url="http://127.0.0.1:1/mcp", headers={"X-Key": "k"})


def test_settings_reach_the_agent(tmp_path):
    local = pb.McpServer(name="local", command=["tool", "--stdio"], env={"A": "1"})
    with scripted(tmp_path, model="large", effort="high", mcp_servers=[local, REMOTE]) as agent:
        agent.run("SETTINGS", [Image("image/png", b"png")])
    assert json.loads(agent.said()[0]) == {
        "cwd": str(tmp_path),
        "model": "large",
        "effort": "high",
        "mode": "agent",
        "images": ["image/png"],
        "mcp_servers": [
            {"name": "local", "command": "tool", "args": ["--stdio"], "env": [{"name": "A", "value": "1"}]},
            {
                "type": "http",
                "name": "remote",
                "url": REMOTE.url,
                "headers": [{"name": "X-Key", "value": "k"}],
            },
        ],
    }


@pytest.mark.parametrize(
    ("quirks", "settings", "kind", "words"),
    [
        ("", {"model": "lage"}, "START_FAILED", "Did you mean large?"),
        ("", {"effort": "max"}, "START_FAILED", "high, low"),
        ("bare", {"model": "large"}, "START_FAILED", "no choice of model"),
        ("bare", {"effort": "high"}, "START_FAILED", "no choice of effort"),
        ("bare", {"mcp_servers": [REMOTE]}, "START_FAILED", "Give remote a command"),
        ("v2", {}, "START_FAILED", "version 2"),
        ("refuse", {}, "START_FAILED", "told to refuse"),
        ("auth", {}, "AUTH", "Authentication required"),
        ("auth", {"token": "old"}, "AUTH", "Authentication required"),
    ],
)
def test_what_the_agent_lacks_fails_the_start(tmp_path, quirks, settings, kind, words):
    with scripted(tmp_path, quirks, **settings) as agent:
        name, error = agent.started
    assert (name, pb.TurnError.Kind.Name(error.kind)) == ("fail", kind)
    assert words in error.message


def test_an_image_for_an_agent_that_takes_none_fails_the_turn(tmp_path):
    with scripted(tmp_path, "bare") as agent:
        agent.translator.prompt(Prompt("look", [Image("image/png", b"png")]))
    [(reason, error)] = agent.all("finish")
    assert reason == pb.Turn.FAILED and "no images" in error.message


@pytest.mark.parametrize(("quirks", "method"), [("", "session/load"), ("resume", "session/resume")])
def test_resume_restores_memory_and_repeats_neither_history_nor_cost(tmp_path, quirks, method):
    with scripted(tmp_path) as first:
        first.run("USAGE 10 1 0 0.5")
    with scripted(tmp_path, quirks, token=first.all("remember")[-1][0]) as second:
        second.run("RECALL\nUSAGE 10 1 0 0.75")
    assert second.sent[1]["method"] == method
    assert second.said() == ["USAGE 10 1 0 0.5"]
    assert second.all("settle_usage")[0][0].cost_usd == 0.75


@pytest.mark.parametrize(("quirks", "words"), [("bare", "neither"), ("", "no session gone")])
def test_a_session_that_cannot_be_resumed_is_forgotten(tmp_path, quirks, words):
    with scripted(tmp_path, quirks, token="gone") as agent:
        name, reason = agent.started
    assert name == "forget" and words in reason


def test_models_are_listed_from_config_options(tmp_path):
    with scripted(tmp_path) as agent:
        agent.translator.list_models()
    [(models,)] = agent.all("offer_models")
    assert [(model.id, model.efforts) for model in models] == [("small", ["low", "high"]), ("large", [])]


@pytest.mark.parametrize(
    ("offer", "method"),
    [
        ({"models": {"currentModelId": "a", "availableModels": [{"modelId": "b"}]}}, "session/set_model"),
        (
            {"configOptions": [{"id": "model", "options": [{"group": "g", "options": [{"value": "b"}]}]}]},
            "session/set_config_option",
        ),
    ],
)
def test_other_ways_to_offer_models(offer, method):
    agent = Driver(model="b")
    agent.translator.start()
    agent.reply({})
    agent.reply({"sessionId": "s", **offer})
    assert agent.sent[-1]["method"] == method and "b" in agent.sent[-1]["params"].values()
    assert not agent.all("ready")
    agent.reply(error={"code": -32603, "message": "not on your plan"})
    assert "not on your plan" in agent.all("fail")[0][0].message
