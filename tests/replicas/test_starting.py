"""What --store accepts and refuses."""

import signal
import subprocess
from contextlib import closing

import pytest

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument
from sandlot_server.store.url import check_url
from tests.support.box import Box
from tests.support.cluster import SECRETS_KEY, replica
from tests.support.postgres import PASSWORD
from tests.support.programs import free_port
from tests.support.server import FAKE_AGENTS, Server

URL = f"postgresql://sandlot:hunter2@127.0.0.1:{free_port()}/sandlot"  # where nothing listens
KEY = {"SANDLOT_SECRETS_KEY": SECRETS_KEY}


def complaint(server):
    (server.folder / "config.toml").write_text(server.config + FAKE_AGENTS)
    try:
        done = subprocess.run(server.command, env=server.env, capture_output=True, text=True, timeout=120)
    finally:
        server.discard()
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "env", "saying"),
    [
        (["--store", URL], {}, "SANDLOT_SECRETS_KEY"),
        (["--store", URL], KEY | {"SANDLOT_TOKEN": ""}, "SANDLOT_TOKEN"),
        (["--store", URL, "--listen", "0.0.0.0:0"], KEY, "Set --advertise"),
        (["--store", URL], KEY, "Cannot use the database at 127.0.0.1:"),
        (["--store", URL.replace("postgresql", "postgress")], KEY, "unknown kind"),
        (["--advertise", "127.0.0.1:1"], {}, "need --store postgresql"),
    ],
)
def test_a_start_is_refused_with_the_remedy_and_no_password(flags, env, saying):
    said = complaint(Server(flags=flags, env=env))
    assert saying in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    "password", ["hun/ter2", "hun@ter2", "hun#ter2", "hun?ter2", "12?ter2=", "hun[ter2", "1/ter2"]
)
def test_a_password_that_breaks_the_url_is_not_quoted(password):

    with pytest.raises(InvalidArgument, match="percent-encoded") as caught:
        check_url(URL.replace("hunter2", password))
    assert "ter2" not in str(caught.value)


def test_a_memory_store_serves_and_leaves_nothing(start_server):
    server = start_server(flags=["--store", "memory"])
    session = server.session()
    assert session.ask("SAY here") == "here"
    folder = Box.of(server, session).folder
    server.restart(signal.SIGTERM)
    assert not server.stub.ListSessions(pb.ListSessionsRequest()).sessions
    assert not folder.exists()
    assert not list(server.data_dir.glob("*.db*"))


@pytest.mark.system
def test_the_password_may_be_in_a_variable_and_is_masked(cluster):
    server = replica(cluster.url.replace(f":{PASSWORD}", ""), env={"PGPASSWORD": PASSWORD}, lease_seconds=60)
    with closing(server):
        said = server.start().session().ask(f"SAY it is {PASSWORD}.")
    assert said.startswith("it is ") and PASSWORD not in said


@pytest.mark.system
def test_a_replica_with_other_keys_or_a_wrong_password_is_refused(cluster):
    cluster.start(1, lease_seconds=60)
    for variable in ("SANDLOT_TOKEN", "SANDLOT_SECRETS_KEY"):
        assert "Give all replicas the same" in complaint(replica(cluster.url, env={variable: "another"}))
    said = complaint(replica(cluster.url.replace(PASSWORD, "hunter2")))
    assert "password authentication failed" in said and "hunter2" not in said
    assert cluster.sql("SELECT count(*) FROM replicas") == "1"
