"""Freestyle's own SDK works on the stand-in, and Sandlot's client asks nothing that it would not."""

import shutil

import anyio
import pytest

from sandlot import v1 as pb
from tests.support.hosted import places
from tests.support.manual import ROOT
from tests.support.sandboxes import workspaces_in

PROGRAM = """
import assert from "node:assert";
import { Freestyle } from "freestyle";

const { vms } = new Freestyle({ baseUrl: process.env.FREESTYLE_API_URL });
const firewall = { rules: [{ action: "allow", source: {}, destination: { public: true } }] };
const asked = { slug: "one", snapshotId: null, maxRunTotalSeconds: 60, metadata: { a: "b" }, firewall };
const { vm, vmId } = await vms.create(asked);
assert.equal((await vms.get("one")).id, vmId);
await vm.update({ maxRunTotalSeconds: 90 });
assert.equal((await vm.pause()).state, "paused");
assert.equal((await vm.start()).state, "running");

let output = "", exited;
const exit = new Promise((resolve) => { exited = resolve });
const onData = (data) => { output += Buffer.from(data) };
const exec = "test -t 0 && read x && echo got $x; exit 3";
const terminal = await vm.pty.open({ exec, onData, onExit: exited });
terminal.write("it\\n");
assert.equal(await exit, 3);
assert.match(output, /got it/);
await vm.pty.close((await vm.pty.list()).sessions[0].sessionId);
await vm.delete();
await assert.rejects(vm.data(), { status: 404 });
"""


@pytest.mark.anyio
async def test_the_vendors_sdk_makes_the_same_requests(stand_ins, tmp_path):
    with places.pointed_at(stand_ins("freestyle")) as cloud:
        cloud.requests.clear()
        command = [shutil.which("node"), "--input-type=module", "--eval", PROGRAM]
        done = await anyio.run_process(command, cwd=ROOT / "clients", env=cloud.environ, check=False)
        assert done.returncode == 0, done.stderr.decode()
        theirs = set(cloud.requests)
        cloud.requests.clear()

        async with workspaces_in(tmp_path, cloud.environ, **cloud.config) as workspaces:
            await workspaces.create(pb.Sandbox(id="box", provider="freestyle"))
            for end in (workspaces.suspend, workspaces.destroy):
                await workspaces.open("box")
                await end("box")
        assert set(cloud.requests) == theirs
