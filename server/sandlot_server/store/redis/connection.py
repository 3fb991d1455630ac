"""The way to Redis: its fitness for a store, this server's sole claim on it, and atomic commits."""

import secrets
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from sandlot_server.concurrency import in_background
from sandlot_server.errors import (
    FailedPrecondition,
    InvalidArgument,
    ResourceExhausted,
    SandlotError,
    Unavailable,
)
from sandlot_server.store.url import check_url

Command = Sequence[str | bytes | int | float]

PREFIX = "sandlot:"
_FORMAT = b"1"
_FULL = 0.95  # of maxmemory. The rest is for the turns that are running

# Its arguments are commands, each after its length. EXPECT compares a hash's field, and comes before any
# write. FEED adds to a sorted set under a counter's next number, so that those rise in the order of commits.
_COMMIT = f"""
if redis.call('GET', '{PREFIX}owner') ~= ARGV[1] then return 'deposed' end
local at = 2
while at <= #ARGV do
  local last, name, key = at + tonumber(ARGV[at]), ARGV[at + 1], '{PREFIX}' .. ARGV[at + 2]
  if name == 'EXPECT' then
    if (redis.call('HGET', key, ARGV[at + 3]) or '') ~= ARGV[at + 4] then return 'unexpected' end
  elseif name == 'FEED' then
    redis.call('ZADD', key, redis.call('INCR', '{PREFIX}fed'), ARGV[at + 3])
  else
    redis.call(name, key, unpack(ARGV, at + 3, last))
  end
  at = last + 1
end
return 'done'
"""
_CLAIM = f"""
redis.call('DEL', '{PREFIX}owner')
redis.call('MSET', '{PREFIX}owner', ARGV[1], '{PREFIX}format', ARGV[2])
"""
# Fields of hashes, up to the first that reaches a number of bytes.
_TAKE = f"""
local found, room = {{}}, tonumber(ARGV[1])
for at = 2, #ARGV, 2 do
  found[#found + 1] = redis.call('HGET', '{PREFIX}' .. ARGV[at], ARGV[at + 1]) or ''
  room = room - #found[#found]
  if room <= 0 then break end
end
return found
"""


class Connection:
    def __init__(self, client: Redis, place: str) -> None:
        self._client, self._place = client, place
        self._token = secrets.token_hex(16)
        self._commit, self._take = client.register_script(_COMMIT), client.register_script(_TAKE)

    async def call(self, name: str, key: str, *arguments: str | bytes | int | float) -> Any:
        with self._asking():
            return await self._client.execute_command(name, PREFIX + key, *arguments)  # type: ignore[no-untyped-call]

    async def take(self, fields: Iterable[tuple[str, str | int]], max_bytes: int) -> list[bytes]:
        """Empty for one that is missing."""
        parts = [part for field in fields for part in field]
        with self._asking():
            return list(await self._take(args=[max_bytes, *parts])) if parts else []

    async def commit(self, commands: Iterable[Command]) -> bool:
        """False if an EXPECT did not hold."""
        with self._asking():
            outcome = await self._commit(
                args=[self._token, *(part for it in commands for part in (len(it), *it))]
            )
        if outcome == b"deposed":
            cause = f"Another server has taken Redis at {self._place}, or it was emptied. Stop this one."
            raise FailedPrecondition("STORE_IN_USE", cause)
        return bool(outcome == b"done")

    async def check_room(self) -> None:
        with self._asking():
            memory = await self._client.info("memory")
        if 0 < _FULL * memory["maxmemory"] < memory["used_memory"]:
            raise _full()

    async def require_fit(self) -> None:
        with self._asking():
            info, syncs = await self._client.info(), "always"
            with suppress(exceptions.ResponseError):  # hosted ones hide their settings
                syncs = str((await self._client.config_get("appendfsync"))["appendfsync"])
        faults = {
            "`maxmemory-policy noeviction`, or it may drop events": info["maxmemory_policy"] != "noeviction",
            "`appendonly yes`, or a crash loses what it holds": not info["aof_enabled"],
            "`appendfsync always`, or a crash loses the latest commits": syncs != "always",
            "`cluster-enabled no`": info.get("cluster_enabled"),
        }
        if remedies := [remedy for remedy, is_wrong in faults.items() if is_wrong]:
            raise FailedPrecondition("BAD_STORE", f"Redis at {self._place} needs {'; and '.join(remedies)}.")
        if await self.call("GET", "format") not in (None, _FORMAT):
            cause = (
                f"Redis at {self._place} holds the data of a newer Sandlot, which is left untouched. Upgrade."
            )
            raise FailedPrecondition("BAD_STORE", cause)

    @asynccontextmanager
    async def claimed(self) -> AsyncIterator[None]:
        """A subscription shows that the owner lives, and ends the moment that it dies."""
        channel = f"{PREFIX}{self._client.connection_pool.connection_kwargs.get('db', 0)}:owner"

        async def stay() -> None:
            while True:
                with suppress(exceptions.RedisError):  # it subscribes again once Redis is back
                    await presence.get_message(timeout=10)
                await anyio.sleep(0.1)

        async with self._client.pubsub() as presence:
            with self._asking():
                await presence.subscribe(channel)
                await presence.get_message(timeout=10)
                [(_, present)] = await self._client.pubsub_numsub(channel)
            if present > 1:
                cause = f"Redis at {self._place} is in use by another server. Only PostgreSQL can be shared."
                raise FailedPrecondition("STORE_IN_USE", cause)
            with self._asking():  # a script that begins by deleting may write even to a Redis that is full
                await self._client.eval(_CLAIM, 0, self._token, _FORMAT)
            async with in_background(stay):
                yield

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except exceptions.RedisError as error:
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> SandlotError:
        if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
            return FailedPrecondition(
                "BAD_STORE", f"Redis at {self._place} refused: {error} Check the URL's login."
            )
        if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
            return Unavailable(
                "STORE_UNAVAILABLE", f"Cannot reach Redis at {self._place}: {error} Try again."
            )
        if isinstance(error, exceptions.OutOfMemoryError):
            return _full()
        return Unavailable("STORE_FAILED", f"Redis at {self._place} failed: {error}. Check its log.")


def _full() -> ResourceExhausted:
    return ResourceExhausted("DISK_FULL", "Redis is at its maxmemory. Raise that, or delete sessions.")


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Connection]:
    place = check_url(url)
    try:
        # A commit whose answer is lost may have been made, so none is sent twice.
        pool = BlockingConnectionPool.from_url(
            url, retry=Retry(NoBackoff(), 0), socket_timeout=60, socket_connect_timeout=10, protocol=2
        )
    except ValueError as error:
        raise InvalidArgument("BAD_FLAG", f"--store is not a valid URL: {error}") from None
    async with Redis.from_pool(pool) as client:
        connection = Connection(client, place)
        await connection.require_fit()
        async with connection.claimed():
            yield connection
