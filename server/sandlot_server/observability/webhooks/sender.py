"""Works off one webhook's cursors, oldest first. A cursor is removed only after its receiver has said yes."""

import logging
import math
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import anyio
import msgspec

from sandlot_server.concurrency import Wakeup
from sandlot_server.config.observability import WebhookConfig
from sandlot_server.errors import SandlotError
from sandlot_server.models.retry_after import retry_after
from sandlot_server.observability.webhooks.cursors import Cursor, NotCommitted
from sandlot_server.observability.webhooks.signing import signed_headers
from sandlot_server.store.contract import Store

if TYPE_CHECKING:
    import aiohttp

# Another replica's cursors are left to it for this long. They are looked for as often.
ADOPT_SECONDS = 30.0
_GONE, _OVERLOADED = 410, (429, 502, 504)  # as Standard Webhooks reads them
_MAX_RETRY_AFTER_SECONDS = 86_400

logger = logging.getLogger(__name__)


@dataclass
class _Backoff:
    failures: int = 0
    until: float = -math.inf

    def extend(self, longest: float, at_least: float = 0) -> None:
        seconds = max(min(2 ** min(self.failures, 30), longest) * random.uniform(0.5, 1), at_least)
        self.failures, self.until = self.failures + 1, anyio.current_time() + seconds


class Sender:
    def __init__(self, name: str, config: WebhookConfig, keys: list[bytes], store: Store) -> None:
        self.config = config
        self._name = name
        self._kind = f"webhook/{name}"
        self._keys = keys
        self._store = store
        self._start_ns = time.time_ns()
        self._ours: dict[str, _Backoff] = {}  # by key; one that the receiver refuses holds up no other
        self._unreachable = _Backoff()
        self._is_gone = False
        self._has_news = True
        self._idle = False
        self._changed = Wakeup()

    async def keep(self, cursor: Cursor) -> None:
        await self._store.put_record(self._kind, cursor.key, msgspec.json.encode(cursor))
        self._ours.setdefault(cursor.key, _Backoff())

    def wake(self) -> None:
        self._has_news = True
        self._changed.notify()

    async def caught_up(self) -> None:
        """Waits until all has been tried."""
        await self._changed.until(lambda: self._idle and (self._unreachable.failures or not self._has_news))

    async def send_forever(self) -> None:
        import aiohttp

        timeout = aiohttp.ClientTimeout(self.config.timeout_seconds)
        async with aiohttp.ClientSession(timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()) as http:
            while True:
                self._has_news = self._idle = False
                try:
                    next_try = await self._send_due(http)
                except Exception as error:  # the store may be away for a while, and the cursors keep
                    known = isinstance(error, SandlotError)
                    logger.error(
                        "webhooks are held up", exc_info=None if known else error, extra={"error": str(error)}
                    )
                    self._unreachable.extend(self.config.max_backoff_seconds)
                    next_try = self._unreachable.until
                self._idle = True
                self._changed.notify()
                await anyio.sleep_until(self._unreachable.until)
                with anyio.CancelScope(deadline=min(next_try, anyio.current_time() + ADOPT_SECONDS)):
                    await self._changed.until(lambda: self._has_news)

    async def _send_due(self, http: "aiohttp.ClientSession") -> float:
        """Returns when the next try is due."""
        next_try, gone = math.inf, set(self._ours)
        async for cursor in self._cursors():
            gone.discard(cursor.key)
            age = (time.time_ns() - cursor.time_ns) / 1e9
            if cursor.key not in self._ours and cursor.time_ns > self._start_ns and age < ADOPT_SECONDS:
                next_try = min(next_try, anyio.current_time() + ADOPT_SECONDS - age)
                continue
            backoff = self._ours.setdefault(cursor.key, _Backoff())
            if backoff.until <= anyio.current_time():
                too_old = age > self.config.give_up_hours * 3600
                done = not (too_old and self._unreachable.failures) and await self._send(
                    http, cursor, backoff
                )
                if too_old and not done:
                    logger.error(
                        "a webhook was given up", extra={"webhook": self._name, "id": cursor.message_id}
                    )
                    done = True
                if done:
                    await self._store.delete_record(self._kind, cursor.key)
                    del self._ours[cursor.key]
                    continue
                if self._unreachable.until > anyio.current_time():
                    return self._unreachable.until
            next_try = min(next_try, backoff.until if backoff.failures and not self._is_gone else math.inf)
        for key in gone:  # another replica has delivered them
            del self._ours[key]
        return next_try

    async def _send(self, http: "aiohttp.ClientSession", cursor: Cursor, backoff: _Backoff) -> bool:
        """Whether the cursor is finished with."""
        import aiohttp

        if self._is_gone:
            return False
        try:
            body = await cursor.body(self._store)
            headers = signed_headers(self._keys, cursor.message_id, body)
            async with http.post(self.config.url, data=body, headers=headers, allow_redirects=False) as reply:
                asked = min(retry_after(reply.headers) or 0, _MAX_RETRY_AFTER_SECONDS)
                if reply.status in _OVERLOADED or (asked and reply.status >= 400):
                    self._unreachable.extend(self.config.max_backoff_seconds, asked)
                else:
                    self._unreachable = _Backoff()
                if 200 <= reply.status < 300:
                    return True
                if reply.status == _GONE:
                    self._is_gone = True
                    message = "a webhook answered 410 Gone, and gets nothing more until the server restarts"
                    logger.error(message, extra={"webhook": self._name})
                cause = f"HTTP {reply.status}"
        except NotCommitted as absence:
            return absence.lost
        except (aiohttp.ClientError, TimeoutError) as error:
            self._unreachable.extend(self.config.max_backoff_seconds)
            cause = type(error).__name__  # its text can hold the URL, and that a token
        backoff.extend(self.config.max_backoff_seconds)
        logger.warning(
            "a webhook failed", extra={"webhook": self._name, "id": cursor.message_id, "cause": cause}
        )
        return False

    async def _cursors(self) -> AsyncIterator[Cursor]:
        after = ""
        while page := await self._store.list_records(self._kind, after, 200):
            for after, value in page:  # noqa: B007
                yield msgspec.json.decode(value, type=Cursor)
