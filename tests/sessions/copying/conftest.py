import json
import sys

import pytest

from tests.support.server import SUPPORT

# The scripted ACP agent, and where it keeps its conversations.
CONFIG = f"""
[agents.keeper]
protocol = "acp"
command = {json.dumps([sys.executable, "-SE", str(SUPPORT / "acp_agent.py")])}
state_paths = [".acp-agent"]

[limits]
max_archive_bytes = 2_000_000
"""


@pytest.fixture
def server(server_with):
    return server_with(CONFIG)
