"""Records a turn of each agent, and plays it back to a translator with no agent running.

To record anew, after an agent or its handshake has changed: `python -m tests.agents.recording [ID ...]`.
A recording is one step a line: `["send", message]`, or the name of a translator's method and its arguments.
"""

import json
import os
import re
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import anyio

from sandlot import v1 as pb
from sandlot._locations import agents_dir
from sandlot_server.agents.catalog import Catalog
from sandlot_server.agents.contract import Output, Prompt, Setup
from sandlot_server.agents.json_lines import open_json_lines
from sandlot_server.config import AgentConfig
from sandlot_server.config.schema import SandboxesConfig
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.scripted.directives import Script
from sandlot_server.models.scripted.server import serve
from sandlot_server.sandboxes.contract import Command, Site
from sandlot_server.sandboxes.host import HostProvider

FOLDER = Path(__file__).parent / "recordings"
SUPPORT = Path(__file__).parents[1] / "support"
RECORDED = sorted(path.stem for path in FOLDER.glob("*.jsonl"))
STAND_INS = {"amp": "fake_amp.py", "cursor": "acp_agent.py"}  # these agents need an account
CATALOG = Catalog(
    {
        name: AgentConfig(command=(sys.executable, "-P", str(SUPPORT / file)))
        for name, file in STAND_INS.items()
    },
    agents_dir(),
    os.environ,
)
PROMPT = "THINK hm\nTODO\nASK\nRUN echo one\nWRITE a.txt two\nAGENT SAY three\nSAY four"
PROMPTS = {"cursor": "TODO\nPERMIT echo one\nSAY four"}
WORKSPACE, HOME = "/workspace", "/home/agent"
LONGEST_TEXT, LONGEST_LIST = 400, 8


class Notebook:
    """An Output that notes its calls."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        getattr(Output, name)
        return lambda *arguments, **named: self.calls.append((name, (*arguments, *named.values())))

    def all(self, *names):
        return [arguments for name, arguments in self.calls if name in names]


def setup_for(adapter, cwd=WORKSPACE, home=HOME, command=("agent",), url="http://127.0.0.1:1", **fields):
    endpoint = None
    if adapter.apis:
        api = adapter.apis[0]
        endpoint = Endpoint("scripted", api, url + "/v1" * api.startswith("openai"), "dummy-key")
    return Setup(pb.Session(id="session", cwd=cwd, **fields), command, home, endpoint)


def perform(translator, name, *arguments):
    if name == "prompt":
        translator.prompt(Prompt(*arguments))
    elif name == "answer":
        translator.answer(*arguments, [pb.Question.Answer(choices=["Blue"])])
    else:
        getattr(translator, name)(*arguments)


@cache
def steps_of(agent):
    return [json.loads(line) for line in (FOLDER / f"{agent}.jsonl").read_text().splitlines()]


class Playback:
    """Ids that the translator makes up differ from run to run, so the recorded ones are replaced."""

    def __init__(self, agent):
        adapter = CATALOG.get(agent)
        self.out = Notebook()
        self.translator = adapter.translator(setup_for(adapter), self.out)
        self._renamed = {}
        self._sent = 0

    def play(self, name, *arguments):
        if name != "send":
            perform(self.translator, name, *self._rename(list(arguments)))
        elif sent := self.out.all("send")[self._sent :]:
            self._sent += 1
            self._learn(arguments[0], sent[0][0])

    def _learn(self, recorded, sent):
        if isinstance(recorded, dict) and isinstance(sent, dict):
            for key in recorded.keys() & sent.keys():
                if key.lower().endswith("id") and isinstance(recorded[key], str):
                    self._renamed[recorded[key]] = sent[key]
                self._learn(recorded[key], sent[key])

    def _rename(self, value):
        if isinstance(value, dict):
            return {key: self._rename(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._rename(item) for item in value]
        return self._renamed.get(value, value) if isinstance(value, str) else value


async def converse(agent, setup, channel):
    out, steps = Notebook(), []
    translator = CATALOG.get(agent).translator(setup, out)

    def step(*call):
        steps.append(json.dumps(call))
        perform(translator, *call)

    step("start")
    while True:
        while out.calls:
            match out.calls.pop(0):
                case "send", (message,):
                    steps.append(json.dumps(["send", message]))
                    await channel.send(message)
                case "ready", _:
                    step("prompt", PROMPTS.get(agent, PROMPT))
                case "ask_permission", (key, *_):
                    step("resolve", key, True, "")
                case "ask_question", (key, *_):
                    step("answer", key)
                case "finish", _:
                    return steps
                case "fail", (error,):
                    raise RuntimeError(error.message)
        for message in await channel.receive():
            step("receive", message)


def shortened(value):
    if isinstance(value, dict):
        return {key: shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shortened(item) for item in value[:LONGEST_LIST]]
    return value[:LONGEST_TEXT] if isinstance(value, str) else value


async def record(agent, folder):
    adapter, program = CATALOG.get(agent), await CATALOG.ensure(agent, print)
    (workspace := folder / "workspace").mkdir()
    provider = HostProvider(Site(folder, agents_dir(), {"PATH": os.defpath}, SandboxesConfig()))
    described = pb.Sandbox(id="sandbox", workspace=str(workspace), external_id=folder.name)
    sandbox = await provider.connect(described)
    try:
        async with serve(Script()) as url:
            home = await sandbox.home("session")
            setup = setup_for(adapter, str(workspace), home.path, program.command, url)
            launch = adapter.launch(setup)
            for path, text in launch.files.items():
                await home.files.write(path, text.encode(), mode=0o700)

            async def spawn(env=None):
                return await sandbox.spawn(Command(launch.argv, {**launch.env, **(env or {})}, "", "session"))

            spawner = SimpleNamespace(sandbox=sandbox, home=home, max_line_bytes=1 << 26, spawn=spawn)
            async with (launch.open_channel or open_json_lines)(spawner) as channel:
                with anyio.fail_after(60):
                    text = "\n".join(await converse(agent, setup, channel))
    finally:
        await provider.suspend(described)
        await provider.aclose()
    places = {workspace: WORKSPACE, home.path: HOME, folder: "/data", agents_dir(): "/agents"}
    for place, name in places.items():
        text = text.replace(str(place), name).replace(str(place)[1:], name[1:])
    text = re.sub(rf"(-[\w-]+-)?{folder.name}", "data", text)  # also where an agent names a folder after it
    lines = [json.dumps(shortened(json.loads(line)), separators=(",", ":")) for line in text.split("\n")]
    (FOLDER / f"{agent}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or RECORDED:
        with tempfile.TemporaryDirectory() as temporary:
            anyio.run(record, chosen, Path(temporary).resolve())
