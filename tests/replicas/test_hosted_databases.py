"""URLs as hosted services give them, on a real PostgreSQL with TLS and behind a real PgBouncer."""

import socket
import subprocess
from contextlib import closing, contextmanager

import pytest

from sandlot_server.store.postgres.connecting import Connector
from sandlot_server.store.postgres.schema import MIGRATIONS
from tests.support.cluster import replica
from tests.support.postgres import PASSWORD, run_postgres
from tests.support.programs import find, free_port
from tests.support.server import until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("hosted databases")]
HARMLESS = (
    "connect_timeout=5&keepalives=1&keepalives_idle=30&gssencmode=disable&sslsni=1&application_name=ours"
)


@pytest.fixture(scope="module")
def database():
    with run_postgres(fsync=False) as postgres:
        postgres.certificate = postgres.enable_tls()
        yield postgres


@contextmanager
def pgbouncer(postgres, url, mode, more=""):
    port = free_port()
    (users := postgres.folder / "users").write_text(f'"sandlot" "{PASSWORD}"\n')
    (config := postgres.folder / f"{port}.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {users}\n"
        f"pool_mode = {mode}\n{more}"
    )
    program = find("pgbouncer", "install the package pgbouncer", ["/usr/sbin"])
    with subprocess.Popen([program, config], **postgres.options) as process:
        try:
            until(lambda: is_listening(port))
            yield url.replace(f":{postgres.port}/", f":{port}/")
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def works(url, **options):
    with closing(replica(url, **options)) as server:
        assert server.start().session().ask("SAY stored") == "stored"


def refusal(url):
    with closing(replica(url)) as server:
        return server.refusal()


def schemas_with_tables(postgres, url):
    return postgres.sql("SELECT DISTINCT schemaname FROM pg_tables WHERE tablename = 'events'", url)


@pytest.mark.parametrize("query", ["sslrootcert=system", "sslmode=require&channel_binding=require"])
def test_the_certificate_is_verified_against_the_systems_authorities(database, query):
    url = f"{database.new_database()}?{query}&{HARMLESS}"
    assert "Name its authority in sslrootcert" in refusal(url)
    works(url, env={"SSL_CERT_FILE": str(database.certificate)})


@pytest.mark.anyio
async def test_each_parameter_has_its_effect(database):
    db = await Connector(f"{database.url}?sslmode=require&{HARMLESS}").connect()
    sql = "SELECT ssl, current_setting('application_name') FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    assert tuple(await db.fetchrow(sql)) == (True, "ours")
    assert db._transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30
    await db.close()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError):
        await Connector(f"postgresql://u@127.0.0.1:{silent.getsockname()[1]}/d?connect_timeout=1").connect()


def test_a_protection_that_cannot_be_given_is_refused_by_name(database):
    assert "gssencmode=require is not supported. Use sslmode" in refusal(f"{database.url}?gssencmode=require")


def test_pgbouncer_in_session_mode_works(database):
    with pgbouncer(database, url := database.new_database(), "session") as pooled:
        works(pooled)
    assert schemas_with_tables(database, url) == "sandlot"


@pytest.mark.parametrize("more", ["", "server_round_robin = 1\nmin_pool_size = 4"])
def test_transaction_mode_is_refused(database, more):
    with pgbouncer(database, url := database.new_database(), "transaction", more) as pooled:
        assert "Use session mode" in refusal(pooled)
    assert schemas_with_tables(database, url) == ""


def test_tables_that_the_first_release_put_in_public_are_moved(database):
    url, versions = database.new_database(), "CREATE TABLE sandlot.migrations AS SELECT 1 AS version"
    database.sql(f"{MIGRATIONS[0]}; CREATE SCHEMA sandlot; {versions}", url)
    database.sql("INSERT INTO public.records VALUES ('kind', 'kept', '')", url)
    works(url)
    assert database.sql("SELECT key FROM sandlot.records WHERE kind = 'kind'", url) == "kept"
