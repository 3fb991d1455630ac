"""What a provider promises whose sandboxes are elsewhere, and cost money."""

import os
import signal
import time
from contextlib import aclosing

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.errors import FailedPrecondition, InvalidArgument, NotFound, PermissionDenied
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.sandboxes import vendors
from tests.support.relay import relay_into
from tests.support.sandboxes import Sleepers, drain, read_until, run, shell, until, web_server, workspaces_in

PLACES = "remote"
pytestmark = pytest.mark.anyio

MARK = os.getpid()  # a stand-in's sandboxes see the processes of other test runs too
COUNT_SLEEPERS = (
    f"cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -o 'sleep 987[.]{MARK} ' | wc -l"
)


async def test_files_are_bytes_and_keep_the_rules_of_local_ones(sandbox):
    data = bytes(range(256)) * 10_000
    await sandbox.files.write("a/b", data, mode=0o640)
    await sandbox.files.move("a/b", "a/c")
    await sandbox.files.link("out", "/etc")
    assert await drain(sandbox.files.read("a/c")) == data
    listed = {info.path: info for info in await sandbox.files.list("", recursive=True)}
    assert (listed["a/c"].size, listed["a/c"].mode, listed["out"].link_target) == (len(data), 0o640, "/etc")
    assert await sandbox.files.stat("a/c") == listed["a/c"]
    for path in ("../x", "out/passwd"):
        with pytest.raises(PermissionDenied, match="leads out"):
            await drain(sandbox.files.read(path))

    async def cut_short():
        yield data
        raise OSError("the caller left")

    with pytest.raises(OSError, match="the caller left"):
        await sandbox.files.write("a/partial", cut_short())
    await sandbox.files.delete("a/c")
    with pytest.raises(NotFound):
        await sandbox.files.stat("a/partial")


async def test_seen_from_inside_kill_ends_the_whole_tree(sandbox):
    line = f"s=987; s=$s.{MARK}; sleep $s & setsid sleep $s & (setsid sleep $s &); wait"
    async with aclosing(await sandbox.spawn(shell(line))):
        with anyio.fail_after(30):
            while int((await run(sandbox, COUNT_SLEEPERS)).stdout) < 3:
                continue
    assert int((await run(sandbox, COUNT_SLEEPERS)).stdout) == 0


async def test_the_model_and_allowed_hosts_are_reached_over_stdio_with_no_key_inside(workspaces, create):
    fetch = (
        'python3 -I -c "import sys, urllib.request as u; print(u.urlopen(u.Request(sys.argv[1], {})).read())"'
    )
    async with web_server() as model, web_server() as allowed:
        hosts = [allowed.url.removeprefix("http://")]
        sandbox_id, sandbox = await create(network=pb.Sandbox.ALLOW_LIST, allowed_hosts=hosts)
        endpoint, notices = Endpoint("real", "anthropic-messages", model.url, "real-key"), []
        async with (
            workspaces.access(sandbox_id, notices.append) as access,
            relay_into(sandbox, endpoint) as inside,
        ):
            assert "real-key" not in f"{inside.api_key} {access}"
            posting = fetch.format(f"b'', {{'x-api-key': '{inside.api_key}'}}")
            assert "hello" in (await run(sandbox, f"{posting} {inside.base_url}/v1/messages")).stdout
            proxy = {"http_proxy": access.enforced["http_proxy"]}
            assert "hello" in (await run(sandbox, f"{fetch.format(None)} {allowed.url}", proxy)).stdout
            assert "403" in (await run(sandbox, f"{fetch.format(None)} {model.url}", proxy)).stderr
    assert [request.headers["x-api-key"] for request in model.requests] == ["real-key"]
    assert [notice.kind for notice in notices] == [pb.Notice.NETWORK_DENIED]


async def test_a_deleted_sessions_home_goes_and_the_sandbox_sleeps_on(workspaces, create):
    sandbox_id, sandbox = await create()
    await (await sandbox.home("one")).files.write("state", b"x")
    await workspaces.suspend(sandbox_id)
    await workspaces.forget(sandbox_id, "one")
    assert (await workspaces.get(sandbox_id)).state == pb.Sandbox.SUSPENDED
    assert await (await (await workspaces.open(sandbox_id)).home("one")).files.list("") == []


