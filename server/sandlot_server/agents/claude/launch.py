"""The arguments, variables and files that start Claude Code."""

import json

from sandlot import v1 as pb
from sandlot_server.agents.contract import Launch, Setup
from sandlot_server.models.endpoint import MODEL_CALL_SECONDS

SYSTEM_PROMPT_FILE = ".claude/system-prompt.md"
SHELL_PREAMBLE_FILE = ".claude/shell-preamble.sh"

_SETTINGS = {
    "permissions": {"ask": ["*"]},  # outranks every allow rule, and covers read-only tools
    "useAutoModeDuringPlan": False,  # or a classifier decides instead of us
}

# The mode is the caller's to set, and timers would die with a process that is stopped when idle.
_WITHHELD_TOOLS = ("EnterPlanMode", "CronCreate", "CronDelete", "CronList", "ScheduleWakeup")

_ARGUMENTS = (
    "--print",
    "--verbose",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--include-partial-messages",
    "--forward-subagent-text",
    "--thinking-display=summarized",
    "--permission-prompt-tool=stdio",
    "--system-prompt-snapshot=off",  # or a resumed conversation would keep its first system prompt
    "--strict-mcp-config",  # or it would look for servers in the folders above the repository too
    f"--disallowed-tools={','.join(_WITHHELD_TOOLS)}",
)

_ENVIRONMENT = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",  # no later session shares this HOME
    "CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1",
    "CLAUDE_CODE_DISABLE_FILE_MENTIONS": "1",  # an @path in a command or a skill would be read unasked
    # Together these choose TodoWrite, which sends the whole list each time.
    "CLAUDE_CODE_ENABLE_TODO_TOOLS": "1",
    "CLAUDE_CODE_ENABLE_TASKS": "0",
}

_PATIENCE = {
    "API_TIMEOUT_MS": str(MODEL_CALL_SECONDS * 1000),
    "API_FORCE_IDLE_TIMEOUT": "0",
    "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": str(MODEL_CALL_SECONDS * 1000),
    "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(MODEL_CALL_SECONDS * 1000),
    "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": str(MODEL_CALL_SECONDS * 1000),
}

# Behind the relay these serve a reply that breaks off. With a login, the default of ten takes three minutes.
_RETRIES = "CLAUDE_CODE_MAX_RETRIES"
_DEFAULT_RETRIES = "3"


def _workspace_arguments(setup: Setup) -> list[str]:
    """The workspace's settings can run commands unasked, and a hook can answer a permission request."""
    trusted = setup.session.trust_workspace
    return [
        *(f"--mcp-config={path}" for path in setup.repository.named("/.mcp.json") if trusted),
        f"--setting-sources={'user,project,local' if trusted else 'user'}",
        f"--settings={json.dumps(_SETTINGS if trusted else _SETTINGS | {'disableAllHooks': True})}",
    ]


def launch(setup: Setup) -> Launch:
    session, endpoint = setup.session, setup.endpoint
    argv = [
        *setup.command,
        *_ARGUMENTS,
        *_workspace_arguments(setup),
        f"--permission-mode={'plan' if session.mode == pb.Session.PLAN else 'default'}",
        # Always named, or a resumed conversation would keep its last model.
        f"--model={session.model or (endpoint and endpoint.model) or 'default'}",
    ]
    env = {
        **_ENVIRONMENT,
        _RETRIES: session.env.get(_RETRIES) or setup.config.env.get(_RETRIES, _DEFAULT_RETRIES),
        "CLAUDE_CODE_TMPDIR": f"{setup.home}/.claude/tmp",  # so that commands' output goes with the session
    }
    files = {}
    if endpoint:
        env |= _PATIENCE
        env["ANTHROPIC_BASE_URL"] = endpoint.base_url
        env["ANTHROPIC_API_KEY"] = endpoint.api_key
        env["CLAUDE_ENV_FILE"] = f"{setup.home}/{SHELL_PREAMBLE_FILE}"
        files[SHELL_PREAMBLE_FILE] = "unset ANTHROPIC_API_KEY\n"
    if session.effort:
        argv.append(f"--effort={session.effort}")
    if session.system_prompt:
        argv.append(f"--append-system-prompt-file={setup.home}/{SYSTEM_PROMPT_FILE}")
        files[SYSTEM_PROMPT_FILE] = session.system_prompt
    if setup.resume_token:
        argv.append(f"--resume={setup.resume_token}")
    return Launch(argv, env, files)
