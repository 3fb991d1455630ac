"""`sandlot inbox`."""

from collections.abc import Sequence

from sandlot import v1 as pb
from sandlot_server.cli.options import Json, Server
from sandlot_server.cli.screen import ago, print_list


def inbox(*, as_json: Json = False, server: Server) -> None:
    """List all that waits for an answer, oldest first.

    `sandlot attach SESSION` shows one whole, and answers it.
    """

    def row(it: pb.InboxEntry) -> Sequence[object]:
        waiting = getattr(it, it.WhichOneof("waiting") or "permission_request")
        return (
            it.session_id,
            waiting.id,
            ago(waiting.create_time),
            it.labels.get("title") or it.prompt,
            summary(it),
        )

    with server.connect() as client:
        print_list(client.inbox(), ("SESSION", "REQUEST", "ASKED", "TITLE", "WAITING"), row, as_json, (3, 4))


def summary(entry: pb.InboxEntry) -> str:
    if entry.HasField("question"):
        return " ".join(part.text for part in entry.question.parts)
    if entry.HasField("tool_request"):
        return f"the result of {entry.tool_request.name}"
    return entry.permission_request.tool_call.command.line or entry.permission_request.title
