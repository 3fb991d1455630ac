"""Stores a cursor for each webhook before its event is committed, so that no crash can come between."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.config.messages import mistake
from sandlot_server.config.observability import WebhookConfig
from sandlot_server.observability.webhooks.cursors import Cursor, type_of
from sandlot_server.observability.webhooks.sender import Sender
from sandlot_server.observability.webhooks.signing import read_keys
from sandlot_server.scoping import project_of
from sandlot_server.sessions.log.observers import Outbox
from sandlot_server.store.contract import Store

_LAST_TRY_SECONDS = 2


class _Webhooks(Outbox):
    def __init__(self, senders: Sequence[Sender]) -> None:
        self._senders = senders

    async def around(
        self, session_id: str, events: Sequence[pb.Event], commit: Callable[[], Awaitable[None]]
    ) -> None:
        cursors = [Cursor.at(session_id, event) for event in events if type_of(event)]
        project = project_of(session_id)
        senders = [
            each for each in self._senders if each.config.projects is None or project in each.config.projects
        ]
        due = [(each, cursor) for each in senders for cursor in cursors if cursor.type in each.config.types]
        for sender, cursor in due:
            await sender.keep(cursor)
        await commit()
        for sender, _ in due:
            sender.wake()


@asynccontextmanager
async def open_webhooks(
    configs: Mapping[str, WebhookConfig], path: Path, store: Store, environ: Mapping[str, str]
) -> AsyncIterator[Outbox]:
    senders = []
    for name, config in configs.items():
        try:
            senders.append(Sender(name, config, read_keys(environ.get(config.secret_env, "")), store))
        except ValueError:
            raise mistake(
                path,
                f"webhooks.{name}.secret_env",
                "it must name a variable of the server that holds whsec_ and at least 24 bytes in "
                "base64. Make one with: echo whsec_$(openssl rand -base64 32)",
            ) from None
    async with anyio.create_task_group() as tasks:
        for sender in senders:
            tasks.start_soon(sender.send_forever)
        yield _Webhooks(senders)
        with anyio.move_on_after(_LAST_TRY_SECONDS):
            for sender in senders:
                await sender.caught_up()
        tasks.cancel_scope.cancel()
