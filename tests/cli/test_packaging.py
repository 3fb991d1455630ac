"""Installed as a user would install it, with no extra, far from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.server import FAKE, bare_environment, install

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Shared, so that the dependencies are fetched once."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder


def built_wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source archive
    [wheel] = folder.glob("*.whl")
    sources = {"server/": "sandlot_server", "clients/python/": "sandlot"}
    tracked = run("git", "ls-files", *(folder + name for folder, name in sources.items()), cwd=ROOT).split()
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    assert {name.removeprefix("server/").removeprefix("clients/python/") for name in tracked} <= packed
    return wheel


@pytest.mark.parametrize("source", [built_wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_a_fresh_install_runs_a_real_agent(venv, tmp_path, source):
    install("codex")
    run(venv / "bin/pip", "install", "--quiet", "--no-compile", source(tmp_path / "dist"))
    (work := tmp_path / "work").mkdir()
    where = {"env": bare_environment(tmp_path) | {"PATH": "/usr/bin:/bin"}, "cwd": work}
    try:
        command = venv / "bin/sandlot", "run", "--agent", "codex", "--endpoint", "scripted", "SAY hello"
        assert run(*command, **where) == "hello\n"
        assert "pip install 'sandlot[docker]'" in run(venv / "bin/sandlot", "doctor", **where)
    finally:
        run(venv / "bin/pip", "uninstall", "--quiet", "--yes", "sandlot")


def client_wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT / "clients/python")
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(
    "source",
    [client_wheel, lambda _: f"git+{ROOT.as_uri()}#subdirectory=clients/python"],
    ids=["wheel", "git"],
)
def test_the_client_alone_brings_only_grpc_and_protobuf(server, tmp_path, source):
    run(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    run(venv / "bin/pip", "install", "--quiet", "--no-compile", source(tmp_path / "dist"))
    names = {line.partition("==")[0] for line in run(venv / "bin/pip", "list", "--format=freeze").split()}
    expected = {"sandlot-client", "grpcio", "protobuf", "googleapis-common-protos", "typing_extensions"}
    assert names - {"pip", "setuptools"} == expected
    program = f"""
import sandlot, sandlot.aio
print(sandlot.connect().create_session("{FAKE}").run("SAY hello").result().output_text)
try:
    sandlot.embedded().__enter__()
except sandlot.ServerStartError as error:
    print(error)
"""
    env = bare_environment(tmp_path) | {"SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token}
    assert run(venv / "bin/python", "-c", program, env=env, cwd=tmp_path).startswith(
        "hello\nOnly sandlot-client"
    )
