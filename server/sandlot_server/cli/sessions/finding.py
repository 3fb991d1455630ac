"""Finds the session that a command names, and the one thing in it that is meant."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any, NamedTuple

import sandlot
from sandlot import v1 as pb
from sandlot._sync.client import connect_to
from sandlot_server.cli import kept
from sandlot_server.cli.inbox import summary
from sandlot_server.cli.options import FIRST_CONTACT_SECONDS, Server
from sandlot_server.cli.parsing import Argument
from sandlot_server.cli.screen import Screen
from sandlot_server.errors import FailedPrecondition

SessionId = Annotated[str, Argument(metavar="SESSION")]


class Listed(NamedTuple):
    info: pb.Session
    title: str
    waiting: str = ""


@contextmanager
def opened(server: Server, session_id: str) -> Iterator[sandlot.Session]:
    with connected(server, session_id) as (client, _):
        yield client.session(session_id)


@contextmanager
def connected(server: Server, session_id: str) -> Iterator[tuple[sandlot.Client, kept.Kept | None]]:
    """A client of the server that has the session. For one that a run has kept, it is started."""
    if keeper := None if server.address else kept.holding(session_id):
        with keeper.reach() as target, connect_to(target, FIRST_CONTACT_SECONDS) as client:
            yield client, keeper
    else:
        with server.connect() as client:
            yield client, None


def listed(server: Server, **filters: Any) -> list[Listed]:
    """The server's sessions and, unless one is named, those that runs have kept. Newest first."""
    found = []
    runs = [] if server.address else kept.everything()
    if server.address or server.token or kept.machine_has_a_server():
        try:
            with server.connect() as client:
                found += _ask(client, filters)
        except sandlot.Unavailable as error:
            if not runs:
                raise
            Screen().note(f"Only the sessions of `run` and `chat` are listed. {error.message}", "yellow")
    for run in runs:
        with suppress(sandlot.Unavailable):
            if target := run.live_target():
                with connect_to(target, 0) as client:
                    found += _ask(client, filters)
                continue
        found += [
            Listed(it.info, it.title) for it in run.index.sessions.values() if _meets(it.info, **filters)
        ]
    return sorted(found, key=lambda it: -it.info.create_time.ToNanoseconds())


def _ask(client: sandlot.Client, filters: dict[str, Any]) -> list[Listed]:
    waiting = {it.session_id: summary(it) for it in reversed(list(client.inbox()))}
    return [
        Listed(it, kept.title_of(client, it), waiting.get(it.id, "")) for it in client.sessions(**filters)
    ]


def _meets(
    info: pb.Session,
    state: str | None = None,
    labels: dict[str, str] | None = None,
    parent_session_id: str = "",
) -> bool:
    return (
        state in (None, pb.Session.State.Name(info.state))
        and (labels or {}).items() <= dict(info.labels).items()
        and parent_session_id in ("", info.parent_session_id)
    )


def only(ids: Sequence[str], what: str, session: sandlot.Session) -> str:
    if not ids:
        raise FailedPrecondition(
            "NONE_OPEN", f"There is no {what}. See `sandlot sessions show {session.id}`."
        )
    if len(ids) > 1:
        raise FailedPrecondition(
            "AMBIGUOUS", f"There is more than one {what}. Name one of: {', '.join(ids)}."
        )
    return ids[0]
