"""A secret that is a model's key reaches an agent only by way of the endpoint that it works with."""

import pytest

from tests.support.driver import ALLOW_ALL
from tests.tools.mcp_client import Agent

# No turn here goes to `paid`.
CONFIG = """
[endpoints.paid]
api = "openai-chat"
base_url = "http://127.0.0.1:9"
api_key_env = "PAID_KEY"
model = "any"

[profiles.paying]
agent = "builtin"
endpoint = "paid"

[profiles.free]
agent = "builtin"
endpoint = "scripted"

[profiles.router]
routes = [{ profile = "paying", min_prompt_chars = 100000 }]
"""
SECRETS = {"PAID_KEY": "key-of-the-paid-endpoint\n", "OTHER": "another-secret"}
LIST = 'echo "${PAID_KEY:+key}/${OTHER:+other}" >> seen'


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({}, "key/other"),  # it is the project's own, say, and no model's
        ({"retry_policy": {"fallbacks": [{"endpoint": "paid"}]}}, "/other"),
        ({"profile": "router"}, "/other"),
        ({"delegation": {"profiles": ["paying"]}}, "/other"),
    ],
)
def test_the_key_of_a_fallback_a_route_or_a_child_is_kept_back(server_with, tmp_path, settings, seen):
    session = server_with(CONFIG).session(
        "builtin", cwd=tmp_path, secrets=SECRETS, permission_policy=ALLOW_ALL, **settings
    )
    session.ask(f"RUN {LIST}", check={"command": LIST})
    assert (tmp_path / "seen").read_text().split() == [seen, seen]


def test_a_child_gets_no_key_of_its_parents(server_with, tmp_path):
    parent = server_with(CONFIG).session(
        cwd=tmp_path, secrets=SECRETS, permission_policy=ALLOW_ALL, delegation={"profiles": ["free"]}
    )
    Agent(parent).call({"tasks": [{"profile": "free", "prompt": f"RUN {LIST}"}]}, "delegate").result()
    assert (tmp_path / "seen").read_text() == "/other\n"
