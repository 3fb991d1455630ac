"""From asking for a new session to the end of a one-line turn, on real Claude Code and the scripted model."""

import asyncio
import json
import os
import subprocess
import sys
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
from tests.bench import before
from tests.bench.figures import compare, megabytes
from tests.bench.ours import run_sandlot
from tests.bench.peer import run_peer
from tests.support.repositories import write
from tests.support.server import bare_environment, scripted_model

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
        released = await stack.enter_async_context(run_sandlot(config=config, released=True))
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
            "before, on host": partial(ours, released, cwd, "host"),
        }
        for measure in contestants.values():  # fills the disk cache
            await measure()
        ratios = [
            ("ms", "sandbox-agent", "landlock"),
            ("ms", "landlock", "bare CLI"),
            ("ms", "before, on host", "bare CLI"),
            ("ms", "host", "no relay"),
        ]
        ratios += [("ms", "landlock", "host"), ("ms", "bubblewrap", "host")]
        await compare("New session to first answer, real Claude Code", 7 * repeats, contestants, ratios)


async def one_shot(agent, url, cwd):
    """The agent's own command for one prompt, to its exit, with the settings that Sandlot gives it."""
    catalog = Catalog({}, _locations.agents_dir(), os.environ)
    program, api = await catalog.ensure(agent, print), catalog.get(agent).apis[0]
    with tempfile.TemporaryDirectory() as home:
        endpoint = Endpoint("model", api, url, KEY, "scripted" * (agent == "opencode"))
        launch = catalog.get(agent).launch(Setup(pb.Session(cwd=cwd), program.command, home, endpoint))
        files, env = dict(launch.files), {"HOME": home, "PATH": os.defpath, **program.env, **launch.env}
        arguments = ["-p", PROMPT]
        if agent == "opencode":
            provider = json.loads(env["OPENCODE_CONFIG_CONTENT"])["enabled_providers"][0]
            arguments = ["run", "--model", f"{provider}/scripted", *PROMPT.split()]
        elif agent == "gemini":
            arguments += [word for word in launch.argv if word.startswith(("--model", "--skip-trust"))]
            env |= {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY}
            settings = json.loads(files[".gemini/settings.json"])
            files[".gemini/settings.json"] = json.dumps(
                settings | {"security": {"auth": {"selectedType": "gemini-api-key"}}}
            )
        write(Path(home), files)
        return _timed([*program.command, *arguments], env, cwd)


def _timed(argv, env, cwd):
    began = time.monotonic()
    done = subprocess.run(argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert done.stdout.strip() == b"hello", done
    return {"ms": (time.monotonic() - began) * 1e3}


async def from_the_pool(sandlot, agent):
    await _at_rest(sandlot)
    began = time.monotonic()
    session = await sandlot.create("", "", profile=agent)
    turn = await session.run(PROMPT)
    ms = (time.monotonic() - began) * 1e3
    assert turn.output_text == "hello" and (await session.call("GetSession")).started_warm
    await session.call("DeleteSession")
    await _at_rest(sandlot)
    return {"ms": ms}


async def _at_rest(sandlot):
    """Until the pool is full again, which shows as a second in which the machine does next to nothing."""
    while await asyncio.to_thread(psutil.cpu_percent, 1) > 5 or not sandlot.process.children():
        pass


async def warm(repeats):
    with scripted_model() as url, tempfile.TemporaryDirectory() as cwd:
        for agent in ("claude", "opencode", "gemini"):
            await one_shot(agent, url, cwd)  # installs it, and fills the disk cache
            config = f'[profiles.{agent}]\nagent = "{agent}"\nendpoint = "scripted"\nwarm = 1\n'
            async with run_sandlot(config=config) as sandlot:
                contestants = {
                    "bare CLI": partial(one_shot, agent, url, cwd),
                    "warm": partial(from_the_pool, sandlot, agent),
                }
                await contestants["warm"]()
                title = f"New session to first answer, from a warm profile, real {agent}"
                await compare(title, repeats + 2, contestants, [("ms", "warm", "bare CLI")])


async def command_line(repeats):
    async def run(python, server=None):
        with tempfile.TemporaryDirectory() as home:
            env = bare_environment(Path(home))
            env |= {"SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token} if server else {}
            flags = [] if server else ["--config", config_file]
            return _timed(
                [
                    python,
                    "-m",
                    "sandlot_server",
                    "run",
                    "-a",
                    "claude",
                    "--endpoint",
                    "model",
                    *flags,
                    PROMPT,
                ],
                env,
                cwd,
            )

    async with AsyncExitStack() as stack:
        url, cwd = stack.enter_context(scripted_model()), stack.enter_context(tempfile.TemporaryDirectory())
        config = f'[endpoints.model]\napi = "anthropic-messages"\nbase_url = "{url}"\n'
        (config_file := Path(stack.enter_context(tempfile.TemporaryDirectory()), "sandlot.toml")).write_text(
            config
        )
        contestants = {"claude -p": partial(one_shot, "claude", url, cwd)}
        for name, python in ("now", sys.executable), ("before", before.PYTHON):
            sandlot = await stack.enter_async_context(run_sandlot(config=config, released=name == "before"))
            contestants |= {
                f"a server, {name}": partial(run, python, sandlot.server),
                f"none, {name}": partial(run, python),
            }
        ratios = [("ms", name, "claude -p") for name in list(contestants)[1:]]
        await compare("The whole of `sandlot run`, real Claude Code", 2 * repeats + 1, contestants, ratios)
