"""The provider's objects on a real API server, which enforces the `restricted` standard and RBAC."""

import pytest

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.errors import FailedPrecondition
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
    async with using(cluster, tmp_path, runtime_class="gvisor", storage_class="fast") as workspaces:
        await workspaces.open((await workspaces.create(asked)).id)
        name = (await workspaces.get(asked.id)).external_id
        made = objects(cluster, name)
        pod, (container,) = made["pod"]["spec"], made["pod"]["spec"]["containers"]
        assert (pod["runtimeClassName"], pod["automountServiceAccountToken"]) == ("gvisor", False)
        assert container["resources"]["limits"] == {"cpu": "250m", "memory": str(512 * MIB)}
        assert workspace in [mount["mountPath"] for mount in container["volumeMounts"]]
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
