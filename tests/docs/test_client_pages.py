"""The examples of the pages about the Python client, the command line and sandboxes, as they stand."""

import sys

import pytest

from tests.support.container_engine import require
from tests.support.manual import ROOT, blocks
from tests.support.server import install

CLI, PYTHON, SANDBOXES = (ROOT / "docs" / name for name in ("cli.md", "python.md", "sandboxes.md"))


@pytest.mark.slow
def test_python(run):
    install("codex")
    assert run(sys.executable, "-c", "\n".join(blocks(PYTHON, "python"))).count("Hello.") == 2


@pytest.mark.slow
def test_command_line(run, tmp_path):
    assert "SAY First." in run("sh", "-ec", "\n".join(blocks(CLI, "sh")))
    assert sorted(file.name for file in (tmp_path / "work").iterdir()) == [
        "a.txt",
        "hello.txt",
        "review.archive",
    ]


@pytest.mark.slow
def test_sandboxes(run, tmp_path):
    run(sys.executable, "-c", *blocks(SANDBOXES, "python"))
    run("sh", "-ec", blocks(SANDBOXES, "sh")[1])
    assert [(tmp_path / "work" / name).read_text() for name in ("notes-copy/a.txt", "copy.txt")] == [
        "Hello.",
        "hello\n",
    ]


@pytest.mark.system
def test_sandboxes_by_default_and_with_curl(run, server, tmp_path):
    require({"curl": "curl"})
    isolated, _, over_http = blocks(SANDBOXES, "sh")
    assert "/home': Permission denied" in run("sh", "-ec", isolated)
    assert (tmp_path / "work/hi.txt").exists()
    output = run("sh", "-ec", over_http.replace("http://localhost:7461", server.http_url))
    assert '"stdout":"Hello.\\n"' in output and '"state":"EXITED"' in output and "hello.sh\n" in output


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ([ROOT / "examples/demo.sh"], "hello.txt\nHello from Sandlot\n"),
        ([sys.executable, ROOT / "examples/approvals.py"], "denied: touch unwanted.txt\nDone.\n"),
        ([sys.executable, ROOT / "examples/two_agents.py"], "codex: Hello. (20 tokens)\n"),
    ],
    ids=["demo", "approvals", "two_agents"],
)
@pytest.mark.slow
def test_example_programs(run, command, printed):
    install("codex")
    assert printed in run(*command)
