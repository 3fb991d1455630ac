"""The Go client, built with Debian's Go packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clients.scenario import AGENT, PROMPT, dropped_in_mid_turn
from tests.support.manual import blocks
from tests.support.server import install

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/services.md"
LIBRARIES = Path("/usr/share/gocode")
PACKAGES = "golang-go protoc-gen-go protoc-gen-go-grpc golang-google-grpc-dev golang-google-genproto-dev"


@pytest.fixture(scope="module")
def go(tmp_path_factory):
    found = all(map(shutil.which, ("go", "protoc-gen-go", "protoc-gen-go-grpc")))
    assert found and (LIBRARIES / "src/google.golang.org/grpc").is_dir(), f"install the packages {PACKAGES}"
    path = tmp_path_factory.mktemp("gopath")
    module = shutil.copytree(ROOT / "clients/go", path / "src/sandlot.dev/go")
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(path),
        "GO111MODULE": "off",
        "GOPATH": f"{path}:{LIBRARIES}",
    }

    def run(*command):
        done = subprocess.run(command, cwd=module, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def example(go, tmp_path_factory):
    program = tmp_path_factory.mktemp("bin") / "example"
    go("go", "build", "-o", program, "./example")

    def run(token, *arguments):
        env = {"SANDLOT_TOKEN": token}
        return subprocess.run([program, *arguments], env=env, input="y\n", capture_output=True, text=True)

    return run


def test_it_is_vetted_and_formatted(go):
    go("go", "vet", "./...")
    assert go("gofmt", "-l", ".") == ""


def test_the_stubs_are_current(go, tmp_path):
    buf = Path(sys.executable).with_name("buf")
    subprocess.run(
        [buf, "generate", "--template", "clients/go/buf.gen.yaml", "-o", tmp_path], cwd=ROOT, check=True
    )
    made, kept = (
        {f.name: f.read_bytes() for f in root.glob("clients/go/sandlotv1/*")} for root in (tmp_path, ROOT)
    )
    assert made and made == kept, "run `make generate-go`"


def test_the_scenario(example, server, tmp_path):
    with dropped_in_mid_turn(server, tmp_path) as way:
        flags = ["-address", way.address, "-agent", AGENT, "-endpoint", "scripted", "-cwd", tmp_path]
        done = example(server.token, *flags, PROMPT)
        assert done.returncode == 0, done.stderr
    before, question, after = done.stdout.split("\n")
    assert (before, question.startswith("Allow"), after) == ("Before.", True, "After.")


def test_the_manuals_program_with_a_token_as_read_from_a_file(go, server, tmp_path):
    install("claude")
    [shown] = blocks(PAGE, "go")
    shown = shown.replace("127.0.0.1:7460", server.http_url.removeprefix("http://"))
    main = (
        f'func main() {{ if err := hello(context.TODO(), "{server.token}\\n"); err != nil {{ panic(err) }} }}'
    )
    (program := tmp_path / "main.go").write_text(f"package main\n{shown}\n{main}")
    assert go("go", "run", program) == "Hello."


def test_the_manual_points_a_module_at_a_clone(tmp_path):
    (tmp_path / "sandlot").symlink_to(ROOT)
    (project := tmp_path / "project").mkdir()
    edit, _needs_the_internet = blocks(PAGE, "sh")[0].splitlines()
    script = f"go mod init project; {edit}; go list -m -f '{{{{.Dir}}}}' sandlot.dev/go"
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GOPROXY": "off"}
    found = subprocess.check_output(["sh", "-ec", script], cwd=project, env=env, text=True)
    assert Path(found.strip()).samefile(ROOT / "clients/go")


def test_an_error_has_its_reason(example, server):
    done = example("wrong", "-address", server.http_url.removeprefix("http://"), "SAY hello")
    assert (done.returncode, "BAD_TOKEN" in done.stderr) == (1, True)
