from pathlib import Path

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.errors import AlreadyExists, NotFound, SandlotError
from sandlot_server.sandboxes.host import HostProvider
from tests.support.sandboxes import run, workspaces_in

pytestmark = pytest.mark.anyio


@pytest.fixture
async def workspaces(tmp_path):
    async with workspaces_in(tmp_path / "data") as workspaces:
        yield workspaces


class Strict(HostProvider):
    """Declares isolation, so that the rules for it can be checked with no system program."""

    async def describe(self):
        networks = [pb.Sandbox.MODEL_ONLY, pb.Sandbox.ALLOW_LIST]
        return pb.Provider(available=True, isolates=True, local_workspace=True, networks=networks)


@pytest.fixture
def plug_ins(tmp_path, monkeypatch):
    package = tmp_path / "site/extra-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        f"[sandlot.providers]\nstrict = {__name__}:Strict\nbroken = no_such_module:Provider\n"
    )
    monkeypatch.syspath_prepend(package.parent)


@pytest.mark.parametrize(
    ("fields", "reason", "says"),
    [
        ({"workspace": "{tmp}/missing"}, "BAD_CWD", "does not exist"),
        ({"workspace": "{tmp}/file"}, "BAD_CWD", "not a folder"),
        ({"workspace": "relative"}, "BAD_CWD", "not absolute"),
        ({"workspace": "/a\0"}, "BAD_CWD", "full path"),
        ({"id": "../x"}, "BAD_ID", "letters"),
        ({"provider": "bubblewarp"}, "UNKNOWN_PROVIDER", "Did you mean bubblewrap"),
        ({"provider": "bubblewrap"}, "PROVIDER_UNAVAILABLE", "Linux|package `bubblewrap`"),
        ({"provider": "broken"}, "PROVIDER_UNAVAILABLE", "no_such_module"),
        ({"image": "debian"}, "NOT_ENFORCEABLE", "image"),
        ({"limits": {"cpus": 1}}, "NOT_ENFORCEABLE", "limits.cpus"),
        ({"limits": {"cpus": float("nan")}}, "BAD_LIMIT", "limits.cpus"),
        ({"limits": {"memory_bytes": 512}}, "BAD_LIMIT", "16777216"),
        ({"network": "MODEL_ONLY"}, "NOT_ENFORCEABLE", "MODEL_ONLY"),
        ({"network": 99}, "BAD_NETWORK", "none of"),
        ({"allowed_hosts": ["example.com"]}, "BAD_NETWORK", "go together"),
        ({"provider": "strict", "network": "ALLOW_LIST"}, "BAD_NETWORK", "go together"),
        ({"provider": "strict", "network": 2, "allowed_hosts": ["https://a.b"]}, "BAD_HOST", "no scheme"),
        ({"provider": "strict", "workspace": "/"}, "CWD_NOT_ALLOWED", "system"),
        ({"provider": "strict", "workspace": "{tmp}/data"}, "CWD_NOT_ALLOWED", "server"),
        ({"provider": "strict", "workspace": "{tmp}/data/sandboxes"}, "CWD_NOT_ALLOWED", "server"),
    ],
)
async def test_what_cannot_be_given_is_refused(plug_ins, tmp_path, fields, reason, says):
    (tmp_path / "file").touch()
    asked = pb.Sandbox(**fields)
    asked.workspace = asked.workspace.format(tmp=tmp_path)
    async with workspaces_in(tmp_path / "data", {"PATH": "/nonexistent"}) as workspaces:
        with pytest.raises(SandlotError, match=says) as raised:
            await workspaces.create(asked)
        assert raised.value.reason == reason
        assert await workspaces.list() == []


async def test_the_operator_chooses_providers_and_folders(plug_ins, tmp_path):
    root = tmp_path / "projects"
    (root / "one").mkdir(parents=True)
    (root / "link").symlink_to(tmp_path)
    (tmp_path / "projects-other").mkdir()
    rules = {"default": "strict", "allowed": ("strict",), "workspace_roots": (root,)}
    async with workspaces_in(tmp_path / "data", **rules) as workspaces:
        made = await workspaces.create(pb.Sandbox(), cwd=f"{root}/one/")
        assert (made.provider, made.network, made.workspace) == (
            "strict",
            pb.Sandbox.MODEL_ONLY,
            f"{root}/one",
        )
        assert Path((await workspaces.create(pb.Sandbox())).workspace).is_dir()
        for cwd in (f"{root}/link", f"{root}/..", f"{root}-other", f"{root}-missing"):
            with pytest.raises(SandlotError, match="workspace_roots"):
                await workspaces.create(pb.Sandbox(), cwd=cwd)
        with pytest.raises(SandlotError, match="does not allow"):
            await workspaces.create(pb.Sandbox(provider="host"))


