"""Pi's command line and settings. Those that hold secrets go to our extension, and into no file."""

import json
import posixpath
from collections.abc import Mapping
from importlib.resources import files
from typing import NamedTuple

from sandlot import v1 as pb
from sandlot_server.agents import question_tool
from sandlot_server.agents.contract import MCP_CALL_SECONDS, Json, Launch, Setup
from sandlot_server.agents.mapping import refuse_backslash
from sandlot_server.agents.pi.tools import TODO_TOOL
from sandlot_server.config import Api
from sandlot_server.models.defaults import DEFAULT_MODELS, NO_REASONING, effort_for
from sandlot_server.models.endpoint import MODEL_CALL_SECONDS

AGENT_FOLDER = ".pi/agent"
SESSIONS = f"{AGENT_FOLDER}/sessions"
EFFORTS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
UNLISTED = "sandlot"  # the provider of a model that is not in Pi's catalog

_EXTENSION = f"{AGENT_FOLDER}/sandlot.mjs"
_SYSTEM_PROMPT = f"{AGENT_FOLDER}/APPEND_SYSTEM.md"
_PATIENCE = {"httpIdleTimeoutMs": MODEL_CALL_SECONDS * 1000}
_SETTINGS = {
    "cacheWarming": "off",  # it calls the model between turns
    "enableInstallTelemetry": False,
    "retry": {"maxRetries": 3, "baseDelayMs": 500},
    "steeringMode": "all",
    "transport": "sse",
}


class Vendor(NamedTuple):
    api: str  # Pi's name for it
    provider: str  # whose models Pi's catalog has for this API, if anyone's
    path: str = ""  # what Pi expects after the base URL


VENDORS: Mapping[Api, Vendor] = {
    "anthropic-messages": Vendor("anthropic-messages", "anthropic"),
    "openai-responses": Vendor("openai-responses", "openai"),
    "openai-chat": Vendor("openai-completions", ""),
    "gemini": Vendor("google-generative-ai", "google", "/v1beta"),
}


def launch(setup: Setup) -> Launch:
    refuse_backslash(setup.home)
    session = setup.session
    argv = [*setup.command, "--mode", "rpc", "--offline", "--no-context-files"]
    if session.trust_workspace:
        # Or the workspace's file of that name would take the place of ours.
        argv += ["--approve", "--append-system-prompt", f"{setup.home}/{_SYSTEM_PROMPT}"]
    else:  # the workspace's extensions could run tools without asking
        argv += ["--no-approve", "--no-extensions", "-e", "builtin:mcp"]
    argv += ["-e", f"{setup.home}/{_EXTENSION}"]
    argv += ["--session-dir", f"{setup.home}/{SESSIONS}", *_resume_arguments(setup)]
    if session.model and not setup.endpoint:
        argv += ["--model", session.model]
    settings = {
        "providers": _providers(setup),
        "mcpServers": {server.name: _mcp_server(server) for server in session.mcp_servers},
        "questionTool": {
            "name": question_tool.NAME,
            "description": question_tool.DESCRIPTION,
            "parameters": question_tool.SCHEMA,
        },
        "todoTool": TODO_TOOL,
    }
    env = {
        "PI_CODING_AGENT_DIR": f"{setup.home}/{AGENT_FOLDER}",
        "SANDLOT_PI_SETTINGS": json.dumps(settings),
    }
    home_files = {
        _EXTENSION: files(__package__).joinpath("extension.mjs").read_text(encoding="utf-8"),
        f"{AGENT_FOLDER}/settings.json": json.dumps(_SETTINGS | (_PATIENCE if setup.endpoint else {})),
        _SYSTEM_PROMPT: session.system_prompt,
    }
    return Launch(argv, env, home_files)


def model_of(setup: Setup) -> str:
    assert setup.endpoint
    return setup.session.model or setup.endpoint.model or DEFAULT_MODELS[setup.endpoint.api]


def resume_token(session_file: str, cwd: str) -> str:
    return f"{posixpath.basename(session_file)} {cwd}"


def _resume_arguments(setup: Setup) -> list[str]:
    if not setup.resume_token:
        return []
    name, _, cwd = setup.resume_token.partition(" ")
    # Pi resumes a session in the folder where it began, so only a fork can move it.
    flag = "--session" if cwd == setup.session.cwd else "--fork"
    return [flag, f"{setup.home}/{SESSIONS}/{posixpath.basename(name)}"]


def _providers(setup: Setup) -> Json:
    if not (endpoint := setup.endpoint):
        return {}
    vendor, name = VENDORS[endpoint.api], model_of(setup)
    access = {"baseUrl": endpoint.base_url.rstrip("/") + vendor.path, "apiKey": _literal(endpoint.api_key)}
    model = {
        "id": name,
        "name": name,
        "input": ["text", "image"],
        "reasoning": bool(setup.session.effort),
        "thinkingLevelMap": {"xhigh": "xhigh", "max": "max"},
        "contextWindow": 128_000,
        "maxTokens": 16_384,
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
    }
    if effort_for(endpoint.api, name, setup.session.effort) == NO_REASONING:
        # Pi says "none" only for a model that can reason, and whose one level is off.
        model |= {"reasoning": True, "thinkingLevelMap": dict.fromkeys(EFFORTS) | {"off": NO_REASONING}}
    providers: Json = {UNLISTED: {**access, "api": vendor.api, "models": [model]}}
    return {**providers, vendor.provider: access} if vendor.provider else providers


def _mcp_server(server: pb.McpServer) -> Json:
    if server.url:
        transport: Json = {"url": server.url, "headers": _literals(server.headers)}
    else:
        program, *arguments = server.command
        transport = {"command": program, "args": arguments, "env": _literals(server.env)}
    return {**transport, "exposure": "direct", "timeout": MCP_CALL_SECONDS}


def _literals(values: Mapping[str, str]) -> Json:
    return {name: _literal(value) for name, value in values.items()}


def _literal(value: str) -> str:
    """Pi would expand `$NAME`, and run `!command`."""
    return value.replace("$", "$$").replace("!", "$!")
