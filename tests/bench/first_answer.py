"""From asking for a new session to the end of a one-line turn, on real Claude Code and the scripted model."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import psutil

from sandlot import _locations
from sandlot import v1 as pb
from sandlot_server.agents.catalog import Catalog
from sandlot_server.agents.claude import ADAPTER
from sandlot_server.agents.contract import Setup
from sandlot_server.agents.install.node import NodeTools
from sandlot_server.models.endpoint import Endpoint
from tests.bench.figures import compare, megabytes
from tests.bench.ours import run_sandlot
from tests.bench.peer import run_peer
from tests.support.server import scripted_model

PROMPT = "SAY hello"
KEY = "dummy"


def _figures(began, process):
    seconds = time.monotonic() - began
    return {"ms": seconds * 1e3, "MB": megabytes(process, *process.children(recursive=True))}


async def bare(claude, url, cwd):
    """The program alone, with the arguments and variables that Sandlot gives it."""
    with tempfile.TemporaryDirectory() as home:
        endpoint = Endpoint("model", "anthropic-messages", url, KEY)
        launch = ADAPTER.launch(Setup(pb.Session(cwd=cwd), claude, home, endpoint))
        env = {"HOME": home, "PATH": os.defpath, **launch.env}
        message = {"type": "user", "message": {"role": "user", "content": PROMPT}}
        began = time.monotonic()
        with psutil.Popen(
            launch.argv, env=env, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as cli:
            cli.stdin.write(json.dumps(message).encode() + b"\n")
            cli.stdin.flush()
            result = next(line for line in map(json.loads, cli.stdout) if line["type"] == "result")
            figures = _figures(began, cli)
            cli.kill()
    assert result["result"] == "hello", result
    return figures


async def ours(sandlot, cwd, provider, agent="claude", endpoint="model"):
    began = time.monotonic()
    session = await sandlot.create(cwd, agent, endpoint=endpoint, sandbox={"provider": provider})
    turn = await session.run(PROMPT)
    figures = _figures(began, sandlot.process)
    assert turn.output_text == "hello"
    await session.call("DeleteSession")
    return figures


async def theirs(claude, node, url, cwd):
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
    env |= dict.fromkeys(["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER"], "1")
    async with run_peer(env, claude, node) as peer:  # a new one, since it cannot end a session
        began = time.monotonic()
        session = await peer.session(cwd, "claude")
        await session.prompt(PROMPT)
        return _figures(began, peer.process)


async def first_answer(repeats):
    claude = (await Catalog({}, _locations.agents_dir(), os.environ).ensure("claude", print)).command
    node = (await NodeTools(_locations.agents_dir(), os.environ).node("22.0", print)).executable
    async with AsyncExitStack() as stack:
        url, cwd = stack.enter_context(scripted_model()), stack.enter_context(tempfile.TemporaryDirectory())
        Path(cwd, "README").write_text("a project\n")
        config = f'[endpoints.model]\napi = "anthropic-messages"\nbase_url = "{url}"\n'
        # With no endpoint there is no relay, and the agent finds the model by its own variables.
        config += '[agents.direct]\nprotocol = "claude"\nuse_login = true\n'
        config += f'env = {{ ANTHROPIC_BASE_URL = "{url}", ANTHROPIC_API_KEY = "{KEY}" }}\n'
        sandlot = await stack.enter_async_context(run_sandlot(config=config))
        contestants = {
            "sandbox-agent": partial(theirs, claude, node, url, cwd),
            "bare CLI": partial(bare, claude, url, cwd),
            "host": partial(ours, sandlot, cwd, "host"),
            "no relay": partial(ours, sandlot, cwd, "host", "direct", ""),
            "landlock": partial(ours, sandlot, cwd, "landlock"),
            "bubblewrap": partial(ours, sandlot, cwd, "bubblewrap"),
        }
        for measure in contestants.values():  # fills the disk cache
            await measure()
        ratios = [
            ("ms", "sandbox-agent", "landlock"),
            ("ms", "landlock", "bare CLI"),
            ("ms", "host", "no relay"),
        ]
        ratios += [("ms", "landlock", "host"), ("ms", "bubblewrap", "host")]
        await compare("New session to first answer, real Claude Code", 7 * repeats, contestants, ratios)
