"""Events and batches for tests of the stores."""

from contextlib import contextmanager

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError, first_cause
from sandlot_server.store.contract import Batch

ALL = 1 << 30


class Log:
    """Numbers and appends the events of one session."""

    def __init__(self, store, session_id="s", head=0):
        self.store, self.id, self.head = store, session_id, head

    async def create(self, state="SUSPENDED", **fields):
        await self.add({"session_updated": pb.Session(id=self.id, state=state, **fields)})
        return self

    async def add(self, *payloads, **rest):
        events = [
            pb.Event(session_id=self.id, sequence=n, **p) for n, p in enumerate(payloads, self.head + 1)
        ]
        for event in events:
            event.time.GetCurrentTime()
        await self.store.append(self.id, Batch(events, **rest))
        self.head += len(events)
        return events


def notice(text="hello"):
    return {"notice": {"message": text}}


def turn(payload, turn_id, prompt=""):
    return {"turn_id": turn_id, payload: {"id": turn_id, "prompt": prompt}}


def item(payload, item_id, turn_id=""):
    return {"turn_id": turn_id, payload: {"id": item_id}}


async def messages(store, session_id="s", after=1):
    return [pb.Event.FromString(e.data).notice.message for e in await store.read(session_id, after, ALL, ALL)]


@contextmanager
def refusal(reason):
    with pytest.raises((SandlotError, ExceptionGroup)) as caught:
        yield caught
    assert first_cause(caught.value).reason == reason


def open_replica(url, name="a", lease_seconds=60, key_digest=b"keys"):
    from sandlot_server.store.postgres.leases import Member
    from sandlot_server.store.postgres.store import open_postgres

    return open_postgres(url, Member(name, key_digest, lease_seconds))


async def wakes(store, session_id, after, cause, seconds=30):
    """Checks that a wait lasts until `cause` has run, and then ends."""
    with anyio.fail_after(seconds):
        async with anyio.create_task_group() as tasks:
            woke = anyio.Event()

            async def wait():
                await store.wait(session_id, after)
                woke.set()

            tasks.start_soon(wait)
            for _ in range(10):  # more round trips than the wait needs to settle
                await store.size()
            assert not woke.is_set()
            await cause()
