"""The chart, installed by real Helm on a real API server. No pod runs."""

import json
import shlex
import subprocess
from contextlib import closing

import httpx
import pytest

from sandlot_server.config import load_config
from tests.support.cluster import DEPLOY, SECRETS_KEY, is_serving
from tests.support.hosted.kubernetes import RULES
from tests.support.kube_apiserver import run_api_server
from tests.support.programs import free_port, from_conda
from tests.support.server import Server, until

pytestmark = pytest.mark.system

CHART = DEPLOY / "helm/sandlot"
REQUIRED = ["--set=image=example/sandlot:1", "--set=secretName=keys", "--set=sandboxes.image=example/box:1"]
ACCOUNT = "system:serviceaccount:agents:sandlot"


def helm(folder, *arguments, kubeconfig="none"):
    env = {"HOME": str(folder), "KUBECONFIG": str(folder / kubeconfig)}
    command = [from_conda("helm", "kubernetes-helm"), *arguments]
    return subprocess.run(command, env=env, cwd=DEPLOY.parent, capture_output=True, text=True)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """With the chart installed by the command in the docs."""
    page = (DEPLOY.parent / "docs/deploy.md").read_text().replace("\\\n", " ")
    [command] = [line for line in page.splitlines() if line.startswith("helm install")]
    more = ["--set=sandboxes.runtimeClass=gvisor", "--set=config=[limits]\nmax_live_agents = 7"]
    with run_api_server() as api:
        api.namespace("agents")
        folder = tmp_path_factory.mktemp("helm")
        done = helm(folder, *shlex.split(command)[1:], *more, kubeconfig=api.kubeconfig)
        assert (done.returncode, done.stderr) == (0, "")  # where a breach of the standard would be a warning
        yield api


@pytest.fixture
def pod(api):
    deployment = api.call("GET", "/apis/apps/v1/namespaces/agents/deployments/sandlot").json()
    pod = deployment["spec"]["template"]
    pod["metadata"]["name"] = "replica"
    return pod


def test_its_pods_meet_the_restricted_standard(api, pod):
    path = "/api/v1/namespaces/agents/pods?dryRun=All"
    api.create(path, pod)
    pod["spec"]["securityContext"]["runAsUser"] = 0
    assert 'violates PodSecurity "restricted' in api.call("POST", path, pod).json()["message"]
    namespace = api.call("GET", "/api/v1/namespaces/sandlot-sandboxes").json()
    assert namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == "restricted"


def test_a_mesh_sidecar_outlasts_the_drain(pod):
    annotations = pod["metadata"]["annotations"]
    seconds = int(annotations["proxy.istio.io/config"].removeprefix("terminationDrainDuration: ").rstrip("s"))
    assert 300 < seconds <= pod["spec"]["terminationGracePeriodSeconds"]


def test_its_services_and_its_budget_select_its_pods(api, pod):
    services = api.call("GET", "/api/v1/namespaces/agents/services").json()["items"]
    [budget] = api.call("GET", "/apis/policy/v1/namespaces/agents/poddisruptionbudgets").json()["items"]
    for selector in (
        *(each["spec"]["selector"] for each in services),
        budget["spec"]["selector"]["matchLabels"],
    ):
        assert selector == pod["metadata"]["labels"]
    containers = pod["spec"]["containers"] + pod["spec"]["initContainers"]
    offered = {(port["name"], port["containerPort"]) for each in containers for port in each["ports"]}
    ports = [port for each in services for port in each["spec"]["ports"]]
    assert {(port["appProtocol"], port["targetPort"]) for port in ports} == offered


def test_its_role_is_the_one_that_the_provider_is_tested_with(api):
    path = "/apis/rbac.authorization.k8s.io/v1/namespaces/sandlot-sandboxes/roles/sandlot"
    assert api.call("GET", path).json()["rules"] == RULES