@pytest.mark.parametrize(
    "rules", [{"default": "hots"}, {"allowed": ("host", "dokcer")}, {"allowed": ("docker",)}]
)
def test_a_mistake_in_the_rules_stops_the_start(tmp_path, rules):
    with pytest.raises(SandlotError, match=r"Did you mean|not in sandboxes\.allowed"):
        workspaces_in(tmp_path, **rules)


async def test_each_provider_says_whether_it_works_or_what_to_do(plug_ins, tmp_path):
    environ = {"PATH": "/nonexistent", "DOCKER_HOST": f"unix://{tmp_path}/none"}
    async with workspaces_in(tmp_path / "data", environ) as workspaces:
        providers = await workspaces.providers()
    assert {provider.id for provider in providers if provider.available} - {"landlock"} == {"host", "strict"}
    assert {provider.id for provider in providers if provider.remedy} >= {"broken", "bubblewrap", "docker"}
    assert [provider.id for provider in providers if provider.is_default] == ["host"]


async def test_a_retry_gives_the_same_sandbox_and_other_content_is_refused(workspaces):
    first = await workspaces.create(pb.Sandbox(id="a", labels={"team": "x"}))
    assert await workspaces.create(pb.Sandbox(id="a", labels={"team": "x"})) == first
    with pytest.raises(AlreadyExists):
        await workspaces.create(pb.Sandbox(id="a"))
    await workspaces.create(pb.Sandbox(id="b"))
    assert [sandbox.id for sandbox in await workspaces.list(after="a")] == ["b"]


async def test_an_owned_sandbox_follows_its_session_and_spares_the_users_folder(workspaces, tmp_path):
    (tmp_path / "project").mkdir()
    made = await workspaces.create(pb.Sandbox(), cwd=str(tmp_path / "project"), owner="owner")
    sandbox = await workspaces.open(made.id)
    home = await sandbox.home("owner")
    await run(sandbox, "touch work")
    await workspaces.release(made.id, "owner")
    assert (await workspaces.get(made.id)).state == pb.Sandbox.SUSPENDED
    for _ in range(2):
        await workspaces.forget(made.id, "owner")
    with pytest.raises(NotFound):
        await workspaces.get(made.id)
    assert not Path(home.path).exists()
    assert (tmp_path / "project/work").exists()


async def test_a_shared_sandbox_outlasts_its_sessions(workspaces):
    made = await workspaces.create(pb.Sandbox())
    sandbox = await workspaces.open(made.id)
    one, two = await sandbox.home("one"), await sandbox.home("two")
    await workspaces.release(made.id, "one")
    await workspaces.forget(made.id, "one")
    assert (await workspaces.get(made.id)).state == pb.Sandbox.RUNNING
    assert (Path(one.path).exists(), Path(two.path).stat().st_mode & 0o777) == (False, 0o700)


async def test_a_managed_workspace_lasts_while_another_sandbox_uses_it(workspaces):
    first = await workspaces.create(pb.Sandbox(id="first"))
    await workspaces.create(pb.Sandbox(id="second"), cwd=first.workspace)
    sandbox = await workspaces.open("first")
    home = await sandbox.home("one")
    await run(sandbox, "echo kept > work")
    await workspaces.destroy("first")
    assert not Path(home.path).exists()
    assert (await run(await workspaces.open("second"), "cat work")).stdout == "kept\n"
    with pytest.raises(AlreadyExists, match="still in use"):
        await workspaces.create(pb.Sandbox(id="first"))
    await workspaces.destroy("second")
    assert not Path(first.workspace).parent.exists()


async def test_callers_at_once_share_one_start(workspaces):
    made = await workspaces.create(pb.Sandbox())
    opened = []

    async def open_it():
        opened.append(await workspaces.open(made.id))

    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(open_it)
    assert len(set(opened)) == 1
