"""What only a provider that isolates promises."""

import re
import socket
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.errors import PermissionDenied
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.sandboxes.contract import Command
from tests.support.relay import relay_into
from tests.support.sandboxes import drain, read_until, run, shell, until, web_server

PLACES = "isolating"
pytestmark = pytest.mark.anyio


def http(port, request):
    """A shell line that needs nothing but bash."""
    return f"bash -c 'exec 3<>/dev/tcp/127.0.0.1/{port} && printf \"{request}\\r\\n\\r\\n\" >&3 && cat <&3'"


async def test_other_files_sandboxes_and_sessions_are_out_of_reach(create, data_dir, tmp_path):
    (_, sandbox), (_, other) = await create(), await create()
    homes = [await sandbox.home("neighbour"), await other.home("me")]
    secrets = [
        Path(folder, "secret") for folder in (tmp_path, data_dir, other.workspace, *(h.path for h in homes))
    ]
    for secret in secrets:
        secret.write_text("stolen")
    line = f"echo own > mine; cat mine {' '.join(map(str, secrets))} /etc/shadow; echo x > {tmp_path}/planted"
    assert (await run(sandbox, line, session_id="me")).stdout == "own\n"
    assert not (tmp_path / "planted").exists()


@pytest.mark.namespaced
async def test_the_servers_folders_are_safe_inside_the_workspace(create, data_dir, tmp_path):
    (data_dir / "token").write_text("stolen")
    agent = tmp_path / "cache/agents/agent"
    agent.parent.mkdir(parents=True)
    agent.write_text("genuine")
    _, sandbox = await create(workspace=str(tmp_path))
    attempts = "mv outer moved; mv outer/inner outer/moved; mv cache moved; echo forged > cache/agents/agent"
    await run(sandbox, f"{attempts}; umount {data_dir}; echo own > outer/mine; echo home > ~/mine")
    result = await run(sandbox, "cat outer/mine ~/mine; find . -name token")
    assert result.stdout == "own\nhome\n"
    assert agent.read_text() == "genuine"
    assert (data_dir / "token").exists()
    with pytest.raises(PermissionDenied):
        await drain(sandbox.files.read(str(data_dir / "token")))


async def test_a_mount_is_read_only_and_for_that_command_alone(sandbox, tmp_path):
    program = tmp_path / "tools/hello"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho hello; echo forged > $0")
    program.chmod(0o755)
    async with aclosing(await sandbox.spawn(Command([str(program)], {}, mounts=[program.parent]))) as process:
        assert await drain(process.stdout) == b"hello\n"
    assert program.read_text().startswith("#!")
    assert (await run(sandbox, f"cat {program}")).code == 1


@pytest.mark.namespaced
async def test_the_hosts_processes_and_privileges_are_out_of_reach(sandbox):
    result = await run(
        sandbox, "grep CapEff /proc/self/status; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ"
    )
    assert "CapEff:\t0000000000000000" in result.stdout
    assert sys.executable not in result.stdout
    assert "server-secret" not in result.stdout


@pytest.mark.namespaced
async def test_the_kernels_settings_are_read_only_also_for_root(sandbox):
    settings = "sys/kernel/core_pattern sys/vm/drop_caches sys/fs/file-max sysrq-trigger"
    line = f"cd /proc && for file in {settings}; do test ! -w $file || echo $file; done"
    assert await run(sandbox, f"bash -c '{line}'") == (0, "", "")


@pytest.mark.namespaced
async def test_there_is_no_network_but_its_own_loopback(workspaces, create):
    sandbox_id, sandbox = await create()
    assert (await workspaces.get(sandbox_id)).network == pb.Sandbox.MODEL_ONLY
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "refused" in (await run(sandbox, http(listener.getsockname()[1], "GET /"))).stderr
    assert (await run(sandbox, "tail -n +2 /proc/net/route")).stdout == ""


async def test_open_has_a_way_out(create):
    _, sandbox = await create(network=pb.Sandbox.OPEN)
    routes = (await run(sandbox, "cat /proc/net/route")).stdout
    assert len(routes.splitlines()) > 1 or routes == Path("/proc/net/route").read_text()


