"""The manual's way to stubs in any language."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.manual import ROOT, blocks
from tests.support.programs import find
from tests.support.server import bare_environment

pytestmark = pytest.mark.system


def test_the_template_generates_javas_messages(tmp_path):
    protoc = find("protoc", "install the package protobuf-compiler")
    template = yaml.safe_load(*blocks(ROOT / "docs/services.md", "yaml"))
    del template["plugins"][1]  # gRPC's plugin for Java, which the tests do not install
    (file := tmp_path / "buf.gen.yaml").write_text(yaml.safe_dump(template))
    command = [Path(sys.executable).with_name("buf"), "generate", "--template", file, "--output", tmp_path]
    subprocess.run(
        command, cwd=ROOT, env=bare_environment(tmp_path) | {"PATH": str(protoc.parent)}, check=True
    )
    made = {path.relative_to(tmp_path / "gen") for path in tmp_path.rglob("*.java")}
    assert Path("dev/sandlot/v1/Session.java") in made
    assert {path.parent for path in made} == {Path("dev/sandlot/v1")}
