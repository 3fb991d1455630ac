"""A mistake in a profile stops the server, naming its file, key and cause."""

import codecs
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandlot_server.agents.catalog import Catalog
from sandlot_server.config import load_config
from sandlot_server.errors import InvalidArgument
from sandlot_server.models.endpoints import Endpoints
from sandlot_server.settings.profile_checks import check_profiles
from sandlot_server.settings.profiles.library import Profiles


def load(path):
    profiles = Profiles(load_config(path).profiles, path)
    catalog, endpoints = Catalog({}, Path(path.parent), {}), Endpoints({}, {})
    check_profiles(SimpleNamespace(profiles=profiles, catalog=catalog, endpoints=endpoints, known_secrets=()))
    return profiles


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('efort = "x"', "profiles.p.efort: unknown key. Did you mean effort?"),
        ('state = "IDLE"', "profiles.p.state: unknown key."),
        ('id = "x"', "profiles.p.id: only the caller"),
        ("model = 5", "profiles.p.model: expected text in quotes, not 5."),
        ("env = { A = 1 }", "profiles.p.env.A: expected text."),
        ('mode = "plna"', "profiles.p.mode: 'plna' is unknown. Did you mean plan?"),
        ("budget.max_tokens = true", "profiles.p.budget.max_tokens: expected a whole number"),
        ('budget.max_working_time = "soon"', "profiles.p.budget.max_working_time: 'soon' is not a duration."),
        ('skills = "x"', "profiles.p.skills: expected a list"),
        ('budget.max_working_time = "9999999d"', "max_working_time: '9999999d' is not a duration."),
        ('examples = [{ prompt = "x" }]', "profiles.p.examples[0].answer: it is missing."),
        ("max_examples = 21", "profiles.p.max_examples: it must be from 0 to 20."),
        ('prompt_template = "a\\n{{ prompt "', "profiles.p.prompt_template: line 2 of the template"),
        (
            'prompt_template = "{{ prompt | nope }}"',
            "profiles.p.prompt_template: line 1 of the template: No filter",
        ),
        ('prompt_template = "{{ promt }}"', "profiles.p.prompt_template: it would drop the caller's prompt."),
        ("prompt_template = \"{% include 'x' %}\"", "profiles.p.prompt_template: a template cannot load"),
        ('agent = "cluade"', "profiles.p.agent: There is no agent 'cluade'. Did you mean claude?"),
        ('agent = "codex"\nendpoint = "google"', "profiles.p.endpoint: The endpoint google speaks gemini"),
        ('agent = "codex"\nretry_policy.max_retries = 99', "profiles.p: retry_policy.max_retries must be"),
        (
            'agent = "codex"\nretry_policy.fallbacks = [{ agent = "x" }]',
            "profiles.p: retry_policy.fallbacks[0]: There is no agent 'x'.",
        ),
        ('routes = [{ profile = "q" }]', "profiles.p.routes[0].profile: there is no such profile."),
        (
            'routes = [{ profile = "p", max_prompt_chars = -1 }]',
            "routes[0].max_prompt_chars: it must be zero",
        ),
        (
            'routes = [{ profile = "q" }]\n[profiles.q]\nenv = { A = "b" }',
            "so profiles.q.env would be dropped.",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, text, expected):
    (path := tmp_path / "sandlot.toml").write_text(f"[profiles.p]\n{text}\n")
    with pytest.raises(InvalidArgument) as caught:
        load(path)
    assert caught.value.message.startswith(f"{path}: profiles.p")
    assert expected in caught.value.message


def test_keys_and_secrets_that_callers_can_bring_are_no_mistake(tmp_path):
    (path := tmp_path / "sandlot.toml").write_text(
        '[profiles.p]\nagent = "claude"\nretry_policy.fallbacks = [{ agent = "codex" }]\n'
        'mcp_servers = [{ name = "a", command = ["a"], env = { KEY = "${THEIRS}" } }]'
    )
    assert load(path).get("p").session.agent == "claude"


def test_a_file_as_windows_saves_it(tmp_path):
    text = '[Profiles.p]\r\n\r\nSystemPrompt = """a\r\nb"""\r\nMODE = "Plan"\r\ncwd = "here"\r\n'
    (path := tmp_path / "sandlot.toml").write_bytes(codecs.BOM_UTF8 + text.encode())
    session = load(path).get("p").session
    assert (session.system_prompt, session.mode, session.cwd) == (
        "a\nb",
        session.PLAN,
        str(tmp_path / "here"),
    )


def test_the_server_does_not_start(tmp_path, sandlot_command):
    (path := tmp_path / "sandlot.toml").write_text('[profiles.p]\nsandbox.provider = "dokcer"\n')
    ran = sandlot_command("serve", "--config", path, "--listen", "127.0.0.1:0", "--http", "off")
    assert ran.returncode == 1
    assert ran.stderr.startswith(
        f"sandlot: {path}: profiles.p.sandbox.provider: There is no sandbox provider"
    )