@pytest.mark.parametrize(
    ("namespace", "verb", "resource", "allowed"),
    [
        ("sandlot-sandboxes", "create", "pods", True),
        ("sandlot-sandboxes", "create", "pods/exec", True),
        ("sandlot-sandboxes", "list", "pods", False),
        ("sandlot-sandboxes", "get", "secrets", False),
        ("agents", "get", "secrets", False),
        ("agents", "create", "pods", False),
        ("agents", "create", "pods/exec", False),
    ],
)
def test_its_account_reaches_only_sandboxes(api, namespace, verb, resource, allowed):
    resource, _, subresource = resource.partition("/")
    asked = {"namespace": namespace, "verb": verb, "resource": resource, "subresource": subresource}
    review = {"spec": {"user": ACCOUNT, "resourceAttributes": asked}}
    assert (
        api.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]
        == allowed
    )


def test_its_containers_commands_serve_and_pass_their_probes(api, pod, postgres, tmp_path):
    """They run as plain processes, on free ports of loopback, with the chart's config file."""
    grpc_port, http_port, config = free_port(), free_port(), tmp_path / "config.toml"
    config.write_text(
        api.call("GET", "/api/v1/namespaces/agents/configmaps/sandlot").json()["data"]["config.toml"]
    )
    settings = load_config(config)
    assert (settings.limits.max_live_agents, settings.sandboxes.kubernetes.runtime_class) == (7, "gvisor")
    assert pod["spec"]["terminationGracePeriodSeconds"] > settings.replicas.drain_seconds
    text = json.dumps(pod["spec"])
    here = {"7460": grpc_port, "7461": http_port, "/etc/sandlot/config.toml": config}
    for old, new in (here | dict.fromkeys(["0.0.0.0", "$(POD_IP)"], "127.0.0.1")).items():
        text = text.replace(old, str(new))
    [server], [sidecar] = (json.loads(text)[kind] for kind in ("containers", "initContainers"))

    secret = {"SANDLOT_STORE": postgres.new_database(), "SANDLOT_SECRETS_KEY": SECRETS_KEY}
    with closing(Server(env=secret)) as place:
        env = place.env | {"SANDLOT_DATA_DIR": str(place.data_dir)}
        running = [
            subprocess.Popen([*place.command[:3], *each["args"]], env=env) for each in (sidecar, server)
        ]
        try:
            until(lambda: running[1].poll() is not None or is_serving(f"127.0.0.1:{http_port}"))
            assert running[1].poll() is None
            for probe in (server[f"{kind}Probe"]["grpc"] for kind in ("startup", "liveness", "readiness")):
                assert is_serving(f"127.0.0.1:{probe['port']}", probe["service"])
            with httpx.Client(base_url=f"http://127.0.0.1:{http_port}", trust_env=False) as http:
                assert http.get(sidecar["readinessProbe"]["httpGet"]["path"]).status_code == 200
                headers = {"host": "sandlot.agents.svc:7461", "authorization": f"Bearer {place.token}"}
                assert http.get("/v1/sessions", headers=headers).json()["sessions"] == []
                on_host = {"agent": "claude", "endpoint": "scripted", "sandbox": {"provider": "host"}}
                assert "PROVIDER_NOT_ALLOWED" in http.post("/v1/sessions", json=on_host, headers=headers).text
        finally:
            for process in running:
                process.terminate()
            assert [process.wait(60) for process in running] == [0, 0]


@pytest.mark.parametrize(
    ("flag", "saying"),
    [
        ("--set=image=", "Set image"),
        ("--set=secretName=", "Set secretName"),
        ("--set=sandboxes.image=", "Set sandboxes.image"),
        ("--set=sandboxes.namespace=default", "the server's own"),
        ("--set=replicaCount=3", "replicaCount"),
    ],
)
def test_a_mistake_in_the_values_is_refused(tmp_path, flag, saying):
    done = helm(tmp_path, "template", "sandlot", CHART, *REQUIRED, flag)
    assert done.returncode and saying in done.stderr
