import anyio
import pytest

from sandlot_server.agents.catalog import BUILT_IN, Catalog
from sandlot_server.config import AgentConfig
from sandlot_server.errors import FailedPrecondition, InvalidArgument


@pytest.fixture
def catalog(tmp_path):
    return lambda **agents: Catalog(agents, tmp_path / "agents", {"PATH": str(tmp_path)})


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "my-agent"
    path.touch(0o755)
    return path


def test_every_built_in_loads_and_only_sandlots_own_is_installed_at_first(catalog):
    agents = [catalog().describe(agent_id) for agent_id in BUILT_IN]
    assert [(agent.id, agent.error, agent.installed) for agent in agents] == [
        (id, "", id == "builtin") for id in BUILT_IN
    ]


def test_an_unknown_agent_gets_a_suggestion(catalog):
    with pytest.raises(InvalidArgument, match="Did you mean claude"):
        catalog().get("cluade")
    with pytest.raises(InvalidArgument):
        catalog().describe("acp")


def test_every_vendors_agent_can_use_a_login(catalog):
    names = set(BUILT_IN) - {"builtin"}
    agents = catalog(**dict.fromkeys(names, AgentConfig(use_login=True)))
    assert [name for name in names if not agents.get(name).login_paths] == []


def test_a_version_replaces_the_pinned_one(catalog):
    assert catalog(codex=AgentConfig(version="0.1.2")).describe("codex").version == "0.1.2"


def test_a_command_is_used_instead_of_an_install(catalog, program):
    agents = catalog(Claude=AgentConfig(command=("my-agent", "--flag"), env={"A": "b"}))
    found = anyio.run(agents.ensure, "claude", pytest.fail)
    assert (found.command, found.mounts, found.env) == ([str(program), "--flag"], [program], {"A": "b"})
    assert (agents.describe("claude").installed, agents.describe("claude").version) == (True, "")


@pytest.mark.parametrize(("protocol", "apis"), [("ACP", []), ("claude", ["anthropic-messages"])])
def test_the_config_file_adds_an_agent(catalog, program, protocol, apis):
    agents = catalog(mine=AgentConfig(protocol=protocol, command=(str(program),)))
    agent = agents.describe("mine")
    assert "mine" in agents.ids()
    assert (agents.get("mine").id, agent.apis, agent.installed, agent.verified) == ("mine", apis, True, False)


def test_an_agent_that_cannot_be_installed_says_what_to_do(catalog):
    with pytest.raises(FailedPrecondition, match=r"not on the server's PATH.*\[agents.cursor\]"):
        anyio.run(catalog().ensure, "cursor", print)


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("codx", AgentConfig(version="1.0.0"), "Did you mean codex"),
        ("mine", AgentConfig(protocol="apc", command=("x",)), "unknown protocol"),
        ("mine", AgentConfig(protocol="acp"), "needs a command"),
        ("my/agent", AgentConfig(protocol="acp", command=("x",)), "letters, digits"),
        ("claude", AgentConfig(command=("x",), version="1.0.0"), "Remove one"),
        ("claude", AgentConfig(state_paths=("~/.claude",)), "under HOME"),
        ("claude", AgentConfig(state_paths=("a/../..",)), "under HOME"),
        ("mine", AgentConfig(protocol="acp", command=("x",), use_login=True), "no login"),
        ("builtin", AgentConfig(use_login=True), "no login"),
        ("claude", AgentConfig(version="../latest"), "exact one"),
    ],
)
def test_a_mistake_in_the_config_names_its_table(catalog, name, config, cause):
    with pytest.raises(InvalidArgument, match=rf"\[agents.{name}\].*{cause}"):
        catalog(**{name: config})


def test_plug_ins_are_listed_even_if_they_fail_to_load(catalog, tmp_path, monkeypatch):
    (tmp_path / "good_plug_in.py").write_text("from sandlot_server.agents.claude import ADAPTER\nOTHER = 1\n")
    (tmp_path / "bad_plug_in.py").write_text("raise RuntimeError('no licence')\n")
    info = tmp_path / "plug_ins-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plug-ins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[sandlot.agents]\ngood = good_plug_in:ADAPTER\nbad = bad_plug_in:ADAPTER\nodd = good_plug_in:OTHER\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    agents = catalog()
    assert {"good", "bad", "odd"} < set(agents.ids())
    assert (agents.get("good").id, agents.describe("good").error) == ("good", "")
    assert "RuntimeError: no licence" in agents.describe("bad").error
    assert "not an Adapter" in agents.describe("odd").error
    with pytest.raises(FailedPrecondition, match="no licence"):
        agents.get("bad")
