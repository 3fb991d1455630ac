"""All that a session changed, or a range of its turns: in pages, or as a patch."""

import hashlib
import zlib
from collections.abc import AsyncIterator

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument
from sandlot_server.masking.masker import Masker
from sandlot_server.sessions.driver.checkpoints import repository_of
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.reading import paging
from sandlot_server.sessions.reading.queries import not_found
from sandlot_server.sessions.reading.timeline import Timeline
from sandlot_server.store.contract import Kind
from sandlot_server.workspaces.checkpoints import Move, Repository

_NO_CHANGE = hashlib.sha256().hexdigest()


async def get_diff(registry: Registry, request: pb.GetDiffRequest) -> pb.Diff:
    async def masker_of(driver: Driver) -> Masker:
        return driver.log.masker

    repository, move = await session_change(registry.services, request)
    if move is None:
        return pb.Diff(digest=_NO_CHANGE)
    return await page_of(repository, move, request, await registry.command(request.session_id, masker_of))


async def get_patch(services: Services, request: pb.GetPatchRequest) -> AsyncIterator[bytes]:
    repository, move = await session_change(services, request)
    if move:
        async for piece in repository.patch(move):
            yield piece


async def session_change(
    services: Services, request: pb.GetDiffRequest | pb.GetPatchRequest
) -> tuple[Repository, Move | None]:
    """Two whole checkpoints that differ by that change alone. None if no turn changed anything."""
    session = await services.store.get_session(request.session_id)
    timeline = await Timeline.read(services.store, session)
    for turn_id in filter(None, (request.from_turn_id, request.to_turn_id)):
        if turn_id not in timeline.before:
            if await services.store.get_resource(session.id, Kind.TURN, turn_id) is None:
                raise not_found(Kind.TURN, turn_id)
            raise FailedPrecondition(
                "TURN_NOT_RUN", f"The turn {turn_id!r} has not run to an end. Wait for it, or name another."
            )
    turns = (*timeline.before[request.to_turn_id], request.to_turn_id) if request.to_turn_id else timeline.now
    if request.from_turn_id:
        ran = list(timeline.before)
        later = set(ran[ran.index(request.from_turn_id) :])
        if request.to_turn_id and request.to_turn_id not in later:
            raise InvalidArgument("BAD_RANGE", "to_turn_id ran before from_turn_id. Swap them.")
        turns = tuple(each for each in turns if each in later)
    repository, moves = await repository_of(services, session), await timeline.moves(turns)
    if not moves:
        return repository, None
    await services.workspaces.require(session.sandbox_id)  # or git would make a deleted folder again
    return repository, await repository.combine(moves)


async def page_of(
    repository: Repository,
    move: Move,
    request: paging.PageRequest,
    masker: Masker,
    *,
    permissions: bool = False,
) -> pb.Diff:
    start, version = paging.token_numbers(request, 2)
    count = paging.page_size(request)
    page = await repository.page(move, start, count, paging.PAGE_BYTES, permissions=permissions)
    present = zlib.crc32(f"{page.digest} {page.total_files}".encode())
    if request.page_token and version != present:
        raise InvalidArgument("BAD_PAGE", "The files have changed since the last page. Start from the first.")
    if (end := start + len(page.file_changes)) < page.total_files:
        page.next_page_token = f"{end}.{present}"
    await anyio.to_thread.run_sync(masker.message, page)
    return page
