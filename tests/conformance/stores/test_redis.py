"""A real server on a real Redis."""

from contextlib import closing

import grpc
import pytest

from tests.support.driver import refused
from tests.support.redis import DURABLE, run_redis
from tests.support.server import Server, until

pytestmark = pytest.mark.system


def refusal(url):
    server = Server(env={"SANDLOT_STORE": url})
    (server.folder / "config.toml").write_text("")
    try:
        said = server.refusal()
    finally:
        server.discard()
    assert DURABLE["requirepass"] not in said and "Traceback" not in said
    return said


@pytest.mark.parametrize("victim", ["server", "redis"])
def test_a_turn_goes_on_through_a_kill_and_loses_nothing_that_was_seen(redis, start_server, victim):
    server = start_server(env={"SANDLOT_STORE": redis.url})
    server.logs_errors = True
    session = server.session()
    turn = session.start("ONCE PACE 2000 200\nPERMIT true\nSAY over")
    seen = [event for event, _ in zip(session.watch(), range(40), strict=False)]
    if victim == "server":
        server.restart()
    else:
        redis.kill()
        with refused("UNAVAILABLE", "STORE_UNAVAILABLE"):
            session.get()
        redis.start()
    assert session.events()[:40] == seen
    assert session.finish(turn, "ALLOW_ONCE").outcome == "COMPLETED"
    assert until(lambda: "in use by another server" in refusal(redis.url))


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"appendonly": "no"}, "appendonly yes"),
        ({"appendfsync": "everysec"}, "appendfsync always"),
        ({"maxmemory_policy": "allkeys-lru"}, "maxmemory-policy noeviction"),
    ],
)
def test_a_redis_that_could_lose_data_is_refused(tmp_path, settings, remedy):
    with run_redis(tmp_path, **settings) as redis:
        assert remedy in refusal(redis.url)
        assert "login" in refusal(redis.url.replace("the-password", "a-wrong-one"))


def test_a_full_redis_refuses_work_and_deleting_makes_room(tmp_path):
    with (
        run_redis(tmp_path, maxmemory="8mb") as redis,
        closing(Server(env={"SANDLOT_STORE": redis.url})) as server,
    ):
        server.start().logs_errors = True
        big = server.session()
        with pytest.raises(grpc.RpcError, match="maxmemory"):
            for number in range(40):
                big.run("SAY hi", attachments=[{"data": bytes([number]) * 200_000}])
        big.call("DeleteSession")
        assert server.session().ask("SAY room") == "room"
