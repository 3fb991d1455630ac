"""A real server process, with an environment built from nothing."""

import copy
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import grpc

from sandlot import _locations
from sandlot import v1 as pb
from sandlot.v1 import (
    agent_service_pb2_grpc,
    environment_service_pb2_grpc,
    project_service_pb2_grpc,
    sandbox_service_pb2_grpc,
)
from sandlot_server.sandboxes.landlock import kernel
from tests.support import transcript
from tests.support.driver import WAIT_SECONDS, Driver
from tests.support.http import HttpStub

SUPPORT = Path(__file__).parent
TOKEN = "token-of-the-test-server"
DEFAULT_PROVIDER = "landlock" if kernel.abi() else "host"  # so that the tests run on any kernel
FAKE = "fake"  # the scripted ACP agent
FAKE_AGENTS = f"""
[agents.{FAKE}]
protocol = "acp"
command = {json.dumps([sys.executable, "-SE", str(SUPPORT / "acp_agent.py")])}
late_output_seconds = 0

[agents.amp]
command = {json.dumps([sys.executable, "-P", str(SUPPORT / "fake_amp.py")])}
env = {{ AMP_API_KEY = "dummy" }}
"""
FORKABLE_AGENT = f"""
[agents.forkable]
protocol = "acp"
command = {json.dumps([sys.executable, "-SE", str(SUPPORT / "acp_agent.py")])}
state_paths = [".acp-agent"]
"""


def with_the_checkout_readable(config):
    """The fake agents and the tests' MCP servers are programs of the checkout, which import from it."""
    if "readable" in config:
        return config
    table = f"[sandboxes]\nreadable = {json.dumps([str(SUPPORT.parents[1])])}\n"
    return config.replace("[sandboxes]\n", table) if "[sandboxes]\n" in config else f"{config}\n{table}"


