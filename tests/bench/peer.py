"""sandbox-agent from npm, driven over its HTTP relay."""

import asyncio
import itertools
import json
import platform
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

from sandlot import _locations
from tests.bench.streams import SseReader
from tests.support.server import SUPPORT

ARCH = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
PACKAGES = {
    f"@sandbox-agent/cli-linux-{ARCH}": "0.4.2",
    "@agentclientprotocol/claude-agent-acp": "0.101.0",  # its only way to Claude Code
}
FOLDER = _locations.agents_dir().with_name("bench")
BINARY = FOLDER / f"node_modules/@sandbox-agent/cli-linux-{ARCH}/bin/sandbox-agent"


def install():
    if not BINARY.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        wanted = [f"{name}@{version}" for name, version in PACKAGES.items()]
        subprocess.run(
            ["npm", "install", "--silent", "--ignore-scripts", "--prefix", FOLDER, *wanted], check=True
        )
        BINARY.chmod(0o755)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Peer:
    def __init__(self, home, env, claude, node):
        self.home, self.port = home, free_port()
        self._names = itertools.count()
        # It takes no agent of the user's, so ours stands where it looks for Amp.
        launchers = {"agent_processes/amp-acp": [sys.executable, "-SE", SUPPORT / "acp_agent.py"]}
        if claude:
            wrapper = FOLDER / "node_modules/.bin/claude-agent-acp"
            launchers |= {"claude": claude, "agent_processes/claude-acp": [node, wrapper]}
        for name, command in launchers.items():
            file = home / ".local/share/sandbox-agent/bin" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
            file.chmod(0o755)
        self.command = [BINARY, "server", "--no-telemetry", "--host", "127.0.0.1", "--port", str(self.port)]
        self.env = {
            "HOME": str(home),
            "PATH": "/usr/bin:/bin",
            "SANDBOX_AGENT_REQUIRE_PREINSTALL": "1",
            **env,
        }

    async def wait_until_healthy(self):
        while self.process.is_running():
            with suppress(aiohttp.ClientError):
                async with self.http.get("/v1/health") as response:
                    if response.ok:
                        return
            await asyncio.sleep(0.002)

    async def session(self, cwd, agent="amp"):
        session = PeerSession(self, f"/v1/acp/s{next(self._names)}", agent)
        await session.call("initialize", protocolVersion=1, clientCapabilities={})
        session.id = (await session.call("session/new", cwd=str(cwd), mcpServers=[]))["sessionId"]
        return session


class PeerSession:
    def __init__(self, peer, path, agent):
        self._peer, self._path, self._agent = peer, path, agent
        self._numbers = itertools.count(1)

    async def call(self, method, **params):
        message = {"jsonrpc": "2.0", "id": next(self._numbers), "method": method, "params": params}
        async with self._peer.http.post(self._path, params={"agent": self._agent}, json=message) as response:
            reply = await response.json(content_type=None)
        assert "result" in reply, reply
        return reply["result"]

    async def prompt(self, text):
        await self.call("session/prompt", sessionId=self.id, prompt=[{"type": "text", "text": text}])

    async def watch(self):
        return await SseReader.open(self._peer.port, self._path, {}, b'"stopReason"', _text_of)


def _text_of(data):
    update = json.loads(data).get("params", {}).get("update", {})
    return update["content"]["text"] if update.get("sessionUpdate") == "agent_message_chunk" else ""


@asynccontextmanager
async def run_peer(env=None, claude=(), node=None):
    with tempfile.TemporaryDirectory() as home:
        peer = Peer(Path(home), env or {}, claude, node)
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{peer.port}", connector=connector) as peer.http:
            peer.began = asyncio.get_running_loop().time()
            peer.process = psutil.Popen(peer.command, env=peer.env, cwd=home, **quiet)
            try:
                await peer.wait_until_healthy()
                yield peer
            finally:
                for process in [*peer.process.children(recursive=True), peer.process]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                peer.process.wait()
