import pytest

from sandlot import v1 as pb
from tests.support.archives import download, upload
from tests.support.driver import refused

OVER_HTTP = [{"name": "tracker", "url": "http://127.0.0.1:1/mcp"}]


@pytest.mark.parametrize(
    ("servers", "saying"),
    [
        ([{"name": "a__b", "command": ["true"]}], "name of its own"),
        ([{"name": "a", "command": ["true"]}] * 2, "name of its own"),
        ([{"name": "a"}], "either"),
        ([{"name": "a", "url": "127.0.0.1:1"}], "http://"),
        ([{"name": "a", "command": ["true"], "headers": {"A": "b"}}], "mixes"),
        ([{"name": "a", "command": ["true"], "env": {"A": "${ABSENT}"}}], "${ABSENT}"),
    ],
)
def test_a_server_that_could_not_work_is_refused(server, servers, saying):
    with refused("INVALID_ARGUMENT", "BAD_SETTING", saying):
        server.session(mcp_servers=servers)


@pytest.mark.system
def test_a_url_is_refused_in_a_sandbox_that_reaches_only_the_model(start_server):
    server, isolated = start_server(), {"provider": "bubblewrap"}
    with refused("INVALID_ARGUMENT", "BAD_SETTING", saying="MODEL_ONLY"):
        server.session(sandbox=isolated, mcp_servers=OVER_HTTP)
    assert not server.stub.ListSessions(pb.ListSessionsRequest()).sessions
    with refused("INVALID_ARGUMENT", "BAD_SETTING", saying="MODEL_ONLY"):
        server.session(sandbox=isolated).update(mcp_servers=OVER_HTTP)
    with refused("INVALID_ARGUMENT", "BAD_SETTING", saying="MODEL_ONLY"):
        archive = download(server.session(mcp_servers=OVER_HTTP))
        upload(server, archive, id="copy", sandbox=isolated, trust_settings=True)
    listed = isolated | {"network": "ALLOW_LIST", "allowed_hosts": ["127.0.0.1:1"]}
    assert server.session(sandbox=listed, mcp_servers=OVER_HTTP).get().mcp_servers
