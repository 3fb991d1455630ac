"""One replica's membership, and the leases that hang on it. One renewal keeps any number of leases."""

import secrets
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

import anyio

from sandlot_server.errors import Elsewhere, FailedPrecondition, SandlotError
from sandlot_server.store.contract import Lease
from sandlot_server.store.postgres.database import RETRY_SECONDS, Database, unavailable

RENEWALS_PER_LEASE = 5
_MAX_HANG_SECONDS = 60

_REAP = "DELETE FROM replicas WHERE expires < now()"
_EXPIRY = "clock_timestamp() + make_interval(secs => ?)"


@dataclass(frozen=True)
class Member:
    name: str
    key_digest: bytes  # of the keys that all replicas must share
    lease_seconds: float


class PostgresLeases:
    def __init__(self, replica: Member, database: Database, url: str) -> None:
        self.name = replica.name
        self.run = secrets.token_hex(8)
        self.on_release: Callable[[], None] = lambda: None
        self.on_lapse: Callable[[], None] = lambda: None
        self._replica, self._db, self._url = replica, database, url
        self._last_awake = anyio.current_time()  # of the server's own loop
        self._address, self._accepting = "", True
        self._lapsed = anyio.Event()
        self._deadline = 0.0  # by this machine's clock, and so earlier than the database's
        self._held: set[str] = set()  # with this replica as their home too

    @property
    def lapsed(self) -> anyio.Event:
        self.check()
        return self._lapsed

    def check(self) -> bool:
        """Whether this is still a member. After a pause, any task may be the first to find that it is not."""
        if anyio.current_time() >= self._deadline and not self._lapsed.is_set():
            self._lapsed.set()
            self._forget_held()
            self.on_lapse()
        return not self._lapsed.is_set()

    async def join(self, *, starting: bool = True) -> bool:
        """A replica that starts replaces its former run, which the data folder's lock shows to be dead."""
        replica, began = self._replica, anyio.current_time()
        await self._db.fetch(_REAP)
        sql = f"""INSERT INTO replicas VALUES (?, ?, ?, ?, ?, {_EXPIRY}) ON CONFLICT (name) DO UPDATE
                  SET run = excluded.run, key_digest = excluded.key_digest, address = excluded.address,
                      accepting = excluded.accepting, expires = excluded.expires
                  WHERE ? OR replicas.run = excluded.run RETURNING true"""
        row = self.name, self.run, replica.key_digest, self._address, self._accepting, replica.lease_seconds
        if not await self._db.fetch(sql, *row, starting):
            return False
        if await self._db.fetch("SELECT FROM replicas WHERE key_digest <> ?", replica.key_digest):
            await self.leave()
            raise FailedPrecondition(
                "KEYS_DIFFER",
                "A running replica has another SANDLOT_TOKEN or SANDLOT_SECRETS_KEY. Give all replicas the "
                "same. To change them, stop every replica first.",
            )
        self._deadline, self._lapsed = began + replica.lease_seconds, anyio.Event()
        self._forget_held()
        return True

    async def rejoin(self) -> None:
        while True:
            with suppress(SandlotError):
                if await self.join(starting=False):
                    return
            await anyio.sleep(RETRY_SECONDS)

    async def leave(self) -> None:
        await self._db.fetch("DELETE FROM replicas WHERE name = ? AND run = ?", self.name, self.run)

    async def renew_forever(self) -> None:
        """In a thread of its own, so that a busy server keeps its leases. One that hangs does not."""
        stop = threading.Event()
        threading.Thread(target=lambda: anyio.run(self._renew_until, stop), daemon=True).start()
        try:
            while True:
                self._last_awake = anyio.current_time()
                pause = self._replica.lease_seconds / RENEWALS_PER_LEASE
                await anyio.sleep(min(pause, self._deadline - self._last_awake) if self.check() else pause)
        finally:
            stop.set()

    async def _renew_until(self, stop: threading.Event) -> None:
        seconds = self._replica.lease_seconds
        sql = f"UPDATE replicas SET expires = {_EXPIRY} WHERE name = ? AND run = ? RETURNING true"
        async with Database(self._url, 1, seconds) as db:
            while not stop.is_set():
                began = anyio.current_time()
                if began < min(self._deadline, self._last_awake + _MAX_HANG_SECONDS + seconds):
                    with anyio.CancelScope(deadline=self._deadline), suppress(SandlotError):
                        member = await db.fetch(sql, seconds, self.name, self.run)
                        if anyio.current_time() < self._deadline:
                            self._deadline = began + seconds if member else 0
                            await db.fetch(_REAP)
                await anyio.sleep_until(began + seconds / RENEWALS_PER_LEASE)

    async def announce(self, address: str, *, accepting: bool) -> None:
        self._address, self._accepting = address, accepting
        sql = "UPDATE replicas SET address = ?, accepting = ? WHERE name = ? AND run = ?"
        await self._db.fetch(sql, address, accepting, self.name, self.run)

    async def peer(self) -> str:
        sql = "SELECT address FROM replicas WHERE accepting AND address <> '' AND name <> ? ORDER BY random()"
        rows = await self._db.fetch(sql, self.name)
        return rows[0][0] if rows else ""

    async def claim(self, sandbox_id: str) -> Lease:
        if not self.check():
            raise unavailable("this replica's leases have run out")
        if sandbox_id in (held := self._held):
            return Lease(self.name, self._address, self.name)
        sql = """SELECT coalesce(l.holder, ''), coalesce(r.address, ''), l.home
                 FROM claim(?, ?) l LEFT JOIN replicas r ON r.name = l.holder"""
        lease = Lease(*(await self._db.fetch(sql, self.name, sandbox_id))[0])
        if lease.holder == lease.home == self.name:
            held.add(sandbox_id)
        return lease

    async def make_home(self, sandbox_id: str) -> None:
        sql = "UPDATE leases SET home = holder WHERE sandbox = ? AND holder = ? RETURNING true"
        if not await self._db.fetch(sql, sandbox_id, self.name):
            raise Elsewhere

    async def release(self, keep: Collection[str], *, only_borrowed: bool = False) -> None:
        borrowed = "AND holder <> home AND home IN (SELECT name FROM replicas WHERE accepting)"
        sql = f"""WITH freed AS (
                      UPDATE leases SET holder = NULL WHERE holder = ? AND sandbox <> ALL(?)
                      {borrowed if only_borrowed else ""} RETURNING true
                  ) SELECT count(*) FROM freed"""
        freed = True  # if the answer is lost
        try:
            [(freed,)] = await self._db.fetch(sql, self.name, list(keep))
        finally:
            if freed or not only_borrowed:
                self._forget_held()

    async def forget(self, sandbox_id: str) -> None:
        await self._db.fetch("DELETE FROM leases WHERE sandbox = ? AND holder = ?", sandbox_id, self.name)
        self._held.discard(sandbox_id)

    async def agents_elsewhere(self, project: str) -> tuple[int, int]:
        sql = """SELECT sum(agents), sum(lacking) FROM agent_shares JOIN replicas USING (run)
                 WHERE project = ? AND run <> ?"""
        [(agents, lacking)] = await self._db.fetch(sql, project, self.run)
        return agents or 0, lacking or 0

    async def reserve_agents(self, project: str, running: int, wanted: int, limit: int) -> int:
        sql = "SELECT reserve_agents(?, ?, ?, ?, ?)"
        return int((await self._db.fetch(sql, self.run, project, running, wanted, limit))[0][0])

    def _forget_held(self) -> None:
        self._held = set()  # another set, so that a claim that is on its way back adds nothing to it
        self.on_release()
