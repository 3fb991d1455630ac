"""What the server and the loop say to each other: JSON objects with a `type`, one a line.

To the loop: start, prompt, steer, interrupt, reply (to anything with an `id`).
From the loop to the translator: ready, forget, item, delta, permit, ask, usage, notice, finish.
From the loop to the channel: sandbox (an `op` of channel.py), abandon.
"""

from msgspec import Struct

from sandlot_server.config import Api
from sandlot_server.config.schema import LoopConfig

HISTORY = ".builtin/history.jsonl"  # under the session's HOME
SKILLS = ".builtin/skills"


class McpServer(Struct):
    name: str
    url: str
    headers: dict[str, str]


class Start(Struct, tag="start"):
    """It goes over stdin, so that the key is in no environment and no file."""

    api: Api
    base_url: str
    api_key: str
    model: str
    effort: str
    instructions: str
    cwd: str
    home: str
    resume: bool
    mcp_servers: list[McpServer]
    config: LoopConfig
