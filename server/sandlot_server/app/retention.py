"""Deletes suspended sessions that are too old, and the longest unused while the store is too large."""

import logging
import time

import anyio

from sandlot_server.config import Retention
from sandlot_server.errors import Elsewhere, NotFound, SandlotError
from sandlot_server.sessions.commands.lifecycle import children_of, delete_session
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.store.contract import Store

_TURN_SECONDS = 0.25

logger = logging.getLogger(__name__)


async def enforce_forever(registry: Registry, retention: Retention) -> None:
    while retention.max_age_days or retention.max_bytes:
        try:
            await _enforce(registry, retention)
        except SandlotError as error:
            logger.warning("retention could not be enforced", extra={"error": error.message})
        await anyio.sleep(retention.check_seconds)


async def _enforce(registry: Registry, retention: Retention) -> None:
    store = registry.services.store
    kept: set[str] = set()
    while oldest := [each for each in await store.sessions_by_age(len(kept) + 1) if each.id not in kept]:
        session = oldest[0]
        age_days = (time.time_ns() - session.update_time.ToNanoseconds()) / 86_400e9
        too_old = retention.max_age_days and age_days > retention.max_age_days
        if not (too_old or await _is_too_large(store, retention.max_bytes)):
            return
        try:
            if await children_of(store, session.id):  # they are newer or in use, and would go with it
                kept.add(session.id)
                continue
            await delete_session(registry, session.id, only_at=session.last_sequence)
            logger.info("deleted a session under the retention policy", extra={"session": session.id})
        except (Elsewhere, NotFound):  # replicas take turns, each with its own, so that the oldest goes first
            await anyio.sleep(_TURN_SECONDS)
        except Exception as error:  # one session must hold up neither the others nor the server
            logger.warning(
                "a session could not be deleted", extra={"session": session.id, "error": str(error)}
            )
            kept.add(session.id)


async def _is_too_large(store: Store, max_bytes: int | None) -> bool:
    """False too if no deletion could help."""
    if not max_bytes or await store.size() <= max_bytes:
        return False
    if (in_use := await store.size_in_use()) > max_bytes:
        message = "sessions in use alone are over retention.max_bytes, so none is deleted for its sake"
        logger.warning(message, extra={"bytes": in_use})
    return in_use <= max_bytes
