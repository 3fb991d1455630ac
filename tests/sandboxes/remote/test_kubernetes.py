"""The provider's objects on a real API server, which enforces the `restricted` standard and RBAC."""

import json
from pathlib import Path

import pytest
from aiohttp import web

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.errors import FailedPrecondition, Unavailable
from tests.support.hosted import places
from tests.support.hosted.kubernetes import CORE, MISSING_IMAGE, POLICIES
from tests.support.sandboxes import workspaces_in

pytestmark = [pytest.mark.anyio, pytest.mark.system]


@pytest.fixture
def cluster(stand_ins):
    with places.pointed_at(stand_ins("kubernetes")) as cluster:
        yield cluster


def using(cluster, tmp_path, **settings):
    config = cluster.config | {"kubernetes": cluster.config["kubernetes"] | settings}
    return workspaces_in(tmp_path / "data", **config)


def objects(cluster, name):
    paths = {"pod": f"{CORE}/pods", "claim": f"{CORE}/persistentvolumeclaims", "policy": POLICIES}
    replies = {kind: cluster.api.call("GET", f"{path}/{name}") for kind, path in paths.items()}
    return {kind: reply.json() for kind, reply in replies.items() if reply.status_code == 200}


async def test_the_pod_goes_at_a_suspend_and_the_volume_at_the_end(cluster, tmp_path):
    cluster.api.create(
        "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "gvisor"}, "handler": "runsc"}
    )
    workspace = str(tmp_path / "project")
    asked = pb.Sandbox(id="_" * 100, provider="kubernetes", workspace=workspace)
    asked.limits.cpus, asked.limits.memory_bytes = 0.25, 512 * MIB
    async with using(
        cluster, tmp_path, runtime_class="gvisor", storage_class="fast", image_pull_secrets=["registry"]
    ) as workspaces:
        await workspaces.open((await workspaces.create(asked)).id)
        name = (await workspaces.get(asked.id)).external_id
        made = objects(cluster, name)
        pod, (container,) = made["pod"]["spec"], made["pod"]["spec"]["containers"]
        assert (pod["runtimeClassName"], pod["automountServiceAccountToken"]) == ("gvisor", False)
        assert container["resources"]["limits"] == {"cpu": "250m", "memory": str(512 * MIB)}
        assert workspace in [mount["mountPath"] for mount in container["volumeMounts"]]
        assert pod["imagePullSecrets"] == [{"name": "registry"}]
        assert pod["initContainers"][0]["command"][-1].endswith("/workspace"), "or root would own it"
        assert made["claim"]["spec"]["storageClassName"] == "fast"
        assert made["policy"]["spec"].keys() == {"podSelector", "policyTypes"}  # so nothing is allowed
        assert made["policy"]["spec"]["policyTypes"] == ["Ingress", "Egress"]
        await workspaces.suspend(asked.id)
        assert objects(cluster, name).keys() == {"claim", "policy"}
        await workspaces.open(asked.id)
        assert objects(cluster, name)["claim"]["metadata"]["uid"] == made["claim"]["metadata"]["uid"]
        await workspaces.destroy(asked.id)
        assert objects(cluster, name) == {}


@pytest.mark.parametrize(
    ("image", "settings", "cause"),
    [
        (MISSING_IMAGE, {}, "ImagePullBackOff"),
        ("any", {"runtime_class": "kata"}, 'RuntimeClass "kata" not found'),
        ("any", {"namespace": "default"}, 'cannot create resource "persistentvolumeclaims"'),
        ("any", {"kubeconfig": "/nonexistent/kubeconfig"}, "Cannot find the cluster"),
    ],
)
async def test_a_pod_that_cannot_start_says_why_and_is_not_left(cluster, tmp_path, image, settings, cause):
    async with using(cluster, tmp_path, **settings) as workspaces:
        record = await workspaces.create(pb.Sandbox(provider="kubernetes", image=image))
        with pytest.raises(FailedPrecondition, match=cause):
            await workspaces.open(record.id)
        assert cluster.api.call("GET", f"{CORE}/pods").json()["items"] == []
        await workspaces.destroy(record.id)


async def test_a_token_from_an_exec_plug_in_is_renewed(cluster, tmp_path):
    settings = json.loads(Path(cluster.config["kubernetes"]["kubeconfig"]).read_text())
    credential, user = tmp_path / "credential", settings["users"][0]
    version, token = "client.authentication.k8s.io/v1", user["user"]["token"]
    user["user"] = {"exec": {"apiVersion": version, "command": "cat", "args": [str(credential)]}}
    (kubeconfig := tmp_path / "kubeconfig").write_text(json.dumps(settings))

    def issue(token):
        status = {"token": token, "expirationTimestamp": "2020-01-01T00:00:00Z"}
        credential.write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))

    async with using(cluster, tmp_path, kubeconfig=str(kubeconfig)) as workspaces:
        await workspaces.create(pb.Sandbox(id="box", provider="kubernetes"))
        issue("expired")
        with pytest.raises(FailedPrecondition, match="did not accept"):
            await workspaces.open("box")
        issue(token)
        await workspaces.open("box")


async def test_a_conflict_is_not_taken_for_a_pod_that_exists(cluster, tmp_path, monkeypatch):
    ask, conflicts = cluster._ask, iter([True] * 6)

    async def conflicting(request):
        if request.method == "POST" and request.path.endswith("/pods") and next(conflicts, False):
            return web.json_response({"reason": "Conflict", "message": "the quota was modified"}, status=409)
        return await ask(request)

    monkeypatch.setattr(cluster, "_ask", conflicting)
    async with using(cluster, tmp_path) as workspaces:
        await workspaces.create(pb.Sandbox(id="box", provider="kubernetes"))
        with pytest.raises(Unavailable, match="quota was modified"):
            await workspaces.open("box")
        await workspaces.open("box")
