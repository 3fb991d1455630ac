"""Finds the session that a command names, and the one thing in it that is meant."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import sandlot
from sandlot_server.cli.options import Server
from sandlot_server.cli.parsing import Argument
from sandlot_server.errors import FailedPrecondition

SessionId = Annotated[str, Argument(metavar="SESSION")]


@contextmanager
def opened(server: Server, session_id: str) -> Iterator[sandlot.Session]:
    with server.connect() as client:
        yield client.session(session_id)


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
