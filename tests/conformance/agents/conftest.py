import uuid
from contextlib import closing

import pytest

from sandlot import v1 as pb
from tests.conformance.agents.mcp_server import serve_http
from tests.conformance.agents.subjects import AGENTS, CONFIG, SCRATCH, Subject, features_of
from tests.support.driver import select
from tests.support.server import Server

SLOW_TO_START = ("opencode", "gemini")


def applies(item):
    needs, lacks = item.get_closest_marker("needs"), item.get_closest_marker("lacks")
    if not (needs or lacks):
        return True
    declared = features_of(item.callspec.params["agent"]).keys()
    return declared >= set(needs.args if needs else ()) and declared.isdisjoint(lacks.args if lacks else ())


def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)


@pytest.fixture(
    scope="package",
    params=[
        pytest.param(
            name, marks=[pytest.mark.xdist_group(name), *[pytest.mark.slow] * (name in SLOW_TO_START)]
        )
        for name in AGENTS
    ],
)
def agent(request, tmp_path_factory):
    with serve_http() as mcp_url, closing(Server(CONFIG)) as server:
        yield Subject(request.param, server.start(), tmp_path_factory.mktemp("workspace").resolve(), mcp_url)


@pytest.fixture
def session(agent):
    """The agent's shared session. Only the settings that other tests rely on are put back."""
    session = agent.session
    before = session.get()
    yield session
    for turn in session.call("ListTurns", page_size=1000).turns:
        if turn.state != pb.Turn.ENDED:
            session.call("CancelTurn", turn_id=turn.id)
            session.finish(turn)
    settings = ("model", "mode", "permission_policy")
    session.update(**{name: getattr(before, name) for name in settings})
    assert_understood(session.events()[before.last_sequence :])
    assert agent.files() == agent.files_at_first, "something was written into the workspace"


def assert_understood(events):
    assert select(events, "unmapped") == []
    assert [notice for notice in select(events, "notice") if notice.kind == pb.Notice.CONTEXT_LOST] == []


@pytest.fixture
def file(agent):
    """A file that does not exist yet. As text it is relative to the workspace, as a prompt would name it."""
    return WorkspaceFile(agent.workspace, f"{SCRATCH}/{uuid.uuid4().hex[:8]}.txt")


class WorkspaceFile(str):
    def __new__(cls, workspace, name):
        file = super().__new__(cls, name)
        file.path = workspace / name
        return file
