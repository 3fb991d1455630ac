"""Codex's settings: those of the process in a file, and those of the session with its thread."""

import json
import re
from collections.abc import Sequence

from sandlot import v1 as pb
from sandlot_server.agents.contract import MCP_CALL_SECONDS, OWN_MCP_SERVER, Json, Launch, Setup
from sandlot_server.models.endpoint import MODEL_CALL_SECONDS

KEY_VARIABLE = "SANDLOT_MODEL_KEY"

_CONFIG = """\
check_for_update_on_startup = false
analytics = { enabled = false }
feedback = { enabled = false }
sandbox_mode = "danger-full-access"
allow_login_shell = false  # a login shell would replace the session's PATH
web_search = "cached"  # searches never ask, so they must not reach live pages

tools.update_plan.enabled = true
tools.experimental_request_user_input.enabled = false  # it does not wait for the answer, and ours does
features.apps = false
features.image_generation = false
features.plugins = false
features.omit_skill_descriptions = false
features.goals = false  # a goal starts turns by itself
features.shell_snapshot = false  # it writes the environment, with its secrets, to a file
features.unified_exec_tty = false  # what is typed into a running shell never asks
features.unbounded_connection_retries = false
"""

# A trusted workspace's rules let commands run unasked. The strictest wins, so each gets a twin that asks.
_ASKING = """\
def asking_rule(pattern, *arguments, **options):
    prefix_rule(pattern=pattern, decision="prompt")

"""


def launch(setup: Setup) -> Launch:
    env = {"CODEX_HOME": f"{setup.home}/.codex"}
    trusted, root = setup.session.trust_workspace, setup.repository.root or setup.session.cwd
    config = f"""{_CONFIG}\
features.hooks = {json.dumps(trusted)}
project_root_markers = {json.dumps([] if root == setup.session.cwd else [".git"])}
projects.{_toml(root)}.trust_level = "{"trusted" if trusted else "untrusted"}"
"""
    if endpoint := setup.endpoint:
        # The built-in provider would want the key in a file.
        env[KEY_VARIABLE] = endpoint.api_key
        config += f"""\
model_provider = "sandlot"
shell_environment_policy = {{ exclude = ["{KEY_VARIABLE}"], ignore_default_excludes = true }}

[model_providers.sandlot]
name = {_toml(endpoint.name)}
base_url = {_toml(endpoint.base_url)}
env_key = "{KEY_VARIABLE}"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 3  # for a reply that breaks off
stream_idle_timeout_ms = {MODEL_CALL_SECONDS * 1000}
"""
    rules = _ASKING + re.sub(r"\bprefix_rule\b", "asking_rule", "\n".join(setup.repository.texts)) + "\n"
    files = {".codex/config.toml": config, ".codex/rules/sandlot.rules": rules}
    return Launch([*setup.command, "app-server"], env, files)


def thread_settings(setup: Setup, skills_left_out: Sequence[str]) -> Json:
    """What both starting and resuming a thread take.

    There is no `cwd`: a thread started with one trusts the workspace, whose rules can switch asking off.
    """
    session = setup.session
    config: Json = {"mcp_servers": {server.name: _mcp_server(server) for server in session.mcp_servers}}
    if OWN_MCP_SERVER in config["mcp_servers"]:
        # Or a first turn might start without it.
        config["mcp_servers"][OWN_MCP_SERVER] |= {"required": True, "startup_timeout_sec": 120}
        # Called from JavaScript, a call that takes over 30 s would be left running for the model to poll.
        config["features.code_mode.direct_only_tool_namespaces"] = [f"mcp__{OWN_MCP_SERVER}"]
    config["project_doc_max_bytes"] = 0  # it would follow links out of the repository
    if skills_left_out:
        config["skills.config"] = [{"path": path, "enabled": False} for path in skills_left_out]
    if session.trust_workspace:
        config["bypass_hook_trust"] = True  # or each hook would wait for a review in Codex's own terminal
    if session.effort:
        config["model_reasoning_effort"] = session.effort
    return {
        "model": session.model or (setup.endpoint and setup.endpoint.model) or None,
        "modelProvider": "sandlot" if setup.endpoint else "openai",
        "approvalPolicy": "untrusted",  # the one policy that asks about every command and patch
        "sandbox": "danger-full-access",  # Sandlot's sandbox is the boundary, and Codex's fails inside one
        "developerInstructions": session.system_prompt or None,
        "config": config,
    }


def _mcp_server(server: pb.McpServer) -> Json:
    if server.url:
        transport: Json = {"url": server.url, "http_headers": dict(server.headers)}
    else:
        program, *arguments = server.command
        transport = {"command": program, "args": arguments, "env": dict(server.env)}
    return {**transport, "default_tools_approval_mode": "prompt", "tool_timeout_sec": MCP_CALL_SECONDS}


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
