"""Sandlot's knowledge of hosted models, against the data that comes with pydantic-ai."""

import re
import subprocess
from typing import get_args

import pytest
from pydantic_ai.models import KnownModelName
from pydantic_ai.providers import _model_deprecations as deprecations
from pydantic_ai.providers.openai import OpenAIProvider

from sandlot_server.config import Api
from sandlot_server.errors import InvalidArgument
from sandlot_server.models.defaults import DEFAULT_MODELS, effort_for
from tests.support.manual import ROOT

KNOWN = {
    name.partition(":")[2]
    for name in get_args(KnownModelName.__value__)
    if name.startswith(("anthropic:", "openai:", "google:"))
}
RETIRING = {
    model for name, table in vars(deprecations).items() if name.endswith("_DEPRECATIONS") for model in table
}


def test_every_api_has_a_default_that_is_current():
    assert "gpt-5" in RETIRING
    assert set(DEFAULT_MODELS) == set(get_args(Api))
    assert set(DEFAULT_MODELS.values()) <= KNOWN - RETIRING
    for api, model in DEFAULT_MODELS.items():
        effort_for(api, model, "")


def test_no_page_example_or_adapter_names_a_retiring_model():
    places = "README.md", "docs", "examples", "deploy", "server/sandlot_server/agents"
    pattern = r"\b(claude|gpt|gemini)-[a-z0-9.-]*[a-z0-9]"
    found = subprocess.check_output(["git", "grep", "-IoE", pattern, "--", *places], cwd=ROOT, text=True)
    assert [line for line in found.splitlines() if line.partition(":")[2] in RETIRING] == []


@pytest.mark.parametrize("model", sorted(name for name in KNOWN if re.match(r"gpt-\d", name)))
def test_a_gpt_model_never_gets_tools_with_reasoning_on_chat_completions(model):
    profile = OpenAIProvider.model_profile(model)
    assert profile["openai_chat_function_tools_require_reasoning_off"]
    assert effort_for("openai-responses", model, "high") == "high"
    with pytest.raises(InvalidArgument, match="openai-responses"):
        effort_for("openai-chat", model, "high")
    if profile["openai_supports_reasoning_effort_none"]:
        assert effort_for("openai-chat", model, "") == "none"
    else:
        with pytest.raises(InvalidArgument, match="can stop reasoning"):
            effort_for("openai-chat", model, "")


@pytest.mark.parametrize("model", ["gpt-oss:20b", "qwen3", "openai/gpt-6.1-sol"])
def test_other_models_and_gateways_keep_their_effort(model):
    assert [effort_for("openai-chat", model, effort) for effort in ("", "high")] == ["", "high"]
