"""The first release, installed from this repository's history, to run beside the present code."""

import subprocess
import sys
import tempfile

from tests.bench.peer import FOLDER
from tests.support.manual import ROOT

COMMIT = "5166ced"
PYTHON = FOLDER / COMMIT / "bin/python"


def install():
    if not PYTHON.with_name("sandlot").exists():
        subprocess.run([sys.executable, "-m", "venv", PYTHON.parents[1]], check=True)
        with tempfile.TemporaryDirectory() as source:
            tar = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, check=True, capture_output=True).stdout
            subprocess.run(["tar", "-x"], cwd=source, input=tar, check=True)
            pinned = ["--constraint", f"{source}/requirements-dev.txt"]
            subprocess.run(
                [PYTHON, "-m", "pip", "install", "--quiet", *pinned, f"{source}[http]"], check=True
            )