def with_wrong_key(place):
    if place.name == "kubernetes":
        return {}, place.cloud.config_with("wrong-key")
    return place.environ | {getattr(vendors, place.name.upper()).variables[0]: "wrong-key"}, place.config


def nothing_is_rented(place):
    return place.cloud is None or place.cloud.boxes == {}


async def test_a_wrong_key_is_named_and_creates_nothing(place, data_dir):
    environ, config = with_wrong_key(place)
    async with workspaces_in(data_dir, environ, **config) as workspaces:
        record = await workspaces.create(pb.Sandbox(**place.fields))
        with pytest.raises(FailedPrecondition, match="did not accept the server's key") as refused:
            await workspaces.open(record.id)
        assert "wrong-key" not in refused.value.message
        assert (await workspaces.get(record.id)).external_id == ""
    assert nothing_is_rented(place)


async def test_labels_limits_image_and_network_reach_the_vendor(workspaces, place):
    cpus, memory_mib = (None, None) if place.name == "freestyle" else (2, 4096)  # its images fix the size
    limits = {"cpus": cpus, "memory_bytes": memory_mib and memory_mib * MIB}
    asked = pb.Sandbox(**place.fields | {"image": "ours", "limits": limits})
    closed = await workspaces.create(asked, owner="ses_one")
    opened = await workspaces.create(pb.Sandbox(**place.fields, network=pb.Sandbox.OPEN))
    for record in (closed, opened):
        await workspaces.open(record.id)
    first, second = place.cloud.boxes.values()
    assert first.labels.items() >= {"sandlot-sandbox": closed.id, "sandlot-session": "ses_one"}.items()
    assert (first.image, first.cpus, first.memory_mib, first.offline) == ("ours", cpus, memory_mib, True)
    assert not (second.offline or second.cpus)
    assert (second.memory_mib or 0) == (4096 if place.name == "kubernetes" else 0)
    await workspaces.suspend(closed.id)
    await workspaces.destroy(opened.id)
    assert [box.running for box in place.cloud.boxes.values()] == [False]


@pytest.mark.parametrize("fields", [{"limits": {"max_processes": 64}}, {"workspace": "relative"}])
async def test_what_cannot_be_applied_is_refused_at_once(workspaces, place, fields):
    with pytest.raises(InvalidArgument, match=r"max_processes|full path"):
        await workspaces.create(pb.Sandbox(**place.fields | fields))


async def test_it_is_renewed_in_use_and_stops_by_itself_when_nobody_renews_it(place, data_dir, monkeypatch):
    async with workspaces_in(data_dir, place.environ, **place.config | {"lifetime_seconds": 3}) as workspaces:
        record = await workspaces.create(pb.Sandbox(**place.fields))
        sandbox = await workspaces.open(record.id)
        (box,) = place.cloud.boxes.values()
        async with aclosing(await sandbox.spawn(shell("echo kept > a; cat"))) as process:
            await until(lambda: time.time() > box.started + 4)
            await process.stdin.send(b"alive")
            await read_until(process.stdout, b"alive")
            with monkeypatch.context() as patch:
                patch.setattr(f"sandlot_server.sandboxes.vendors.{place.name}.Vendor.renew", _unreachable)
                assert await process.wait() == -signal.SIGKILL
        await until(lambda: not box.running)
        assert (await run(sandbox, "cat a")).stdout == "kept\n"


async def _unreachable(*_):
    raise OSError("unreachable")


async def test_a_broken_stream_goes_on_or_leaves_no_process(sandbox, place):
    sleepers = Sleepers()
    async with aclosing(await sandbox.spawn(shell(f"({sleepers.line}) & cat"))) as process:
        await sleepers.started()
        place.cloud.cut_streams()
        if place.name in ("daytona", "vercel"):  # these keep a log to go on from
            await process.stdin.send(b"once")
            assert await read_until(process.stdout, b"once") == b"once"
        else:
            assert await process.wait() == -signal.SIGKILL
            await until(lambda: not sleepers.alive())
    assert (await run(sandbox, "echo again")).stdout == "again\n"