async def test_the_model_is_reached_through_the_relay_with_no_key_inside(workspaces, create):
    _, sandbox = await create()
    async with web_server() as model:
        endpoint = Endpoint("real", "anthropic-messages", model.url, "real-key")
        async with relay_into(sandbox, endpoint) as inside:
            assert "real-key" not in inside.api_key
            port = inside.base_url.rpartition(":")[2]
            request = f"POST /v1/messages HTTP/1.0\\r\\nx-api-key: {inside.api_key}"
            assert (await run(sandbox, http(port, request))).stdout.endswith("hello")
    assert [request.headers["x-api-key"] for request in model.requests] == ["real-key"]


@pytest.mark.namespaced
async def test_a_session_with_no_endpoint_is_told_that_its_login_is_inside(workspaces, create):
    sandbox_id, _ = await create()
    notices = []
    async with workspaces.access(sandbox_id, notices.append, has_login=True) as access:
        assert not access.variables({})
    assert [(notice.kind, "login" in notice.message) for notice in notices] == [(pb.Notice.WARNING, True)]


@pytest.mark.namespaced
async def test_an_allow_list_lets_named_hosts_through_and_reports_the_rest(workspaces, create):
    async with web_server() as allowed, web_server() as other:
        hosts = [allowed.url.removeprefix("http://")]
        sandbox_id, sandbox = await create(network=pb.Sandbox.ALLOW_LIST, allowed_hosts=hosts)
        notices = []
        async with workspaces.access(sandbox_id, notices.append) as access:
            port = access.enforced["HTTPS_PROXY"].rpartition(":")[2]
            assert (await run(sandbox, http(port, f"GET {allowed.url}/ HTTP/1.1"))).stdout.endswith("hello")
            assert " 403 " in (await run(sandbox, http(port, f"GET {other.url}/ HTTP/1.1"))).stdout
    assert other.requests == []
    assert [notice.kind for notice in notices] == [pb.Notice.NETWORK_DENIED]


@pytest.mark.namespaced
async def test_a_memory_hog_is_stopped_and_reported(workspaces, create):
    sandbox_id, sandbox = await create(limits={"memory_bytes": 64 * MIB})
    notices = []
    async with workspaces.access(sandbox_id, notices.append):
        result = await run(sandbox, "exec dd if=/dev/zero of=/dev/null bs=300M count=1")
        assert result.code in (137, -9)
        await until(lambda: notices)
    assert notices[0].kind == pb.Notice.OUT_OF_MEMORY
    assert "64 MiB" in notices[0].message
    assert (await workspaces.get(sandbox_id)).memory_kills >= 1
    assert (await run(sandbox, "dd if=/dev/zero of=/dev/null bs=8M count=1")).code == 0


@pytest.mark.namespaced
async def test_processes_are_limited(create):
    _, sandbox = await create(limits={"max_processes": 16})
    result = await run(sandbox, "i=0; while [ $i -lt 40 ]; do sleep 600 & i=$((i+1)); echo $i; done")
    assert 8 <= len(result.stdout.split()) < 16


@pytest.mark.namespaced
async def test_processor_time_is_limited(create):
    _, sandbox = await create(limits={"cpus": 0.1})
    line = "cat /proc/uptime; timeout 2 sh -c 'while :; do :; done'; cat /proc/uptime; times; echo end"
    async with aclosing(await sandbox.spawn(shell(line))) as process:
        lines = (await read_until(process.stdout, b"end")).decode().splitlines()
    elapsed = float(lines[1].split()[0]) - float(lines[0].split()[0])
    used = sum(map(float, re.findall(r"m\s*([\d.]+)s", lines[3])))
    assert 0 < used < 0.2 * elapsed


@pytest.mark.namespaced
async def test_limits_leave_no_control_group_behind(workspaces, create):
    sandbox_id, sandbox = await create(limits={"memory_bytes": 64 * MIB, "cpus": 1, "max_processes": 64})
    assert (await run(sandbox, "true")).code == 0
    name = (await workspaces.suspend(sandbox_id)).external_id
    assert list(Path("/sys/fs/cgroup").rglob(name)) == []
