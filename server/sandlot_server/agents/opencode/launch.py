"""Turns a session's settings into OpenCode's configuration."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib import resources
from urllib.parse import quote

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import MCP_CALL_SECONDS, Channel, Json, Launch, Setup, Spawner
from sandlot_server.agents.mapping import refuse_path, refuse_url_escape
from sandlot_server.agents.opencode.catalogue import catalogue_of
from sandlot_server.config import Api
from sandlot_server.errors import InvalidArgument
from sandlot_server.models.defaults import DEFAULT_MODELS, NO_REASONING, effort_for
from sandlot_server.models.endpoint import MODEL_CALL_SECONDS, Endpoint

DATABASE = ".local/share/opencode/opencode.db"
COMMAND_PREFIX = ":; "  # a command that does nothing; see plugin.js
PLAIN_EFFORT = "sandlot"  # the variant that hands `Session.effort` to the provider as it is

_CONFIG_FOLDER = ".config/opencode"
_PLUGIN = f"{_CONFIG_FOLDER}/sandlot.js"
_SYSTEM_PROMPT = f"{_CONFIG_FOLDER}/system-prompt.md"
_JOBS = "background_jobs.cjs"  # which the plug-in imports
_CATALOGUE = f"{_CONFIG_FOLDER}/catalogue.json"
_UNLISTED = "sandlot"  # a provider that is not in the catalogue
_PRIVATE_VARIABLES = ("OPENCODE_CONFIG_CONTENT", "OPENCODE_SERVER_PASSWORD")

_SWITCHES = (
    # With these it finds nothing in the workspace by itself. What is trusted there is named to it.
    "OPENCODE_DISABLE_PROJECT_CONFIG",
    "OPENCODE_DISABLE_EXTERNAL_SKILLS",
    "OPENCODE_DISABLE_AUTOUPDATE",
    "OPENCODE_DISABLE_MODELS_FETCH",
    "OPENCODE_DISABLE_LSP_DOWNLOAD",
    "OPENCODE_DISABLE_EMBEDDED_WEB_UI",
    "OPENCODE_DISABLE_FFF",  # indexes the workspace, for a file picker
    "OPENCODE_EXPERIMENTAL_DISABLE_FILEWATCHER",
)

_PERMISSIONS = {
    "*": "ask",
    "task": "ask",  # a sub-agent gets this tool only if it is named
    "question": "allow",
    "todowrite": "allow",
    # These two are second requests about a call that asks anyway.
    "external_directory": "allow",
    "doom_loop": "allow",
    "plan_enter": "deny",
    "plan_exit": "deny",
}


@dataclass(frozen=True)
class Provider:
    id: str  # where it is one of OpenCode's own, the limits and prices of its models are known
    package: str  # built into the executable
    path: str  # what this package wants after the endpoint's base URL


PROVIDERS: dict[Api, Provider] = {
    "anthropic-messages": Provider("anthropic", "@ai-sdk/anthropic", "/v1"),
    "openai-responses": Provider("openai", "@ai-sdk/openai", ""),
    "openai-chat": Provider(_UNLISTED, "@ai-sdk/openai-compatible", ""),
    "gemini": Provider("google", "@ai-sdk/google", "/v1beta"),
}


def chosen_model(setup: Setup) -> tuple[str, str]:
    """The ids of the provider and the model. Both are empty if OpenCode is to choose."""
    if setup.endpoint:
        api = setup.endpoint.api
        return PROVIDERS[api].id, setup.session.model or setup.endpoint.model or DEFAULT_MODELS[api]
    provider, _, model = setup.session.model.partition("/")
    return provider, model


def launch(setup: Setup) -> Launch:
    refuse_url_escape(setup.session.cwd)
    refuse_url_escape(setup.home)
    refuse_path(setup.home, r"[\\?]", "it loads no plug-in from a path with a backslash or a `?`")
    env = dict.fromkeys(_SWITCHES, "1") | {
        "OPENCODE_CONFIG_CONTENT": _without_templates(json.dumps(_config(setup))),
        "OPENCODE_DB": f"{setup.home}/{DATABASE}",
        "XDG_CONFIG_HOME": f"{setup.home}/.config",
        "XDG_CACHE_HOME": f"{setup.home}/.cache",
    }
    if setup.endpoint:
        env["OPENCODE_DISABLE_DEFAULT_PLUGINS"] = "1"  # they serve logins
    if setup.session.trust_workspace:
        for path in setup.repository.named(".json", ".jsonc", "/.opencode"):  # the nearest of each counts
            env["OPENCODE_CONFIG_DIR" if path.endswith("/.opencode") else "OPENCODE_CONFIG"] = path
    files = {
        _PLUGIN: resources.files(__package__).joinpath("plugin.js").read_text(),
        f"{_CONFIG_FOLDER}/{_JOBS}": resources.files("sandlot_server.agents").joinpath(_JOBS).read_text(),
        _SYSTEM_PROMPT: setup.session.system_prompt,
        # Unless these two say that it is there, OpenCode fetches its plug-in kit from npm.
        f"{_CONFIG_FOLDER}/node_modules/.keep": "",
        f"{_CONFIG_FOLDER}/package-lock.json": json.dumps(
            {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
        ),
    }
    # With port 0 it takes a free port, and prints which.
    argv = [*setup.command, "serve", "--hostname", "127.0.0.1", "--port", "0"]
    return Launch(argv, env, files, partial(_open_channel, setup))


@asynccontextmanager
async def _open_channel(setup: Setup, spawner: Spawner) -> AsyncIterator[Channel]:
    from sandlot_server.agents.opencode.channel import open_channel  # imports aiohttp

    env = {}
    if catalogue := await anyio.to_thread.run_sync(_catalogue, setup):
        await spawner.home.files.write(_CATALOGUE, catalogue.encode())
        env["OPENCODE_MODELS_PATH"] = f"{setup.home}/{_CATALOGUE}"
    async with open_channel(spawner, env) as channel:
        yield channel


def _catalogue(setup: Setup) -> str | None:
    if not setup.endpoint:
        return None
    provider = PROVIDERS[setup.endpoint.api].id
    return "{}" if provider == _UNLISTED else catalogue_of(setup.command[0], provider)


def _config(setup: Setup) -> Json:
    trusted = setup.session.trust_workspace
    plugin_options = {
        "privateVariables": _PRIVATE_VARIABLES,
        "commandPrefix": COMMAND_PREFIX,
        "trusted": trusted,
        "permissions": _PERMISSIONS,
        "systemPrompt": f"{setup.home}/{_SYSTEM_PROMPT}",
    }
    config: Json = {
        "permission": _PERMISSIONS,
        "experimental": {"continue_loop_on_deny": True, "mcp_timeout": MCP_CALL_SECONDS * 1000},
        "subagent_depth": 2,
        # A title costs a model call. And "*" above would hand the read-only sub-agent the edit tools.
        "agent": {"title": {"disable": True}, "explore": {"permission": {"edit": "deny"}}},
        "plugin": [[f"file://{quote(setup.home)}/{_PLUGIN}", plugin_options]],
        "skills": {"paths": setup.repository.named("/skills") if trusted else []},
        "mcp": {server.name: _mcp_server(server) for server in setup.session.mcp_servers},
        "share": "disabled",
        "autoupdate": False,
        "snapshot": False,
        "formatter": False,
        "lsp": False,
    }
    provider, model = chosen_model(setup)
    if setup.endpoint:
        config["enabled_providers"] = [provider]
        config["provider"] = {provider: _provider(setup.endpoint, model, setup.session.effort)}
    elif provider and not model:
        raise InvalidArgument(
            "BAD_MODEL", f"With no endpoint, OpenCode's models are named PROVIDER/MODEL, not {provider}."
        )
    return config


def _provider(endpoint: Endpoint, model: str, effort: str) -> Json:
    provider = PROVIDERS[endpoint.api]
    # OpenCode refuses a model that its catalogue lacks or has retired, and keeps images from an unknown one.
    entry: Json = {"status": "active", "modalities": {"input": ["text", "image", "pdf"]}}
    if effort_for(endpoint.api, model, effort) == NO_REASONING:
        entry["options"] = _effort_options(endpoint.api, NO_REASONING)
    if effort:
        entry["variants"] = {PLAIN_EFFORT: _effort_options(endpoint.api, effort)}
    return {
        "npm": provider.package,
        "options": {
            "baseURL": endpoint.base_url.rstrip("/") + provider.path,
            "apiKey": endpoint.api_key,
            "headerTimeout": MODEL_CALL_SECONDS * 1000,
            "chunkTimeout": MODEL_CALL_SECONDS * 1000,
        },
        "models": {model: entry},
    }


def _effort_options(api: Api, effort: str) -> Json:
    match api:
        case "anthropic-messages":
            return {"effort": effort}
        case "openai-responses":
            return {"reasoningEffort": effort, "forceReasoning": True}
        case "openai-chat":
            return {"reasoningEffort": effort}
        case "gemini":
            return {"thinkingConfig": {"includeThoughts": True, "thinkingLevel": effort}}


def _mcp_server(server: pb.McpServer) -> Json:
    if server.url:
        return {"type": "remote", "url": server.url, "headers": dict(server.headers), "oauth": False}
    environment = dict.fromkeys(_PRIVATE_VARIABLES, "") | dict(server.env)
    return {"type": "local", "command": list(server.command), "environment": environment}


def _without_templates(config: str) -> str:
    """OpenCode replaces `{env:NAME}` and `{file:PATH}` before it parses the JSON."""
    return re.sub(r"\{(?=env:|file:)", r"\\u007b", config)
