"""The agents under test, and the one session that each keeps for all its tests, since some start slowly."""

import functools
import subprocess
import sys
from pathlib import Path

from sandlot import v1 as pb
from sandlot_server.agents.catalog import Catalog
from sandlot_server.agents.features import support
from tests.conformance.agents import mcp_server

# To test another agent, add its id. Amp runs on a stand-in; the others are the real programs.
AGENTS = [
    "opencode",
    "gemini",
    "claude",
    "codex",
    "pi",
    "builtin",
    "amp",
]

HOUSE_MODEL = "house-model"  # which no agent knows
CONFIG = f"""
[prices.{HOUSE_MODEL}]
input = 10.0
cached_input = 1.0
output = 100.0
"""
HOUSE_CALL_USD = (60 * 10 + 40 * 1 + 20 * 100) / 1e6  # for the tokens of one call to the scripted model
SYSTEM_PROMPT = "Always speak like a lighthouse keeper."
SKILL = {
    "name": "tide-tables",
    "description": "Use for: when the tide turns.",
    "instructions": "High water is at noon.",
    "files": {"data/ports.txt": "Whitby\n"},
}
SECRETS = {"STDIO_WORD": "secret-for-stdio", "HTTP_WORD": "secret-for-http"}
SCRATCH = "scratch"  # the one folder of the workspace in which tests have the agent write


@functools.cache
def features_of(agent):
    """What ListAgents will say, known before any server runs."""
    declared = support(Catalog({}, Path(), {}).get(agent))
    return {feature.value: how for feature, how in declared.items() if how != pb.Agent.UNSUPPORTED}


class Subject:
    def __init__(self, agent, server, workspace, mcp_url):
        self.id, self.server, self.workspace = agent, server, workspace
        self.features = features_of(agent)
        subprocess.run(["git", "init", "--quiet", "--template=", workspace], env=server.env, check=True)
        (workspace / SCRATCH).mkdir()
        self.files_at_first = self.files()
        self.session = server.session(agent, cwd=workspace, secrets=SECRETS, **self._settings(mcp_url))

    def is_native(self, feature):
        return self.features.get(feature) == pb.Agent.NATIVE

    def files(self):
        found = (path.relative_to(self.workspace) for path in self.workspace.rglob("*"))
        return {path for path in found if path.parts[0] != SCRATCH}

    def _settings(self, mcp_url):
        settings = {"mcp_servers": []}
        if "system_prompt" in self.features:
            settings["system_prompt"] = SYSTEM_PROMPT
        if "skills" in self.features:
            settings["skills"] = [SKILL]
        if "mcp_stdio" in self.features:
            command = [sys.executable, "-SE", mcp_server.__file__]
            settings["mcp_servers"] += [
                {"name": "near", "command": command, "env": {"WORD": "${STDIO_WORD}"}},
                {"name": "broken", "command": ["false"]},
            ]
        if "mcp_http" in self.features:
            settings["mcp_servers"].append(
                {"name": "far", "url": mcp_url, "headers": {"X-Word": "${HTTP_WORD}"}}
            )
        return settings
