"""The TypeScript client, installed from its tarball in an empty project. The programs are in typescript/."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.clients import scenario
from tests.gateway.certificates import self_signed
from tests.support.manual import DOCS, blocks
from tests.support.server import bare_environment, install

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("typescript")


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Holds the programs and the manual's examples, checked against the tarball's types and compiled."""
    folder = tmp_path_factory.mktemp("typescript")
    tools = ROOT / "clients/node_modules"
    assert tools.is_dir(), "Run `npm ci` in clients/, as `make test` does."
    run("npm", "pack", "--pack-destination", folder, cwd=ROOT / "clients/typescript")
    (folder / "package.json").write_text('{"type": "module"}')
    run("npm", "install", "--prefer-offline", "--no-audit", *folder.glob("*.tgz"), cwd=folder)
    (folder / "node_modules/zod").symlink_to(tools / "zod")

    shutil.copytree(Path(__file__).parent / "typescript", folder, dirs_exist_ok=True)
    examples = blocks(DOCS / "typescript.md", "ts")
    (folder / "manual.ts").write_text("\n".join(examples))
    options = {"strict": True, "module": "nodenext", "target": "es2022", "skipLibCheck": True}
    options |= {"types": ["node"], "typeRoots": [str(tools / "@types")]}
    (folder / "tsconfig.json").write_text(json.dumps({"compilerOptions": options}))
    run(tools / ".bin/tsc", cwd=folder)
    install("claude")
    return folder


def environment(project, server, **more):
    return (
        bare_environment(project) | {"SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token} | more
    )


@pytest.mark.parametrize("entry", ["node", "web"])
def test_the_scenario_survives_a_dropped_connection(project, server, tmp_path, entry):
    with scenario.dropped_in_mid_turn(server, tmp_path) as cutter:
        env = environment(project, server, SANDLOT_ADDRESS=cutter.url)
        run("node", "scenario.js", entry, scenario.AGENT, tmp_path, scenario.PROMPT, cwd=project, env=env)


def test_the_thin_layer(project, server):
    env = environment(project, server, HTTP_URL=server.http_url)
    assert "# pass 13\n" in run("node", "--test-reporter=tap", "behaviour.js", cwd=project, env=env)


def test_functions_as_tools(project, server):
    run("node", "tools.js", cwd=project, env=environment(project, server))


def test_the_manuals_examples_find_the_local_server(project, start_server):
    server = start_server(env={"SANDLOT_TOKEN": ""})
    server.stub = server.connect((server.data_dir / "token").read_text().strip())
    env = bare_environment(project) | {"SANDLOT_DATA_DIR": str(server.data_dir)}
    output = run("node", "manual.js", cwd=project, env=env)
    assert re.fullmatch(
        r"Hello\..*turnEnded\nRESULT\s+42\n.*Red.*notes.txt 0n\nUNKNOWN_AGENT\n", output, re.DOTALL
    )


def test_mutual_tls(project, start_server, tmp_path):
    (cert, key), (client_cert, client_key) = self_signed(tmp_path, "server"), self_signed(tmp_path, "client")
    config = f'[tls]\ncert_file = "{cert}"\nkey_file = "{key}"\nclient_ca_file = "{client_cert}"\n'
    server = start_server(config, listen="127.0.0.1:0")
    files = {"CA_FILE": cert, "CLIENT_CERT_FILE": client_cert, "CLIENT_KEY_FILE": client_key}
    env = environment(project, server, **{f"SANDLOT_{name}": str(path) for name, path in files.items()})
    program = 'import {connect} from "@sandlot/client"; console.log((await connect().agent("fake")).id)'
    assert run("node", "--input-type=module", "--eval", program, cwd=project, env=env) == "fake\n"
    assert server.stop() == 0  # the fixture's own stub speaks no TLS
