import itertools
import json
from contextlib import closing

import pytest

from sandlot import v1 as pb
from tests.support.cluster import Cluster
from tests.support.redis import run_redis
from tests.support.server import FORKABLE_AGENT, Server

CONFIG = f"""
{FORKABLE_AGENT}
[git.all]
url_prefix = "https://git.example"
[endpoints.premium]
api = "openai-chat"
base_url = "http://127.0.0.1:9"
model = "large"
[profiles.helper]
agent = "fake"
[profiles.secret]
agent = "fake"
[profiles.router]
agent = "builtin"
endpoint = "scripted"
routes = [{{ profile = "premium" }}]
[profiles.premium]
agent = "builtin"
endpoint = "premium"
"""
_numbers = itertools.count()


def new_project(server, **limits):
    project = pb.Project(id=f"team{next(_numbers)}", **limits)
    return server.stub.CreateProject(pb.CreateProjectRequest(project=project)).id


def new_team(server, **limits):
    """The server, as a developer of a new project sees it."""
    return server.as_key(new_project(server, **limits))


def change(server, team, **limits):
    request = pb.UpdateProjectRequest(
        id=team.key.project, project=limits, update_mask={"paths": list(limits)}
    )
    server.stub.UpdateProject(request)


def delegating(prompt):
    tasks = {"tasks": [{"profile": "helper", "prompt": prompt}]}
    return f"TOOL mcp__sandlot__delegate {json.dumps(tasks)}"


@pytest.fixture(scope="session")
def _server():
    with closing(Server(CONFIG, http=True)) as server:
        yield server.start()


@pytest.fixture(scope="session")
def _replicas(postgres):
    with Cluster(postgres) as cluster:
        yield cluster.start(2, CONFIG, http=True, lease_seconds=30)


@pytest.fixture(scope="session")
def _redis(tmp_path_factory):
    with (
        run_redis(tmp_path_factory.mktemp("redis")) as redis,
        closing(Server(CONFIG, env={"SANDLOT_STORE": redis.url}, http=True)) as server,
    ):
        yield server.start()


def _cleared(server):
    server.check_and_clear()
    for project in server.stub.ListProjects(pb.ListProjectsRequest()).projects[1:]:
        server.stub.DeleteProject(pb.DeleteProjectRequest(id=project.id))


@pytest.fixture
def server(_server):
    yield _server
    _cleared(_server)


@pytest.fixture(
    params=["sqlite", *(pytest.param(it, marks=pytest.mark.system) for it in ("replicas", "redis"))]
)
def pair(request):
    """Two replicas, or one server twice."""
    found = request.getfixturevalue("_server" if request.param == "sqlite" else f"_{request.param}")
    servers = found if request.param == "replicas" else [found] * 2
    yield servers
    _cleared(servers[0])
