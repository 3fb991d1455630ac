import itertools
import json
from contextlib import closing
from pathlib import Path

import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL
from tests.support.git_servers import GIT_TOKEN, http_host
from tests.support.server import FORKABLE_AGENT, Server

_numbers = itertools.count()


class Site:
    """A server, and a git host of which it may reach `/team`."""

    def __init__(self, server, host):
        self.server, self.host = server, host

    def origin(self, files=(), owner="team"):
        return self.host.origin(f"{owner}/project{next(_numbers)}", files)

    def environment(self, origin, **fields):
        environment = pb.Environment(git_url=origin.url, **fields)
        self.server.secrets += environment.setup_secrets.values()
        return self.server.stub.CreateEnvironment(pb.CreateEnvironmentRequest(environment=environment)).id

    def session(self, environment, agent="forkable", **fields):
        return self.server.session(agent, environment=environment, permission_policy=ALLOW_ALL, **fields)

    def start(self, files=(), **fields):
        origin = self.origin(files)
        return origin, self.session(self.environment(origin, **fields))

    def latest_build(self, environment):
        return self.server.stub.GetEnvironment(pb.GetEnvironmentRequest(id=environment)).latest_build

    def build(self, environment):
        return self.server.stub.BuildEnvironment(pb.BuildEnvironmentRequest(id=environment))


def shell(session, line):
    """The output of a command that the agent runs."""
    result = session.run(f"RUN {line}")
    assert result.outcome == "COMPLETED", result.turn.error
    [item] = result.items("tool_call")
    assert item.status == item.COMPLETED, item
    return item.tool_call.output.strip()


def folder_of(session):
    return Path(session.get().sandbox.workspace)


def config_for(host, more=""):
    prefix = json.dumps(f"{host.url}/team")
    return f'{more}\n{FORKABLE_AGENT}\n[git.team]\nurl_prefix = {prefix}\ntoken_env = "GIT_TOKEN"\n'


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    with http_host(tmp_path_factory.mktemp("git")) as host:
        yield host


@pytest.fixture(scope="session")
def _server(host):
    with closing(Server(config_for(host), env={"GIT_TOKEN": GIT_TOKEN}, http=True)) as server:
        server.secrets.append(GIT_TOKEN)
        yield server.start()


@pytest.fixture
def site(_server, host):
    yield Site(_server, host)
    _server.check_and_clear()


@pytest.fixture
def start_site(start_server, host):
    def start(more="", env=()):
        return Site(start_server(config_for(host, more), env={"GIT_TOKEN": GIT_TOKEN, **dict(env)}), host)

    return start
