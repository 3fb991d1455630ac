"""All that waits for an answer in a project."""

from sandlot import v1 as pb
from sandlot_server.scoping import bare
from sandlot_server.sessions.machine.state import DELEGATED_TURN
from sandlot_server.sessions.reading import paging
from sandlot_server.sessions.reading.content import payload_of
from sandlot_server.sessions.reading.queries import Entries
from sandlot_server.store.contract import Store

_PROMPT_CHARS = 500
_FIELDS = {
    pb.PermissionRequest: "permission_request",
    pb.Question: "question",
    pb.ToolRequest: "tool_request",
}


async def list_inbox(store: Store, project: str, request: pb.ListInboxRequest) -> pb.ListInboxResponse:
    async def entries() -> Entries:
        after = tuple(paging.token_numbers(request, 3))
        while found := await store.list_waiting(project, after, paging.page_size(request) + 1):
            for after, session, event, turn in found:
                is_copied_up = session.parent_session_id and event.turn_id == DELEGATED_TURN
                if session.id and not is_copied_up:
                    entry = pb.InboxEntry(**{_FIELDS[type(payload := payload_of(event))]: payload})
                    entry.session_id, entry.agent, entry.prompt = (
                        bare(session.id),
                        session.agent,
                        turn.prompt[:_PROMPT_CHARS],
                    )
                    entry.cwd, entry.git_url = session.cwd, session.git_url
                    entry.labels.update(session.labels)
                    yield ".".join(map(str, after)), entry

    cursor = await store.feed_head()
    page, token = await paging.collect(request, entries())
    return pb.ListInboxResponse(entries=page, next_page_token=token, cursor=cursor)
