"""The compose file and the Dockerfile, as far as they can be checked with no image to start from."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from sandlot_server.config.schema import ReplicasConfig
from tests.support.cluster import DEPLOY
from tests.support.programs import from_conda

KEYS = {"POSTGRES_PASSWORD": "a/b@c", "SANDLOT_TOKEN": "token", "SANDLOT_SECRETS_KEY": "key"}


def compose_config(folder, variables):
    command = [from_conda("docker-compose", "docker-compose"), "--file", DEPLOY / "compose.yaml"]
    env = {"HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/no-engine.sock", **variables}
    return subprocess.run([*command, "config", "--format=json"], env=env, capture_output=True, text=True)


@pytest.mark.system
def test_compose_takes_the_file_and_its_parts_agree(tmp_path):
    done = compose_config(tmp_path, KEYS)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    [mount] = services["balancer"]["volumes"]
    [cluster] = yaml.safe_load(Path(mount["source"]).read_text())["static_resources"]["clusters"]
    endpoints = cluster["load_assignment"]["endpoints"][0]["lb_endpoints"]
    names = [each["endpoint"]["address"]["socket_address"]["address"] for each in endpoints]
    assert names == [name for name in services if "build" in services[name]]
    for name in names:
        variables = services[name]["environment"]
        assert variables["SANDLOT_ADVERTISE"] == f"{name}:7460"
        assert variables["PGPASSWORD"] == services["postgres"]["environment"]["POSTGRES_PASSWORD"] == "a/b@c"
        minutes, seconds = map(int, re.findall(r"\d+", services[name]["stop_grace_period"]))
        assert 60 * minutes + seconds > ReplicasConfig().drain_seconds


@pytest.mark.system
@pytest.mark.parametrize("missing", KEYS)
def test_compose_has_no_default_secret(tmp_path, missing):
    done = compose_config(tmp_path, KEYS | {missing: ""})
    assert done.returncode and missing in done.stderr


def test_the_dockerfile_names_what_exists_and_the_charts_user():
    text, root = (DEPLOY / "Dockerfile").read_text(), DEPLOY.parent
    project = tomllib.loads((root / "pyproject.toml").read_text())
    copied = {name for line in re.findall(r"(?m)^COPY (?!--)(.*) \S+$", text) for name in line.split()}
    assert all((root / name).exists() for name in copied)
    assert copied >= {
        name.rpartition("/")[0] for name in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    }
    assert set(re.search(r"ARG EXTRAS=(.*)", text)[1].split(",")) <= set(
        project["project"]["optional-dependencies"]
    )
    user = re.search(r"(?m)^USER (\d+)", text)[1]
    assert f"runAsUser: {user}\n" in (DEPLOY / "helm/sandlot/templates/deployment.yaml").read_text()
