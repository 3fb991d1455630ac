"""What is particular to one vendor, and what goes wrong in a sandbox's image."""

import shutil

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.agents.contract import NpmPackage
from sandlot_server.agents.install.remote import RemoteInstaller
from sandlot_server.config.schema import MIB
from sandlot_server.errors import FailedPrecondition, InvalidArgument
from sandlot_server.sandboxes.remote import files, link
from tests.support.hosted import places
from tests.support.sandboxes import Sleepers, run, shell, until, workspaces_in

pytestmark = pytest.mark.anyio

KEYS = dict.fromkeys(
    ("E2B_API_KEY", "DAYTONA_API_KEY", "BOXD_API_KEY", "VERCEL_TOKEN", "VERCEL_TEAM_ID", "VERCEL_PROJECT_ID"),
    "k",
)


@pytest.fixture
def cloud(stand_ins):
    with places.pointed_at(stand_ins("e2b")) as cloud:
        yield cloud


@pytest.fixture
async def workspaces(cloud, tmp_path):
    async with workspaces_in(tmp_path / "data", cloud.environ, **cloud.config) as workspaces:
        await workspaces.create(pb.Sandbox(id="box", provider="e2b"))
        yield workspaces


@pytest.fixture
def add_program(cloud, tmp_path, monkeypatch):
    """To the image of the stand-in's sandboxes."""
    monkeypatch.setattr(cloud, "path", f"{tmp_path}:{cloud.path}")

    def add(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return add


@pytest.mark.parametrize(
    ("provider", "limits", "remedy"),
    [
        ("e2b", {"cpus": 0.5}, "steps of 1"),
        ("e2b", {"memory_bytes": 200 * MIB}, "steps of 128 MiB"),
        ("daytona", {"cpus": 0.25}, "steps of 0.5"),
        ("boxd", {"cpus": 2}, "Set both"),
        ("vercel", {"cpus": 1.5}, "steps of 1"),
    ],
)
async def test_a_size_that_a_vendor_would_round_is_refused(tmp_path, provider, limits, remedy):
    async with workspaces_in(tmp_path, KEYS) as workspaces:  # recording a sandbox calls nobody
        with pytest.raises(InvalidArgument, match=remedy):
            await workspaces.create(pb.Sandbox(provider=provider, limits=limits))


async def test_e2b_is_paused_also_for_a_team_that_cannot_drop_the_memory(workspaces, cloud, monkeypatch):
    monkeypatch.setattr(cloud, "has_filesystem_pause", False)
    await workspaces.open("box")
    await workspaces.suspend("box")
    assert [box.running for box in cloud.boxes.values()] == [False]


async def test_e2b_is_rebooted_if_its_guest_hung_when_it_was_paused(workspaces, cloud, monkeypatch):
    await (await workspaces.open("box")).files.write("kept", b"")
    await workspaces.suspend("box")
    monkeypatch.setattr(cloud, "guest_was_unresponsive", True)
    assert (await (await workspaces.open("box")).files.stat("kept")).kind == "file"


async def test_a_sandbox_that_its_vendor_cannot_suspend_is_still_destroyed(workspaces, cloud, monkeypatch):
    async def fail(*_):
        raise OSError("it is in an error state")

    await workspaces.open("box")
    monkeypatch.setattr("sandlot_server.sandboxes.vendors.e2b.Vendor.suspend", fail)
    await workspaces.destroy("box")
    assert (cloud.boxes, await workspaces.list()) == ({}, [])


async def test_an_image_with_no_usable_python_is_explained(workspaces, add_program):
    add_program("python3", "echo python3 is 3.9.2 >&2; exit 1")
    with pytest.raises(FailedPrecondition, match=r"python3 is 3\.9\.2.*3\.11 or newer"):
        await workspaces.open("box")


async def test_a_listing_too_long_for_one_reply_keeps_the_connection(workspaces, monkeypatch):
    sandbox = await workspaces.open("box")
    await run(sandbox, "touch $(seq 1000 2999)")
    monkeypatch.setattr(link, "_MAX_LINE_BYTES", 50_000)
    monkeypatch.setattr(files, "_LISTED_AT_ONCE", 100)
    assert [int(info.path) for info in await sandbox.files.list("")] == list(range(1000, 3000))
    page = await sandbox.files.list("", after="1499", limit=150)
    assert [int(info.path) for info in page] == list(range(1500, 1650))


async def test_a_sandbox_that_falls_silent_is_given_up(workspaces, cloud, monkeypatch):
    sleepers = Sleepers()
    monkeypatch.setattr(link, "PING_SECONDS", 1)  # the helper still takes ten for each of its own
    sandbox = await workspaces.open("box")
    process = await sandbox.spawn(shell(sleepers.line))
    await sleepers.started()
    with anyio.fail_after(30):
        assert await process.wait() < 0
    await until(lambda: not sleepers.alive())


async def test_an_agent_is_fetched_for_the_sandboxs_processor(workspaces, cloud, add_program, tmp_path):
    add_program("uname", 'test "$1" = -s && echo Linux || echo arm64')
    (tools := tmp_path / "tools").mkdir()
    (tools / "node").write_text("#!/bin/sh\necho 22.0.0 $0\n")
    (tools / "npm").write_text(
        '#!/bin/sh\nfor spec; do :; done\nmkdir -p "node_modules/${spec%@*}"\n'
        'echo "$npm_config_os $npm_config_cpu" > "node_modules/${spec%@*}/run"\n'
    )
    for tool in tools.iterdir():
        tool.chmod(0o755)
    folder = f"{cloud.config['remote_folder']}/agents"
    environ = {"PATH": f"{tools}:/usr/bin:/bin"}
    installer = RemoteInstaller(tmp_path / "agents", environ, await workspaces.open("box"), folder, print)
    try:
        (executable,) = (await installer.ensure(NpmPackage("tool-{arch}", "1.0.0", "run"))).command
        assert executable == f"{folder}/tool-arm64@1.0.0/node_modules/tool-arm64/run"
        assert await anyio.Path(executable).read_text() == "linux arm64\n"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
