import pytest

from sandlot import v1 as pb
from sandlot_server.settings import latency
from tests.support.server import install

CONFIG = """
[profiles.a]
[profiles.b]

[profiles.by-rule]
agent = "fake"
routes = [
  { profile = "a", labels = { tier = "gold" }, max_prompt_chars = 20 },
  { profile = "b", min_prompt_chars = 100 },
  { profile = "a", remaining_tokens_below = 500 },
  { profile = "b", remaining_cost_usd_below = 0.5 },
]

[profiles.sluggish]

[profiles.by-latency]
agent = "fake"
routes = [{ profile = "sluggish", max_latency = "20ms" }, { profile = "b" }]

[profiles.keyless]
agent = "claude"

[profiles.large]
agent = "codex"
endpoint = "scripted"
model = "large-model"

[profiles.small]
model = "small-model"

[profiles.real]
agent = "claude"
endpoint = "scripted"
routes = [{ profile = "large", min_prompt_chars = 100 }, { profile = "small" }]

[profiles.own]
agent = "builtin"
endpoint = "scripted"
model = "own-model"
routes = [{ profile = "small", min_prompt_chars = 100 }]
retry_policy.fallbacks = [{ model = "spare-model" }]

[profiles.hopeful]
agent = "fake"
routes = [{ profile = "keyless" }, { profile = "b" }]
"""


def start(server, profile, **fields):
    session = server.stub.CreateSession(
        pb.CreateSessionRequest(session=pb.Session(profile=profile, **fields))
    )
    return server.driver(session.id)


def route(session, prompt):
    result = session.run(prompt)
    assert result.outcome == "COMPLETED"
    return "".join(notice.detail.profile for notice in result.all("notice"))


def test_by_labels_and_prompt_size(configured):
    session = start(configured, "by-rule")
    assert [route(session, "SAY " + "x" * size) for size in (1, 95, 96)] == ["", "", "b"]
    session.update(labels={"tier": "gold", "other": "label"})
    assert [route(session, "SAY " + "x" * size) for size in (16, 17)] == ["a", ""]


@pytest.mark.parametrize(
    ("budget", "chosen"), [({"max_tokens": 1000}, "a"), ({"max_cost_usd": 1}, "b"), ({}, "")]
)
def test_by_remaining_budget(configured, budget, chosen):
    session = start(configured, "by-rule", budget=budget)
    assert route(session, "USAGE 500 100 0 0.6") == ""
    assert route(session, "USAGE 1 1 0 0.01") == chosen


def test_a_slow_profile_is_passed_over_in_every_session(configured):
    assert route(start(configured, "by-latency"), "SLEEP 0.05") == "sluggish"
    assert route(start(configured, "by-latency"), "SAY hi") == "b"


def test_latencies_are_a_median_and_expire(monkeypatch):
    seen = latency.Latencies()
    for seconds in (1, 90, 2):
        seen.add("a", seconds)
    assert (seen.median("a"), seen.median("b")) == (2, 0)
    monkeypatch.setattr(latency, "WINDOW_SECONDS", -1)
    assert seen.median("a") == 0


def test_a_route_without_its_key_is_passed_over_with_a_warning(configured):
    warning, chosen = start(configured, "hopeful").run("SAY hi").all("notice")
    assert (warning.kind, chosen.detail.profile) == (pb.Notice.WARNING, "b")
    assert "ANTHROPIC_API_KEY" in warning.message


def test_one_conversation_across_real_agents(configured):
    install("claude"), install("codex")
    session = start(configured, "real")
    assert session.ask("The word is swordfish.\nMODEL").startswith("small-model")
    answer = session.ask("x" * 100 + "\nMODEL\nRECALL")
    assert answer.startswith("large-model")
    assert "swordfish" in answer
    assert session.get().agent == "codex"


@pytest.mark.slow
def test_the_builtin_agent_keeps_its_memory_through_a_route_and_a_fallback(configured):
    session = start(configured, "own")
    assert session.ask("The word is swordfish." + "x" * 100 + "\nMODEL") == "small-model"
    answer = session.ask("FLAKY 1 401\nMODEL\nRECALL")
    assert answer.startswith("spare-model")
    assert ("swordfish" in answer, "sandlot-handover" in answer) == (True, False)
    assert session.ask("MODEL") == "own-model"
