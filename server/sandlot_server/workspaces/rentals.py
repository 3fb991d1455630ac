"""Rented sandboxes cost money, so none may be made and then forgotten.

An attempt to rent one is recorded first, and its name goes on the sandbox. If the attempt fails, or the
server dies during it, whatever carries that name is destroyed.
"""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes.registry import Registry
from sandlot_server.sandboxes.remote.provider import RemoteProvider
from sandlot_server.store.contract import Records

_KIND = "rental"
_SWEEP_SECONDS = 60
_SETTLED_SECONDS = 900  # by then an attempt has ended, and its vendor's lists show what it made

log = logging.getLogger(__name__)


class Rentals:
    def __init__(
        self, records: Records, registry: Registry, find: Callable[[str], Awaitable[pb.Sandbox | None]]
    ) -> None:
        self._records, self._registry, self._find = records, registry, find
        self._under_way: set[str] = set()

    async def rent(
        self, provider: RemoteProvider, record: pb.Sandbox, save: Callable[[pb.Sandbox], Awaitable[None]]
    ) -> None:
        (attempt := pb.Sandbox()).CopyFrom(record)
        attempt.external_id = name = f"sandlot-{secrets.token_hex(8)}"
        attempt.create_time.GetCurrentTime()
        self._under_way.add(name)
        try:
            await self._records.put_record(_KIND, name, attempt.SerializeToString())
            record.external_id = await provider.create(attempt)
            await save(record)
            await self._records.delete_record(_KIND, name)
        except SandlotError:
            await self._sweep(attempt)
            raise
        finally:
            self._under_way.discard(name)

    async def sweep_forever(self, *, is_alone: bool) -> None:
        """Among replicas, a recent attempt may be another's, and still under way."""
        while True:
            try:
                after = ""
                while page := await self._records.list_records(_KIND, after, 100):
                    for after, stored in page:
                        attempt = pb.Sandbox.FromString(stored)
                        if after not in self._under_way and (is_alone or _is_settled(attempt)):
                            await self._sweep(attempt)
            except SandlotError as error:
                log.warning("could not look for forgotten sandboxes", extra={"error": error.message})
            await anyio.sleep(_SWEEP_SECONDS)

    async def _sweep(self, attempt: pb.Sandbox) -> None:
        try:
            provider, is_settled = self._registry.get(attempt.provider), _is_settled(attempt)
            assert isinstance(provider, RemoteProvider)
            record = await self._find(attempt.id)
            await provider.sweep(attempt, keep=record.external_id if record else "")
            if is_settled:
                await self._records.delete_record(_KIND, attempt.external_id)
        except SandlotError as error:
            log.warning(
                "a rented sandbox may be left", extra={"sandbox_id": attempt.id, "error": error.message}
            )


def _is_settled(attempt: pb.Sandbox) -> bool:
    return time.time() - attempt.create_time.seconds > _SETTLED_SECONDS
