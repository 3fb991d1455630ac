"""Every test here runs on every provider. To add one, give it a row in `place`."""

import contextlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import pytest

from sandlot import v1 as pb
from tests.support import container_engine, hosted
from tests.support.hosted import places
from tests.support.sandboxes import NEEDS_LANDLOCK, workspaces_in

LANDLOCK = pytest.param("landlock", marks=NEEDS_LANDLOCK)
NAMESPACED = [pytest.param(name, marks=pytest.mark.system) for name in ("bubblewrap", "docker", "podman")]
ISOLATING = [LANDLOCK, *NAMESPACED]
# They share all but the vendor's calls, so one of them is enough for `make test`.
REMOTE = ["e2b", *(pytest.param(name, marks=pytest.mark.system) for name in hosted.VENDORS[1:])]
# A test that uses one of these names cannot run at a real service.
_LOOKS_AT_THIS_MACHINE = {"Sleepers", "psutil", "Path", "cloud"}


class Place(NamedTuple):
    name: str
    fields: dict  # of pb.Sandbox
    environ: dict  # of the server
    engine: container_engine.Engine | None = None
    config: Mapping = MappingProxyType({})  # of SandboxesConfig
    cloud: object = None  # the stand-in for a remote provider's service


def pytest_generate_tests(metafunc):
    """A module says `PLACES = "isolating"` to have only those that isolate on this machine, or "remote".

    A test that is marked `namespaced` needs a network, a view of processes or limits of the sandbox's own.
    """
    if "place" in metafunc.fixturenames:
        kind = getattr(metafunc.module, "PLACES", "")
        chosen = {"": ["host", *ISOLATING, *REMOTE], "isolating": ISOLATING, "remote": REMOTE}[kind]
        if metafunc.definition.get_closest_marker("namespaced"):
            chosen = NAMESPACED
        if real := metafunc.config.getoption("real_service"):
            fits = kind != "isolating" and _LOOKS_AT_THIS_MACHINE.isdisjoint(
                metafunc.function.__code__.co_names
            )
            chosen = [real] if fits else []
        metafunc.parametrize("place", chosen, indirect=True)


@pytest.fixture(scope="session")
def engines():
    with contextlib.ExitStack() as stack:
        started = {}

        def get(kind):
            if kind not in started:
                started[kind] = stack.enter_context(container_engine.run_engine(kind))
            return started[kind]

        yield get


@pytest.fixture
def place(request, engines, stand_ins):
    if request.config.getoption("real_service"):
        yield Place(request.param, {"provider": request.param}, places.real_environ(request.param))
        return
    if request.param in hosted.VENDORS:
        with places.pointed_at(stand_ins(request.param)) as cloud:
            yield Place(request.param, {"provider": request.param}, cloud.environ, None, cloud.config, cloud)
        return
    if request.param == "bubblewrap":
        container_engine.require({"bwrap": "bubblewrap"})
    if request.param in ("host", "landlock", "bubblewrap"):
        yield Place(request.param, {"provider": request.param}, {})
        return
    engine = engines(request.param)
    yield Place(
        request.param, {"provider": "docker", "image": container_engine.IMAGE}, engine.environ, engine
    )
    assert engine.containers() == []


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "outer/inner/data"


@pytest.fixture
async def workspaces(place, data_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDLOT_AGENTS_DIR", str(tmp_path / "cache/agents"))
    environ = place.environ | {"ANTHROPIC_API_KEY": "server-secret", "SANDLOT_TOKEN": "server-secret"}
    async with workspaces_in(data_dir, environ, **place.config) as workspaces:
        yield workspaces
        if place.name in hosted.VENDORS:  # or they would stay on the bill
            for record in await workspaces.list():
                await workspaces.destroy(record.id)


@pytest.fixture
def create(workspaces, place):
    async def create(**fields):
        record = await workspaces.create(pb.Sandbox(**place.fields | fields))
        return record.id, await workspaces.open(record.id)

    return create


@pytest.fixture
async def sandbox(create):
    return (await create())[1]
