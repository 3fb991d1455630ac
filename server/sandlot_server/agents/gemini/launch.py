"""Starts Gemini CLI so that every tool asks, whatever is in the workspace.

It starts MCP servers only in a folder that it trusts, but then it obeys that folder's settings, whose hooks
and servers run without asking. `--skip-trust` takes effect after the settings are first read, and
`session/load`, unlike `session/new`, keeps those. So a new session is an empty chat that is loaded.
"""

import json
import re
from functools import partial
from importlib import resources

from sandlot_server.agents.contract import ATTACHMENTS, Json, Launch, Setup
from sandlot_server.agents.gemini.compaction import open_watching_chat
from sandlot_server.agents.gemini.mcp_failures import LOG_FILE, open_watching_log
from sandlot_server.agents.json_lines import open_json_lines
from sandlot_server.agents.mapping import refuse_backslash, refuse_path, refuse_url_escape
from sandlot_server.models.defaults import DEFAULT_MODELS
from sandlot_server.models.endpoint import MODEL_CALL_SECONDS

# Chats are filed under a name for the workspace. A fixed one lets them move to another workspace.
_PROJECT = "workspace"
CHATS = f".gemini/tmp/{_PROJECT}/chats"
CHAT_ID = "5a4d1070-0000-4000-8000-000000000001"  # a HOME holds one conversation

# Node runs these before Gemini CLI. By their paths under HOME.
_PRELOADS = {
    ".gemini/preload.cjs": resources.files(__package__) / "preload.cjs",
    ".gemini/background_jobs.cjs": resources.files("sandlot_server.agents") / "background_jobs.cjs",
}
_POLICY_FILE = ".gemini/ask.toml"
_POLICY = """\
# Over ACP, a sub-agent's work and its requests for permission reach nobody.
[[rule]]
toolName = "invoke_agent"
decision = "deny"
priority = 999

# A rule with no pattern would let through the commands that Gemini CLI takes to be safe.
[[rule]]
toolName = "run_shell_command"
argsPattern = "command"
decision = "ask_user"
priority = 999

[[rule]]
toolName = "*"
decision = "ask_user"
priority = 998
"""


def launch(setup: Setup) -> Launch:
    session = setup.session
    refuse_backslash(setup.home)
    refuse_url_escape(session.cwd)
    refuse_path(
        session.cwd, r'/(?=[^/]{21})[^/]*("|\.\.\.)', 'its tools refuse a long name with `"` or `...`'
    )
    argv = [*setup.command, "--acp", "--skip-trust", f"--admin-policy={setup.home}/{_POLICY_FILE}"]
    argv.append("--debug")  # only then does a command's result have its exit code
    # Its tools refuse any other folder. HOME is not spelt out, since the value is split at commas.
    argv.append(f"--include-directories=~/{ATTACHMENTS}")
    if model := _model(setup):
        argv.append(f"--model={model}")
    env = {"GEMINI_CLI_NO_RELAUNCH": "true", "NO_BROWSER": "true", "GOOGLE_GEMINI_BASE_URL": ""}
    env |= _preloading(setup)
    if session.trust_workspace:
        env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
    if setup.endpoint:
        env["GEMINI_API_HEADERS_TIMEOUT_MS"] = str(MODEL_CALL_SECONDS * 1000)  # the body gets as long
    files = {
        **{path: source.read_text(encoding="utf-8") for path, source in _PRELOADS.items()},
        ".gemini/settings.json": json.dumps(_settings(setup)),
        ".gemini/projects.json": json.dumps({"projects": {session.cwd: _PROJECT}}),
        ".gemini/GEMINI.md": _without_imports(session.system_prompt),
        _POLICY_FILE: _POLICY,
        f"{ATTACHMENTS}/.keep": "",
    }
    if not setup.resume_token:
        chat = {"sessionId": CHAT_ID, "projectHash": _PROJECT, "kind": "main"}
        files[f"{CHATS}/session-new-{CHAT_ID[:8]}.jsonl"] = json.dumps(chat) + "\n"
    if not session.mcp_servers:
        return Launch(argv, env, files, partial(open_watching_chat, open_json_lines, CHATS))
    env["GEMINI_DEBUG_LOG_FILE"] = f"{setup.home}/{LOG_FILE}"
    return Launch(argv, env, files | {LOG_FILE: ""}, partial(open_watching_chat, open_watching_log, CHATS))


def _preloading(setup: Setup) -> dict[str, str]:
    session = setup.session
    given = session.env.get("NODE_OPTIONS") or setup.config.env.get("NODE_OPTIONS", "")
    quoted = (re.sub(r'["\\]', r"\\\g<0>", f"{setup.home}/{path}") for path in _PRELOADS)
    settings = {"root": setup.repository.root, "trusted": session.trust_workspace, "nodeOptions": given}
    return {
        "NODE_OPTIONS": " ".join([*(f'--require "{path}"' for path in quoted), given]),
        "SANDLOT_GEMINI_PRELOAD": json.dumps(settings),
    }


def _without_imports(text: str) -> str:
    """After a space, an @ would import a file, but not in a block of code."""
    if not re.search(r"(?<!\S)@", text):
        return text
    fence = "```" + max(re.findall("`+", text), key=len, default="")
    return f"{fence}markdown\n{text}\n{fence}"


def _model(setup: Setup) -> str:
    endpoint = setup.endpoint
    if setup.session.model or endpoint is None:
        return setup.session.model
    # Gemini CLI's own default is a router, which needs several of Google's models, and knows retired ones.
    return endpoint.model or DEFAULT_MODELS["gemini"]


def _settings(setup: Setup) -> Json:
    # For a model that it does not know, it would ask another for the summary, which the endpoint may lack.
    aliases = (
        {"chat-compression-default": {"modelConfig": {"model": model}}} if (model := _model(setup)) else {}
    )
    return {
        "modelConfigs": {"customAliases": aliases},
        "general": {
            "enableAutoUpdate": False,
            "enableAutoUpdateNotification": False,
            "maxAttempts": 3,
            "plan": {"enabled": False},
            "sessionRetention": {"enabled": False},
            "topicUpdateNarration": False,
        },
        "privacy": {"usageStatisticsEnabled": False},
        # With no method chosen it asks for one, and so gets the key where its commands cannot read it.
        "security": {"auth": {} if setup.endpoint else {"selectedType": "oauth-personal"}},
        "advanced": {"ignoreLocalEnv": True},
        "tools": {"shell": {"enableInteractiveShell": False}},
        "useWriteTodos": False,  # the list is not shown over ACP
    }
