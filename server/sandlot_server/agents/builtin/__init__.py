"""Sandlot's own agent, for any model. Its loop is a process beside the server; its tools run in the sandbox.

translator.py <-> channel.py <-> loop/ (the child process, and the only user of pydantic-ai)
                      |
                 the sandbox
"""

import importlib.util
import os
import site
import sys

from sandlot import v1 as pb
from sandlot_server.agents.builtin.channel import open_channel
from sandlot_server.agents.builtin.protocol import HISTORY, SKILLS
from sandlot_server.agents.builtin.translator import BuiltinTranslator
from sandlot_server.agents.contract import Adapter, Feature, Launch, RepositoryUse, Setup
from sandlot_server.errors import FailedPrecondition

if importlib.util.find_spec("pydantic_ai") is None:
    raise FailedPrecondition(
        "AGENT_UNAVAILABLE", "The agent 'builtin' needs an extra: pip install 'sandlot[builtin]'."
    )


def launch(setup: Setup) -> Launch:
    env = {
        "PYDANTIC_AI_NO_BANNER": "1",
        "PYDANTIC_AI_NO_VERSION_CHECK": "1",
        # It has another HOME, and must still find the packages that the server does.
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    return Launch([*setup.command, "-P", "-m", f"{__name__}.loop"], env, open_channel=open_channel)


ADAPTER = Adapter(
    id="builtin",
    title="Sandlot's built-in agent",
    launch=launch,
    translator=BuiltinTranslator,
    native=frozenset(
        {
            Feature.TEXT_DELTAS,
            Feature.REASONING,
            Feature.PERMISSIONS,
            Feature.INTERRUPT,
            Feature.RESUME,
            Feature.USAGE,
            Feature.QUESTIONS,
            Feature.TODOS,
            Feature.STEERING,
            Feature.IMAGES,
            Feature.SYSTEM_PROMPT,
            Feature.MODEL,
            Feature.EFFORT,
            Feature.MCP_STDIO,
            Feature.MCP_HTTP,
            Feature.SKILLS,
        }
    ),
    asks_about=frozenset(
        {pb.ToolCall.COMMAND, pb.ToolCall.EDIT, pb.ToolCall.READ, pb.ToolCall.MCP, pb.ToolCall.OTHER}
    ),
    command=(sys.executable,),
    outside=True,
    apis=("openai-responses", "anthropic-messages", "gemini", "openai-chat"),
    default_endpoint="anthropic",
    efforts=("minimal", "low", "medium", "high", "xhigh", "max"),
    state_paths=(HISTORY,),
    skills_path=SKILLS,
    handles_refusals=True,
    repository=RepositoryUse(reads_itself=()),
    note="It runs beside the server. Only its commands and files are in the sandbox.",
)
