"""Runs the examples in the pages about agents."""

import os
import subprocess
import sys
import tomllib

from sandlot import v1 as pb
from tests.support.manual import DOCS, blocks
from tests.support.server import SUPPORT, install

PARROT = f"""#!{sys.executable} -u
import json, sys
for line in sys.stdin:
    for word in json.loads(line)["ask"].split():
        print(json.dumps({{"word": word + "! "}}))
    print(json.dumps({{"done": True}}))
"""


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return {"PATH": f"{path.parent}{os.pathsep}{os.defpath}"}


def test_each_control_works_as_shown(server, tmp_path):
    install("claude")
    install("codex")
    subprocess.run(
        [sys.executable, "-c", "\n".join(blocks(DOCS / "controls.md", "python"))],
        env=server.env | {"SANDLOT_ADDRESS": server.address},
        cwd=tmp_path,
        check=True,
    )
    assert (tmp_path / "session.md").read_text().startswith("# Session")


def test_an_acp_agent_is_added_by_the_config_file_alone(start_server, tmp_path):
    script = (SUPPORT / "acp_agent.py").read_text().replace(".acp-agent", ".my-agent")
    env = program(tmp_path / "my-agent", f"#!{sys.executable}\n{script}")
    session = start_server(blocks(DOCS / "adding-an-agent.md", "toml")[0], env=env).session("mine")
    assert session.ask("SAY hello") == "hello"
    assert session.fork().ask("RECALL") == "SAY hello"


def test_an_adapter_is_added_by_its_entry_point(start_server, tmp_path):
    [source] = blocks(DOCS / "adding-an-agent.md", "python")
    [(group, points)] = tomllib.loads(blocks(DOCS / "adding-an-agent.md", "toml")[-1])["project"][
        "entry-points"
    ].items()
    (tmp_path / "sandlot_parrot.py").write_text(source)
    (installed := tmp_path / "sandlot_parrot-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: sandlot-parrot\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nparrot = {points['parrot']}\n")
    server = start_server(env=program(tmp_path / "parrot", PARROT) | {"PYTHONPATH": str(tmp_path)})

    features = server.stub.GetAgent(pb.GetAgentRequest(agent_id="parrot")).features
    assert (features["text_deltas"], features["fork"]) == (pb.Agent.NATIVE, pb.Agent.UNSUPPORTED)
    session = server.session("parrot")
    assert [session.ask(prompt) for prompt in ("pretty polly", "again")] == ["pretty! polly! ", "again! "]


def test_the_example_of_an_agents_settings_is_accepted(start_server):
    server = start_server(*blocks(DOCS / "agents.md", "toml"))
    assert server.stub.GetAgent(pb.GetAgentRequest(agent_id="claude")).version == ""
