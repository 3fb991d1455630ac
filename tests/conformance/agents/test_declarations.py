"""Every feature has its test, and what an agent lacks is refused or absent."""

import importlib
import pkgutil

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from tests.conformance.agents.subjects import AGENTS, SKILL, features_of
from tests.conformance.agents.test_inputs import PNG
from tests.support.driver import refused

lacks = pytest.mark.lacks


def marks_of_each_test(name):
    package = importlib.import_module(__package__)
    for module in pkgutil.iter_modules(package.__path__, f"{__package__}."):
        for test in vars(importlib.import_module(module.name)).values():
            for mark in getattr(test, "pytestmark", ()) if hasattr(test, "__code__") else ():
                if mark.name == name:
                    yield set(mark.args)


@pytest.mark.parametrize("name", AGENTS)
def test_every_feature_is_tested_on_every_agent_one_way_or_the_other(name):
    declared = features_of(name).keys()
    exercised = {
        feature for needed in marks_of_each_test("needs") if declared >= needed for feature in needed
    }
    assert exercised == declared
    assert set(Feature) - declared <= set().union(*marks_of_each_test("lacks"))


def test_the_server_lists_the_features_that_chose_these_tests(agent):
    listed = {each.id: each for each in agent.server.stub.ListAgents(pb.ListAgentsRequest()).agents}
    assert listed[agent.id].features == dict.fromkeys(Feature, pb.Agent.UNSUPPORTED) | agent.features


def unsupported(feature):
    return refused("INVALID_ARGUMENT", "UNSUPPORTED_FEATURE", saying=repr(feature))


def refuses_setting(feature, **setting):
    @lacks(feature)
    def test(agent, session):
        with unsupported(feature):
            agent.server.session(agent.id, **setting)
        with unsupported(feature):
            session.update(**setting)

    return test


test_a_model_is_refused = refuses_setting("model", model="any")
test_an_effort_is_refused = refuses_setting("effort", effort="low")
test_a_system_prompt_is_refused = refuses_setting("system_prompt", system_prompt="Be brief.")
test_plan_mode_is_refused = refuses_setting("plan_mode", mode="PLAN")
test_skills_are_refused = refuses_setting("skills", skills=[SKILL])
test_stdio_mcp_is_refused = refuses_setting("mcp_stdio", mcp_servers=[{"name": "a", "command": ["false"]}])
test_http_mcp_is_refused = refuses_setting(
    "mcp_http", mcp_servers=[{"name": "a", "url": "http://127.0.0.1:1"}]
)
test_a_cost_budget_is_refused = refuses_setting("cost", budget={"max_cost_usd": 1})
test_a_token_budget_is_refused = refuses_setting("usage", budget={"max_tokens": 1})


@lacks("images")
def test_an_image_is_refused(session):
    with unsupported("images"):
        session.start("SAY hello", attachments=[{"data": PNG}])


@lacks("list_models")
def test_listing_models_is_refused(agent):
    with unsupported("list_models"):
        agent.server.stub.ListModels(pb.ListModelsRequest(agent_id=agent.id))


@lacks("fork")
def test_a_fork_is_refused(session):
    session.ask("SAY hello")
    with unsupported("fork"):
        session.fork()


def offers_no_tool(feature, directive):
    """No request can ask for these, so the model must not be given a tool that would do nothing or hang."""

    @lacks(feature)
    def test(session):
        assert session.ask(directive) == f"NO_TOOL {directive.split()[0]}"

    return test


test_no_question_can_be_asked = offers_no_tool("questions", "ASK")
test_no_to_do_list_can_be_made = offers_no_tool("todos", "TODO")
test_no_sub_agent_can_be_started = offers_no_tool("subagents", "AGENT SAY hello")


@lacks("text_deltas")
def test_a_message_comes_whole(session):
    assert [delta.text for delta in session.run("SAY All at once.").all("item_delta")] == ["All at once."]
