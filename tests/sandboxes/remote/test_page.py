"""The examples of docs/hosted-sandboxes.md, as they stand, at the E2B stand-in."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import psutil
import pytest

import sandlot
from sandlot import _locations
from sandlot_server.config.schema import SandboxesConfig
from tests.support.hosted import kubernetes, places
from tests.support.manual import ROOT, blocks
from tests.support.processes import has_ended
from tests.support.server import FAKE, FAKE_AGENTS, bare_environment, until

PAGE = ROOT / "docs/hosted-sandboxes.md"
SERVE, INSTALL_IN_IMAGE = blocks(PAGE, "sh")
RENT, THROUGH_A_COMMAND, THROUGH_AN_SDK = blocks(PAGE, "python")
PROGRAMS = Path(sys.executable).parent


@pytest.fixture
def cloud(stand_ins):
    with places.pointed_at(stand_ins("e2b")) as cloud:
        yield cloud
        shutil.rmtree(cloud.folder / "disk/agents", ignore_errors=True)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_session_in_a_rented_sandbox_uses_the_agent_of_its_image(cloud, start_server, tmp_path):
    extra, key = re.fullmatch(r"pip install '\.\[(\w+)\]'.*\n(\w+)=\.\.\. sandlot serve\n", SERVE).groups()
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    folder = cloud.config["remote_folder"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("SANDLOT_")}  # for npm
    env |= {"PATH": f"{PROGRAMS}:{env['PATH']}", "SANDLOT_DATA_DIR": str(tmp_path)}
    line = INSTALL_IN_IMAGE.replace(SandboxesConfig().remote_folder, folder)
    assert folder in line
    subprocess.run(["sh", "-ec", line], env=env, check=True)

    addresses = {name: value for name, value in cloud.environ.items() if name.endswith("_URL")}
    server = start_server(
        f'[sandboxes]\nremote_folder = "{folder}"\n', env=addresses | {key: cloud.environ[key]}
    )
    with sandlot.connect(server.address, token=server.token) as client:
        scripted = functools.partial(client.create_session, endpoint="scripted")
        exec(RENT, names := {"client": types.SimpleNamespace(create_session=scripted)})
    session = server.driver(names["session"].id)
    assert folder in session.ask("RUN pwd", "ALLOW_ONCE")
    assert [box.labels["sandlot-session"] for box in cloud.boxes.values()] == [session.id]
    assert not any("Copying into" in event.notice.message for event in session.events())


@pytest.fixture
def image(cloud, tmp_path, monkeypatch):
    """Has `sandlot`, whose `claude` is the scripted agent. `docker exec -i box` leads there too."""
    (tmp_path / "config.toml").write_text(FAKE_AGENTS.replace(f"[agents.{FAKE}]", "[agents.claude]"))
    env = bare_environment(tmp_path)
    env |= {"SANDLOT_DATA_DIR": tmp_path / "data", "SANDLOT_CONFIG": tmp_path / "config.toml"}
    words = shlex.join([*(f"{name}={value}" for name, value in env.items()), str(PROGRAMS / "sandlot")])
    (programs := tmp_path / "bin").mkdir()
    for name, line in {
        "sandlot": f'exec env -i {words} "$@"',
        "docker": 'test "$1 $2 $3" = "exec -i box" && shift 3 && exec "$@"',
    }.items():
        (programs / name).write_text(f"#!/bin/sh\n{line}\n")
        (programs / name).chmod(0o755)
    monkeypatch.setattr(cloud, "path", f"{programs}:{cloud.path}")
    yield {"PATH": cloud.path, "HOME": env["HOME"], **cloud.environ}
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
        server = psutil.Process(json.loads((tmp_path / "data" / _locations.READY_FILE).read_text())["pid"])
        server.terminate()
        until(lambda: has_ended(server))


@pytest.mark.slow
def test_the_server_inside_is_reached_both_ways(image, cloud):
    turn = '    print(session.run("SAY {}").result().output_text, len(list(client.sessions())))\n'
    program = "import e2b, sandlot\n" + "".join(
        (THROUGH_A_COMMAND, turn.format("command"), THROUGH_AN_SDK, turn.format("sdk"))
    )
    done = subprocess.run([sys.executable, "-c", program], env=image, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "command 1\nsdk 2\n"), done.stderr
    assert [box.image for box in cloud.boxes.values()] == ["sandlot"]


def test_the_role_is_the_one_that_kubernetes_is_tested_with():
    rows = re.findall(r"(?m)^\| (`[a-z/`, ]+`) \| (`create`.*) \|$", PAGE.read_text())
    shown = [[re.findall(r"[a-z/]+", cell) for cell in row] for row in rows]
    assert shown == [[rule["resources"], rule["verbs"]] for rule in kubernetes.RULES]
