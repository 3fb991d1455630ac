import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_short_soak():
    """In a process of its own, since it adopts orphans."""
    command = [sys.executable, "-m", "tests.faults.soak", "3"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    figures = json.loads(output[output.index("{\n") :])
    assert figures["kills under load"] == 3
    assert figures["turns acknowledged"] > 0
