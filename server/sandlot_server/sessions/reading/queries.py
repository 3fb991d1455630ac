"""Reads resources from the store alone, so that nothing is shown before it is durable."""

from collections.abc import AsyncGenerator
from typing import Any

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument, NotFound
from sandlot_server.sessions.reading import paging
from sandlot_server.sessions.reading.content import items_at, payload_of, resources
from sandlot_server.store.contract import Kind, Store

Entries = AsyncGenerator[tuple[object, Any], None]

_ITEMS_AT_ONCE = 100


async def get_resource(store: Store, session_id: str, kind: Kind, resource_id: str) -> Any:
    if resource := await store.get_resource(session_id, kind, resource_id):
        return payload_of(resource.latest)
    raise not_found(kind, resource_id)


def not_found(kind: Kind, resource_id: str) -> NotFound:
    name = kind.name.lower().replace("_", " ")
    return NotFound(
        f"{kind.name}_NOT_FOUND", f"The session has no {name} {resource_id[:200]!r}. Check the id."
    )


async def get_turn(store: Store, session_id: str, turn_id: str) -> pb.Turn:
    return await _with_waiting(store, session_id, await get_resource(store, session_id, Kind.TURN, turn_id))


async def list_sessions(
    store: Store, project: str, request: pb.ListSessionsRequest
) -> pb.ListSessionsResponse:
    if any("=" not in label for label in request.labels):
        raise InvalidArgument("BAD_FILTER", "Write each of `labels` as key=value.")
    wanted = {tuple(label.split("=", 1)) for label in request.labels}

    async def entries() -> Entries:
        [before] = paging.token_numbers(request)
        while found := await store.list_sessions(
            project, before or None, max(paging.page_size(request) + 1, 50)
        ):
            for before, session in found:
                related = request.parent_session_id in ("", session.parent_session_id)
                if related and request.state in (0, session.state) and wanted <= set(session.labels.items()):
                    yield before, session

    page, token = await paging.collect(request, entries())
    return pb.ListSessionsResponse(sessions=page, next_page_token=token)


async def list_turns(store: Store, request: pb.ListTurnsRequest) -> pb.ListTurnsResponse:
    page, token = await paging.collect(request, _entries(store, request, Kind.TURN, 0))
    return pb.ListTurnsResponse(
        turns=[await _with_waiting(store, request.session_id, turn) for turn in page], next_page_token=token
    )


async def list_permission_requests(
    store: Store, request: pb.ListPermissionRequestsRequest
) -> pb.ListPermissionRequestsResponse:
    page, token = await paging.collect(
        request, _entries(store, request, Kind.PERMISSION_REQUEST, request.state)
    )
    return pb.ListPermissionRequestsResponse(permission_requests=page, next_page_token=token)


async def list_questions(store: Store, request: pb.ListQuestionsRequest) -> pb.ListQuestionsResponse:
    page, token = await paging.collect(request, _entries(store, request, Kind.QUESTION, request.state))
    return pb.ListQuestionsResponse(questions=page, next_page_token=token)


async def list_tool_requests(
    store: Store, request: pb.ListToolRequestsRequest
) -> pb.ListToolRequestsResponse:
    page, token = await paging.collect(request, _entries(store, request, Kind.TOOL_REQUEST, request.state))
    return pb.ListToolRequestsResponse(tool_requests=page, next_page_token=token)


async def list_items(store: Store, request: pb.ListItemsRequest) -> pb.ListItemsResponse:
    after, sequence = paging.token_numbers(request, 2)
    sequence = sequence or (await store.get_session(request.session_id)).last_sequence
    if request.turn_id:
        await get_resource(store, request.session_id, Kind.TURN, request.turn_id)
    page, token = await paging.collect(
        request, items(store, request.session_id, sequence, after, request.turn_id)
    )
    return pb.ListItemsResponse(items=page, next_page_token=token, last_sequence=sequence)


async def items(store: Store, session_id: str, sequence: int, after: int = 0, turn_id: str = "") -> Entries:
    """The transcript as it stood at `sequence`."""
    while True:
        found = await store.list_resources(
            session_id, Kind.ITEM, after=after, limit=_ITEMS_AT_ONCE, turn_id=turn_id
        )
        found = [resource for resource in found if resource.first_sequence <= sequence]
        if not found:
            return
        for resource, item in zip(found, await items_at(store, session_id, found, sequence), strict=True):
            after = resource.first_sequence
            yield f"{after}.{sequence}", item


async def _entries(store: Store, request: Any, kind: Kind, state: int) -> Entries:
    [after] = paging.token_numbers(request)
    only_open = state == pb.PermissionRequest.PENDING  # the same number for every kind of request
    async for resource in resources(store, request.session_id, kind, after=after, only_open=only_open):
        if state in (0, (message := payload_of(resource.latest)).state):
            yield resource.first_sequence, message


async def _with_waiting(store: Store, session_id: str, turn: pb.Turn) -> pb.Turn:
    """WAITING has no event of its own: it is what an open request means for a running turn."""
    for kind in (Kind.PERMISSION_REQUEST, Kind.QUESTION, Kind.TOOL_REQUEST):
        if turn.state == pb.Turn.RUNNING and await store.list_resources(
            session_id, kind, limit=1, only_open=True, turn_id=turn.id
        ):
            turn.state = pb.Turn.WAITING
    return turn
