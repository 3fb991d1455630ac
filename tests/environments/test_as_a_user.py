"""The command line, the example and the suite runner, with a real agent and real projects."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.environments.conftest import config_for
from tests.support.git_servers import GIT_TOKEN, Origin, new_key, ssh_host
from tests.support.manual import ROOT
from tests.support.repositories import write
from tests.support.server import bare_environment, install, until

PYTHON = {
    "calc.py": "from helper import ONE\n\ndef add(a, b):\n    return (a - b) * ONE\n",
    "test_calc.py": "from calc import add\n\nassert add(2, 2) == 4\n",
    "Makefile": "setup:\n\tmkdir -p libs; echo 'ONE = 1' > libs/helper.py\n"
    "test:\n\tPYTHONPATH=libs python3 -B test_calc.py\n",
}
FIX = "RUN sed -i s/-/+/ calc.py"
RUN = ("run", "--agent", "claude", "--endpoint", "scripted", "--yes")


@pytest.fixture
def sandlot(tmp_path):
    install("claude")
    environ = bare_environment(tmp_path)
    helper = f"!f() {{ echo username=me; echo password={GIT_TOKEN}; }}; f"
    write(
        tmp_path / "home",
        {".gitconfig": f'[credential]\nhelper = "{helper}"\n[user]\nname = Me\nemail = me@localhost\n'},
    )

    def run(*arguments, code=0, env=()):
        argv = [sys.executable, "-m", "sandlot_server", *map(str, arguments)]
        done = subprocess.run(
            argv, env=environ | dict(env), cwd=tmp_path, input="", capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        assert GIT_TOKEN not in done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_one_command_takes_a_ticket_to_a_branch(sandlot, host):
    origin = host.origin("me/calc", PYTHON)
    command = (*RUN, "--repo", origin.url, "--setup", "make setup", "--check", "make test", "--push")
    assert "Only these branches" in sandlot(*command, "main", FIX, code=1)
    assert "Nothing was pushed" in sandlot(*command, "sandlot/fix", "RUN touch unrelated", code=1)
    assert not origin.at("sandlot/fix")
    assert "Pushed sandlot/fix: 1 commit" in sandlot(*command, "sandlot/fix", FIX)
    assert origin.changed("sandlot/fix") == ["calc.py"]
    assert origin.git("log", "-1", "--format=%an", "sandlot/fix") == "Me"


def test_the_commands_for_a_servers_environments(sandlot, site):
    origin, env = site.origin(), {"SANDLOT_ADDRESS": site.server.address, "SANDLOT_TOKEN": site.server.token}
    sandlot("environments", "create", "typed", "--repo", origin.url, "--setup", "exit 4", env=env)
    assert "code 4" in sandlot("environments", "build", "typed", code=1, env=env)
    sandlot("environments", "update", "typed", "--setup", "echo installed", env=env)
    assert "installed\nBuilt typed" in sandlot("environments", "build", "typed", env=env)
    assert f"succeeded {origin.first[:12]}" in sandlot("environments", "list", env=env)
    sandlot("run", "-a", "fake", "--environment", "typed", "-s", "T-1", "RUN touch one", env=env)
    assert json.loads(sandlot("sessions", "push", "T-1", "sandlot/1", "--json", env=env))[
        "commit"
    ] == origin.at("sandlot/1")


def test_a_case_of_a_suite_starts_from_an_environment(sandlot, site, tmp_path):
    environment = site.environment(site.origin(PYTHON), setup="make setup")
    case = {"name": "add", "environment": environment, "files": {"more": "x"}, "prompt": FIX}
    suite = {
        "targets": {"one": {"agent": "fake"}},
        "cases": [case | {"expect": [{"command": "make test && ls more"}]}],
    }
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    sandlot(
        "eval", "suite.yaml", env={"SANDLOT_ADDRESS": site.server.address, "SANDLOT_TOKEN": site.server.token}
    )


def test_the_example_survives_a_restart_of_itself_and_of_the_server(start_site, tmp_path):
    install("claude")
    site, example = start_site(), ROOT / "examples/ticket_to_branch.py"
    origin, server = site.origin(PYTHON), site.server
    (tickets := tmp_path / "tickets.json").write_text(json.dumps({"T-1": FIX}))
    options = {
        "env": bare_environment(tmp_path)
        | {"SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token},
        "text": True,
    }
    argv = [sys.executable, example, origin.url, tickets, "scripted"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as first:
        asked = first.stdout.readline()
        first.kill()
    assert asked.startswith("T-1 wants to run 'sed")
    server.restart()
    said = subprocess.run(argv, input="y\n", capture_output=True, check=True, **options).stdout
    assert said.endswith(f"T-1 is on sandlot/T-1 at {origin.at('sandlot/T-1')}\n")
    assert origin.changed("sandlot/T-1") == ["calc.py"] and len(example.read_text().splitlines()) < 60


@pytest.mark.system
def test_ssh_with_a_servers_key_and_with_the_users_own_agent(sandlot, host, tmp_path):
    (keys := tmp_path / "keys").mkdir()
    (ssh := tmp_path / "home/.ssh").mkdir()
    with (
        ssh_host(keys) as start,
        subprocess.Popen(["ssh-agent", "-D", "-a", keys / "agent"], env={}) as agent,
    ):
        try:
            origin = Origin(tmp_path, "app", {}, f"{start}{tmp_path}/app.git")
            env = {"SSH_AUTH_SOCK": str(keys / "agent")}
            until((keys / "agent").exists)
            subprocess.run(["ssh-add", "-q", keys / "key"], env=env, check=True)
            command = (*RUN, "--repo", origin.url, "--push")
            (ssh / "known_hosts").write_text(
                f"[127.0.0.1]:{start.rpartition(':')[2]} {new_key(keys / 'other')}"
            )
            assert "Add the host's key" in sandlot(*command, "sandlot/own", "SAY hi", env=env, code=1)
            shutil.copy(keys / "known_hosts", ssh)
            sandlot(*command, "sandlot/own", "RUN touch one$SSH_AUTH_SOCK", env=env)
            assert origin.changed("sandlot/own") == ["one"]

            table = f'[git.ssh]\nurl_prefix = "{start}"\n'
            table += 'ssh_key_file = "keys/key"\nknown_hosts_file = "keys/known_hosts"\n'
            (tmp_path / "config.toml").write_text(
                config_for(host, f'[sandboxes]\nreadable = ["keys"]\n{table}')
            )
            line = f"RUN cat {keys}/key > stolen || touch refused"
            sandlot(*command, "sandlot/key", "--config", "config.toml", line, env={"GIT_TOKEN": GIT_TOKEN})
            assert "refused" in origin.changed("sandlot/key")
        finally:
            agent.kill()


@pytest.mark.system
@pytest.mark.parametrize("provider", ["landlock", "bubblewrap"])
@pytest.mark.parametrize("language", ["python", "node"])
def test_projects_whose_set_up_installs_dependencies(sandlot, host, tmp_path, provider, language):
    """Neither has a .gitignore. The packages are in the repository, since tests reach no registry."""
    if language == "python":
        info = "helper-1.dist-info/"
        write(
            tmp_path / "wheel",
            {
                "helper.py": "ONE = 1\n",
                f"{info}METADATA": "Metadata-Version: 2.1\nName: helper\nVersion: 1\n",
                f"{info}WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
                f"{info}RECORD": "",
            },
        )
        shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "wheel")
        files = PYTHON | {"wheels/helper-1-py3-none-any.whl": (tmp_path / "packed.zip").read_bytes()}
        setup = "/usr/bin/python3 -m venv venv; venv/bin/pip install -q --no-index -f wheels helper"
        check, fix, fixed = "venv/bin/pip show -q helper && venv/bin/python -B test_calc.py", FIX, "calc.py"
    else:
        package = {"name": "calc", "dependencies": {"one": "file:one"}, "scripts": {"test": "node test.js"}}
        files = {
            "package.json": json.dumps(package),
            "one/package.json": '{"name": "one", "version": "1.0.0"}',
        }
        files |= {"one/index.js": "module.exports = 1", "test.js": "process.exit(require('one') + 1)"}
        setup, check = "npm install --offline --install-links --no-audit", "npm test"
        fix, fixed = "RUN sed -i s/+/-/ test.js", "test.js"
    origin, config = host.origin(f"me/{language}-{provider}", files), tmp_path / "config.toml"
    node = shutil.which("node").rpartition("/bin/")[0]
    config.write_text(f'[sandboxes]\nreadable = ["{node}"]\n')
    path = f"export PATH={node}/bin:$PATH; "
    options = ("--sandbox", provider, "--config", config, "--setup", path + setup, "--check", path + check)
    sandlot(
        *RUN,
        "--repo",
        origin.url,
        *options,
        "--push",
        "sandlot/fix",
        f"{fix} && git add -A && git commit -qm Fix",
    )
    assert origin.changed("sandlot/fix") == [fixed] and origin.subjects("sandlot/fix") == ["Fix"]
