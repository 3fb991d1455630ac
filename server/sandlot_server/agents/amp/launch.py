"""Turns a session's settings into Amp's arguments and settings file."""

import json
from collections.abc import Mapping

from sandlot_server.agents.amp.channel import open_channel
from sandlot_server.agents.amp.delegate import DELEGATE
from sandlot_server.agents.contract import Json, Launch, Setup
from sandlot_server.errors import InvalidArgument

_SETTINGS = ".config/amp/settings.json"
_FLAGS = (
    "--execute",
    "--stream-json",
    "--stream-json-input",
    "--stream-json-thinking",
    "--no-archive-after-execute",  # an archived thread cannot be continued
    "--no-ide",
    "--no-remote-control-terminal",
    "--visibility=private",
)


def launch(setup: Setup) -> Launch:
    session = setup.session
    argv = [*setup.command]
    if setup.resume_token:
        if setup.resume_token.startswith("-"):
            raise InvalidArgument("BAD_RESUME_TOKEN", "The session's state does not name an Amp thread.")
        argv += "threads", "continue", setup.resume_token
    argv += _FLAGS
    if session.effort:
        argv.append(f"--mode={session.effort}")
    env = {"AMP_SETTINGS_FILE": f"{setup.home}/{_SETTINGS}"}

    def by_reference(values: Mapping[str, str]) -> Json:
        """They may hold secrets, which stay out of the file. Amp fills in `${VARIABLE}`."""
        references = {}
        for name, value in values.items():
            variable = f"SANDLOT_MCP_{len(env)}"
            env[variable], references[name] = value, f"${{{variable}}}"
        return references

    settings = {
        "amp.permissions": [{"tool": "*", "action": "delegate", "to": f"{setup.home}/{DELEGATE}"}],
        "amp.dangerouslyAllowAll": False,
        "amp.updates.mode": "disabled",
        "amp.tools.disable": ["ask_user_choice"],  # this protocol has no way to answer it
        "amp.mcpServers": {
            server.name: {"url": server.url, "headers": by_reference(server.headers)}
            if server.url
            else {"command": server.command[0], "args": server.command[1:], "env": by_reference(server.env)}
            for server in session.mcp_servers
        },
    }
    files = {_SETTINGS: json.dumps(settings), ".config/amp/AGENTS.md": session.system_prompt}
    return Launch(argv, env, files, open_channel)
