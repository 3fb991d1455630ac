"""The suite on landlock and bubblewrap once more, as an ordinary user who may make no control group."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.container_engine import require

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[3]
NOBODY = 65534


@pytest.fixture
def as_nobody():
    """Python and the checkout may lie in root's home. A mount namespace shows those two, and no more."""
    require({"bwrap": "bubblewrap", "setpriv": "util-linux"})
    if os.geteuid():
        pytest.fail("becoming another user needs root", pytrace=False)
    needed = sorted({Path(sys.base_prefix), Path(sys.prefix), ROOT})
    closed = {above for path in needed for above in path.parents if not above.stat().st_mode & 0o001}
    view = [word for folder in sorted(closed) for word in ("--tmpfs", folder)]
    for path in needed:
        view += [word for above in reversed(path.parents) for word in ("--dir", above)]
        view += ["--ro-bind", path, path]
    drop = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"]
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        environ = {
            "PATH": "/usr/bin:/bin",
            "HOME": home,
            "TMPDIR": home,
            "DOCKER_HOST": f"unix://{home}/none",
        }
        yield lambda *arguments: subprocess.run(
            [
                "bwrap",
                "--dev-bind",
                "/",
                "/",
                "--cap-add",
                "ALL",
                *view,
                *drop,
                sys.executable,
                "-m",
                *arguments,
            ],
            env=environ | {"HYPOTHESIS_STORAGE_DIRECTORY": home},
            cwd=ROOT,
            capture_output=True,
            text=True,
        )


def test_all_but_the_limits_work(as_nobody):
    chosen = "(landlock or bubblewrap) and not (limit or hog or through_the_server)"
    done = as_nobody("pytest", Path(__file__).parent, "-m", "", "-k", chosen, "-p", "no:cacheprovider")
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr


def test_doctor_says_how_to_get_limits(as_nobody):
    done = as_nobody("sandlot_server", "doctor")
    [line] = [line for line in done.stdout.splitlines() if line.split()[:2] == ["ok", "bubblewrap"]]
    assert "Limits need control groups" in line
