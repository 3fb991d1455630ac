"""Other people's ACP agents, installed from npm as their users would, and the config that runs them."""

import functools
import hashlib
import json
import os
import re
import subprocess

import anyio

from sandlot import _locations
from sandlot_server.agents.install.folders import build_once
from sandlot_server.agents.install.node import NodeTools
from tests.support.manual import ROOT

PACKAGES = (
    "@agentclientprotocol/claude-agent-acp@0.101.0",
    "@qwen-code/qwen-code@0.24.4",
    "pi-acp@0.0.34",
    "@earendil-works/pi-coding-agent@1.10.0",
)


@functools.cache
def installed():
    """The folder that holds their node_modules."""
    digest = hashlib.sha256(json.dumps(PACKAGES).encode()).hexdigest()[:12]
    folder = _locations.agents_dir() / f"acp-agents-for-tests-{digest}"
    tools = NodeTools(_locations.agents_dir(), os.environ)

    async def fill(staging):
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error", "--prefix", staging]
        subprocess.run([*await tools.npm(print), "install", *options, *PACKAGES], check=True)

    anyio.run(build_once, folder, folder.exists, fill, print)
    anyio.run(tools.portable, "22.19", print)  # the server under test has no registry to get it from
    return folder


def config():
    """The manual's own, so that what it shows is what is tested."""
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/adding-an-agent.md").read_text(), re.DOTALL)
    [block] = [each for each in blocks if "claude-agent-acp" in each]
    return block.replace("/opt/agents", str(installed()))
