"""The conformance suite uses the first model API of each agent. These are the others that it declares."""

from pathlib import Path

import pytest

from sandlot_server.agents.catalog import BUILT_IN, Catalog
from sandlot_server.models.defaults import DEFAULT_MODELS
from sandlot_server.models.scripted import CACHED_INPUT_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS
from tests.models.test_defaults import RETIRING
from tests.support.driver import refused, select

CATALOG = Catalog({}, Path(), {})
OTHERS = [(agent, api) for agent in BUILT_IN for api in CATALOG.get(agent).apis[1:]]
GPT_4O_CALL_USD = (60 * 2.5 + 40 * 1.25 + 20 * 10) / 1e6  # at its list prices


@pytest.mark.parametrize(("agent", "api"), OTHERS)
@pytest.mark.slow
def test_a_turn_with_a_tool_call(start_server, model_url, agent, api):
    url = f"{model_url}/v1" if api.startswith("openai") else model_url
    server = start_server(f'[endpoints.only]\napi = "{api}"\nbase_url = "{url}"\nmodel = "gpt-4o"\n')
    session = server.session(agent, endpoint="only")
    result = session.run("RUN echo $((6 * 7))", "ALLOW_ONCE")
    assert result.outcome == "COMPLETED", result.turn.error
    assert "42" in result.text
    usage = result.turn.usage
    counts = usage.input_tokens, usage.cached_input_tokens, usage.output_tokens
    assert counts == (2 * INPUT_TOKENS, 2 * CACHED_INPUT_TOKENS, 2 * OUTPUT_TOKENS)
    assert usage.cost_usd == pytest.approx(2 * GPT_4O_CALL_USD), (
        "also where the agent does not know the model"
    )
    assert select(session.events(), "unmapped") == []


@pytest.mark.parametrize(("agent", "api"), [(it, api) for it in BUILT_IN for api in CATALOG.get(it).apis])
@pytest.mark.slow
def test_the_default_model_is_current_and_can_call_tools(server_with, model_url, agent, api):
    """As on OpenAI's own, GPT models on `openai-chat` refuse tools unless reasoning is off."""
    config = "".join(
        f'[endpoints.{it}]\napi = "{it}"\nbase_url = "{model_url}{"/v1" * it.startswith("openai")}"\n'
        for it in DEFAULT_MODELS
    )
    model = server_with(config).session(agent, endpoint=api).ask("RUN true\nMODEL").split()[0]
    assert model not in RETIRING
    assert model == DEFAULT_MODELS[api] or agent in ("claude", "codex")


def test_reasoning_that_would_rule_out_tools_is_refused_at_create(server_with):
    server = server_with('[endpoints.chat]\napi = "openai-chat"\nbase_url = "http://127.0.0.1:9/v1"\n')
    for settings in {"model": "gpt-6.1-sol"}, {"model": "gpt-6.1-terra", "effort": "high"}:
        with refused("INVALID_ARGUMENT", "INCOMPATIBLE_ENDPOINT", "openai-responses"):
            server.session("builtin", endpoint="chat", **settings)
