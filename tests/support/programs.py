"""Finds the programs that system tests run."""

import os
import shutil
import socket
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"  # where .ci/run puts conda-forge's programs


def find(program, remedy, folders=()):
    path = os.pathsep.join([*map(str, folders), str(TOOLS), os.environ.get("PATH", os.defpath)])
    found = shutil.which(program, path=path)
    assert found, f"{program} is missing: {remedy}"
    return Path(found)


def from_conda(program, package):
    return find(program, f"micromamba create -y -p .tools -c conda-forge {package}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