def until(condition, seconds=WAIT_SECONDS):
    """Polls for what no event announces."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


@functools.cache
def install(agent):
    """Agents are installed from here, where npm has its settings. No server under test gets those."""
    command = [sys.executable, "-m", "sandlot_server", "agents", "install", agent]
    with tempfile.TemporaryDirectory() as data_dir:
        env = {name: value for name, value in os.environ.items() if not name.startswith("SANDLOT_")}
        env |= {"SANDLOT_DATA_DIR": data_dir, "SANDLOT_AGENTS_DIR": str(_locations.agents_dir())}
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)


def bare_environment(folder):
    (home := folder / "home").mkdir(parents=True, exist_ok=True)
    programs = {str(Path(found).parent) for name in ("node", "git") if (found := shutil.which(name))}
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *sorted(programs), os.defpath]),
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "SANDLOT_AGENTS_DIR": str(_locations.agents_dir()),
        "DOCKER_HOST": f"unix://{folder}/no-engine.sock",
        **({} if DEFAULT_PROVIDER == "landlock" else {"SANDLOT_SANDBOX": DEFAULT_PROVIDER}),
    }


@contextmanager
def scripted_model():
    """The scripted model by itself. Gives its URL."""
    command = [sys.executable, "-m", "sandlot_server.models.scripted"]
    with subprocess.Popen(command, env={}, stdout=subprocess.PIPE, text=True) as model:
        try:
            yield model.stdout.readline().strip()
        finally:
            model.kill()


class Stubs:
    """The calls of every service, with the token."""

    def __init__(self, channel, token, project=""):
        self._stubs = [
            agent_service_pb2_grpc.AgentServiceStub(channel),
            environment_service_pb2_grpc.EnvironmentServiceStub(channel),
            project_service_pb2_grpc.ProjectServiceStub(channel),
            sandbox_service_pb2_grpc.SandboxServiceStub(channel),
        ]
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._metadata += (("sandlot-project", project),) if project else ()

    def __getattr__(self, name):
        method = next(getattr(stub, name) for stub in self._stubs if hasattr(stub, name))
        return functools.partial(method, metadata=self._metadata, timeout=WAIT_SECONDS)


class Server:
    def __init__(self, config="", *, env=None, flags=(), http=False, listen=None):
        self.folder = Path(tempfile.mkdtemp(prefix="sandlot-test-")).resolve()  # short enough for a socket
        self.data_dir = self.folder / "data"
        self.config = config
        self.token = TOKEN
        self.env = {**bare_environment(self.folder), "SANDLOT_TOKEN": TOKEN, **(env or {})}
        self.flags = list(flags)
        self.secrets = [TOKEN]  # which must be in no event and no log
        self.address = listen or f"unix:{self.folder}/grpc"
        self.http_url = None
        self.process = None
        self.logs_errors = False  # a test that provokes a traceback says so
        self._http = "127.0.0.1:0" if http else "off"
        self._channels = []

    @property
    def command(self):
        return [
            *(
                sys.executable,
                "-m",
                "sandlot_server",
                "serve",
                "--listen",
                self.address,
                "--http",
                self._http,
            ),
            *("--data-dir", str(self.data_dir), "--config", str(self.folder / "config.toml"), *self.flags),
        ]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def config_text(self):
        return with_the_checkout_readable(self.config) + FAKE_AGENTS

    def start(self):
        (self.folder / "config.toml").write_text(self.config_text())
        ready = self.data_dir / _locations.READY_FILE
        ready.unlink(missing_ok=True)
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*self.command, "--exit-with-stdin"],
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        until(lambda: ready.exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        found = json.loads(ready.read_text())
        self.address, self.http_url = found["address"], found["http_url"]
        self.stub = self.connect(self.token)
        if self.http_url:
            self._http = self.http_url.partition("//")[2]  # the same port after a restart
            self.http_stub = HttpStub(self.http_url, self.token)
        return self

    def refusal(self, *flags):
        """The one line with which it refuses to start. The flags override its own."""
        if not (config := self.folder / "config.toml").exists():
            config.write_text(self.config)
        pipes = {"input": "", "capture_output": True, "text": True}
        done = subprocess.run([*self.command, "--exit-with-stdin", *flags], env=self.env, **pipes)
        assert done.returncode == 1 and len(done.stderr.splitlines()) == 1, done.stderr
        return done.stderr

    def connect(self, token, project=""):
        self._channels.append(grpc.insecure_channel(self.address, [("grpc.use_local_subchannel_pool", 1)]))
        return Stubs(self._channels[-1], token, project)

    def as_key(self, project, role="DEVELOPER", **fields):
        """This server, as a new key of that project sees it."""
        key = self.stub.CreateKey(pb.CreateKeyRequest(key=pb.Key(project=project, role=role, **fields)))
        self.secrets.append(key.secret)
        return self.seen_with(key.secret, key=key)

    def seen_with(self, token, project="", key=None):
        view = copy.copy(self)
        view.token, view.key, view.stub = token, key, self.connect(token, project)
        view.http_stub = self.http_url and HttpStub(self.http_url, token)
        return view

    def stop(self, number=signal.SIGTERM):
        """Returns its exit code."""
        self.process.send_signal(number)
        try:
            return self.process.wait(WAIT_SECONDS)
        finally:
            self.process.kill()
            self.process.stdin.close()
            while self._channels:
                self._channels.pop().close()

    def restart(self, number=signal.SIGKILL):
        self.stop(number)
        return self.start()

    def session(self, agent=FAKE, *, via="grpc", **fields):
        """A new session. A real agent is installed if need be, and talks to the scripted model."""
        described = self.stub.GetAgent(pb.GetAgentRequest(agent_id=agent or FAKE))  # none: its profile's
        if described.apis:
            fields.setdefault("endpoint", "scripted")
        if agent not in (FAKE, "amp") and not described.installed and described.version:
            install(agent)
        if "cwd" in fields:
            fields["cwd"] = str(fields["cwd"])
        self.secrets += fields.get("secrets", {}).values()
        request = pb.CreateSessionRequest(session=pb.Session(agent=agent, **fields))
        return self.driver(self._stub_for(via).CreateSession(request).id, via)

    def driver(self, session_id, via="grpc"):
        return Driver(lambda: self._stub_for(via), session_id)

    def check_and_clear(self):
        """Runs the transcript checker on every session, and deletes it."""
        for project in self.stub.ListProjects(pb.ListProjectsRequest(page_size=1000)).projects:
            (self if project.id == "default" else self.seen_with(self.token, project.id))._check_and_clear()

    def _check_and_clear(self):
        while sessions := self.stub.ListSessions(pb.ListSessionsRequest()).sessions:
            for session in (self.driver(each.id) for each in sessions):
                try:
                    session.call("SuspendSession")
                    events = session.events()
                except grpc.RpcError as error:  # it went with its parent
                    assert error.code() == grpc.StatusCode.NOT_FOUND, error
                    continue
                session.call("DeleteSession")
                transcript.check(events, self.secrets)
        for sandbox in self.stub.ListSandboxes(pb.ListSandboxesRequest(page_size=1000)).sandboxes:
            if not sandbox.owner_session_id:
                self.stub.DeleteSandbox(pb.DeleteSandboxRequest(sandbox_id=sandbox.id))
        assert not any(secret in self.log for secret in self.secrets)
        assert self.logs_errors or "Traceback" not in self.log, self.log

    def close(self):
        try:
            if self.process and self.process.poll() is None:
                try:
                    self.check_and_clear()
                finally:
                    assert self.stop() == 0, self.log
        finally:
            if self.process:
                print(self.log)  # shown if the test fails
            self.discard()

    def discard(self):
        if self.process and self.process.poll() is None:
            self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _stub_for(self, via):
        return {"grpc": lambda: self.stub, "http": lambda: self.http_stub}[via]()
