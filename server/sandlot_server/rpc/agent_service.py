"""AgentService: one servicer in front of every adapter."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from google.api.httpbody_pb2 import HttpBody
from google.protobuf.empty_pb2 import Empty

from sandlot import v1 as pb
from sandlot_server.archives import exporting, fork, importing, transcript
from sandlot_server.errors import NotFound
from sandlot_server.projects import limits
from sandlot_server.rpc import lines
from sandlot_server.rpc.auth import Authenticator
from sandlot_server.rpc.core import Core
from sandlot_server.rpc.dispatch import Call
from sandlot_server.rpc.streams import download, last_event_id
from sandlot_server.sessions.commands import agents, diff, lifecycle, turns
from sandlot_server.sessions.commands.push import push_session
from sandlot_server.sessions.commands.rewind import preview_rewind, rewind_session
from sandlot_server.sessions.reading import content, paging, queries
from sandlot_server.sessions.reading.watching import Served
from sandlot_server.settings.profiles import examples, library

Stream = AsyncGenerator


class AgentService:
    def __init__(self, core: Core, auth: Authenticator) -> None:
        self._services = core.services
        self._store = core.services.store
        self._registry = core.registry
        self._watchers = core.watchers
        self._auth = auth

    def _profile(self, name: str, call: Call) -> pb.Profile:
        if not limits.has_profile(self._services.directory.get(call.project), name):
            raise NotFound(
                "PROFILE_NOT_FOUND", f"There is no profile {name[:100]!r}. Check the list of profiles."
            )
        return self._services.profiles.get(name)

    async def ListAgents(self, request: pb.ListAgentsRequest, _: Call) -> pb.ListAgentsResponse:
        described = [agents.describe(self._services, agent_id) for agent_id in self._services.catalog.ids()]
        page, token = paging.slice_of(request, described)
        return pb.ListAgentsResponse(agents=page, next_page_token=token)

    async def GetAgent(self, request: pb.GetAgentRequest, _: Call) -> pb.Agent:
        return agents.describe(self._services, request.agent_id)

    def InstallAgent(self, request: pb.InstallAgentRequest, _: Call) -> Stream[pb.InstallAgentResponse, None]:
        return agents.install(self._registry, request.agent_id)

    async def ListModels(self, request: pb.ListModelsRequest, call: Call) -> pb.ListModelsResponse:
        models = await agents.list_models(self._registry, call.project, request.agent_id, request.endpoint)
        page, token = paging.slice_of(request, models)
        return pb.ListModelsResponse(models=page, next_page_token=token)

    async def ListProfiles(self, request: pb.ListProfilesRequest, call: Call) -> pb.ListProfilesResponse:
        project = self._services.directory.get(call.project)
        ours = [each for each in self._services.profiles.all() if limits.has_profile(project, each.id)]
        page, token = paging.slice_of(request, list(map(library.shown, ours)))
        return pb.ListProfilesResponse(profiles=page, next_page_token=token)

    async def GetProfile(self, request: pb.GetProfileRequest, call: Call) -> pb.Profile:
        return library.shown(self._profile(request.profile_id, call))

    async def ListExamples(self, request: pb.ListExamplesRequest, call: Call) -> pb.ListExamplesResponse:
        found = await examples.all_of(self._store, call.project, self._profile(request.profile_id, call))
        page, token = paging.slice_of(request, found)
        return pb.ListExamplesResponse(examples=page, next_page_token=token)

    async def MarkTurn(self, request: pb.MarkTurnRequest, _: Call) -> Empty:
        await self._registry.command(request.session_id, lambda driver: turns.mark_turn(driver, request))
        return Empty()

    async def CreateSession(self, request: pb.CreateSessionRequest, call: Call) -> pb.Session:
        return await lifecycle.create_session(self._registry, call.project, request.session)

    async def ListSessions(self, request: pb.ListSessionsRequest, call: Call) -> pb.ListSessionsResponse:
        return await queries.list_sessions(self._store, call.project, request)

    async def GetSession(self, request: pb.GetSessionRequest, _: Call) -> pb.Session:
        return await self._store.get_session(request.session_id)

    async def UpdateSession(self, request: pb.UpdateSessionRequest, _: Call) -> pb.Session:
        await self._registry.command(
            request.session_id,
            lambda driver: lifecycle.update_session(
                self._registry, driver, request.session, request.update_mask.paths
            ),
        )
        return await self._store.get_session(request.session_id)

    async def DeleteSession(self, request: pb.DeleteSessionRequest, _: Call) -> Empty:
        await lifecycle.delete_session(self._registry, request.session_id)
        return Empty()

    async def SuspendSession(self, request: pb.SuspendSessionRequest, _: Call) -> pb.Session:
        await self._registry.command(request.session_id, lambda driver: driver.suspend())
        return await self._store.get_session(request.session_id)

    async def ForkSession(self, request: pb.ForkSessionRequest, _: Call) -> pb.Session:
        return await fork.fork_session(self._registry, request)

    async def GetDiff(self, request: pb.GetDiffRequest, _: Call) -> pb.Diff:
        return await diff.get_diff(self._registry, request)

    def GetPatch(self, request: pb.GetPatchRequest, _: Call) -> Stream[HttpBody, None]:
        return download("application/octet-stream", diff.get_patch(self._services, request))

    async def PushSession(self, request: pb.PushSessionRequest, call: Call) -> pb.Push:
        return await self._registry.command(
            request.session_id, lambda driver: push_session(driver, request, call.caller.name)
        )

    async def PreviewRewind(self, request: pb.PreviewRewindRequest, _: Call) -> pb.RewindPreview:
        return await self._registry.command(
            request.session_id, lambda driver: preview_rewind(driver, request)
        )

    async def RewindSession(self, request: pb.RewindSessionRequest, _: Call) -> pb.Rewind:
        return await self._registry.command(
            request.session_id, lambda driver: rewind_session(self._registry, driver, request)
        )

    async def CompactSession(self, request: pb.CompactSessionRequest, call: Call) -> pb.Turn:
        prompt = request.instructions.strip() or "Sum up the conversation so far."
        turn = pb.Turn(id=request.id, prompt=prompt, compact=True)
        return await self.CreateTurn(pb.CreateTurnRequest(session_id=request.session_id, turn=turn), call)

    def ExportSession(self, request: pb.ExportSessionRequest, _: Call) -> Stream[HttpBody, None]:
        match request.format:
            case request.JSONL:
                return download(
                    "application/jsonl", transcript.as_json_lines(self._store, request.session_id)
                )
            case request.MARKDOWN:
                markdown = transcript.as_markdown(self._store, request.session_id)
                return download("text/markdown; charset=utf-8", markdown)
        return download("application/zip", exporting.export_session(self._services, request))

    async def ImportSession(self, pieces: AsyncIterator[pb.ImportSessionRequest], call: Call) -> pb.Session:
        return await importing.import_session(self._registry, call.project, pieces)

    async def CreateTurn(self, request: pb.CreateTurnRequest | pb.RunTurnRequest, call: Call) -> pb.Turn:
        return await self._registry.command(
            request.session_id,
            lambda driver: turns.create_turn(self._registry, driver, request.turn, call.caller.actor),
        )

    async def RunTurn(self, request: pb.RunTurnRequest, call: Call) -> Stream[bytes, None]:
        watch = pb.WatchEventsRequest(session_id=request.session_id, after_sequence=_cursor(request, call))
        await self._watchers.check(watch)  # a turn must not be accepted by a call that then fails
        watch.turn_id = (await self.CreateTurn(request, call)).id
        async with aclosing(self._watchers.watch(watch)) as batches:
            async for batch in batches:
                yield _event_batch(batch)

    async def ListTurns(self, request: pb.ListTurnsRequest, _: Call) -> pb.ListTurnsResponse:
        return await queries.list_turns(self._store, request)

    async def GetTurn(self, request: pb.GetTurnRequest, _: Call) -> pb.Turn:
        return await queries.get_turn(self._store, request.session_id, request.turn_id)

    async def SteerTurn(self, request: pb.SteerTurnRequest, _: Call) -> pb.Item:
        return await self._registry.command(
            request.session_id, lambda driver: turns.steer_turn(driver, request)
        )

    async def CancelTurn(self, request: pb.CancelTurnRequest, _: Call) -> pb.Turn:
        return await self._registry.command(
            request.session_id, lambda driver: turns.cancel_turn(driver, request.turn_id)
        )

    async def WatchEvents(self, request: pb.WatchEventsRequest, call: Call) -> Stream[bytes, None]:
        request.after_sequence = _cursor(request, call)
        kind = lines.wanted(call.metadata)
        async with aclosing(self._watchers.watch(request)) as batches:
            async for batch in batches:
                if not kind:
                    yield _event_batch(batch)
                    continue
                for piece in lines.pieces(batch):
                    yield lines.of_batch(piece, kind).SerializeToString()

    async def ListEvents(self, request: pb.ListEventsRequest, _: Call) -> pb.ListEventsResponse:
        return await self._watchers.list(request)

    async def ListItems(self, request: pb.ListItemsRequest, _: Call) -> pb.ListItemsResponse:
        return await queries.list_items(self._store, request)

    def GetContent(self, request: pb.GetContentRequest, _: Call) -> Stream[HttpBody, None]:
        # Never a type that a browser would render: an agent may have written it.
        pieces = content.read_content(self._store, request.session_id, request.content_id)
        return download("application/octet-stream", pieces)

    async def ListPermissionRequests(
        self, request: pb.ListPermissionRequestsRequest, _: Call
    ) -> pb.ListPermissionRequestsResponse:
        return await queries.list_permission_requests(self._store, request)

    async def ResolvePermissionRequest(
        self, request: pb.ResolvePermissionRequestRequest, call: Call
    ) -> pb.PermissionRequest:
        return await self._registry.command(
            request.session_id,
            lambda driver: turns.resolve_permission_request(driver, request, call.caller.name),
        )

    async def ListQuestions(self, request: pb.ListQuestionsRequest, _: Call) -> pb.ListQuestionsResponse:
        return await queries.list_questions(self._store, request)

    async def AnswerQuestion(self, request: pb.AnswerQuestionRequest, call: Call) -> pb.Question:
        return await self._registry.command(
            request.session_id, lambda driver: turns.answer_question(driver, request, call.caller.name)
        )

    async def ListToolRequests(
        self, request: pb.ListToolRequestsRequest, _: Call
    ) -> pb.ListToolRequestsResponse:
        return await queries.list_tool_requests(self._store, request)

    async def AnswerToolRequest(self, request: pb.AnswerToolRequestRequest, call: Call) -> pb.ToolRequest:
        return await self._registry.command(
            request.session_id, lambda driver: turns.answer_tool_request(driver, request, call.caller.name)
        )

    async def CreateToken(self, request: pb.CreateTokenRequest, call: Call) -> pb.Token:
        return await self._auth.issue(call.caller, request.token)


def _cursor(request: pb.WatchEventsRequest | pb.RunTurnRequest, call: Call) -> int:
    given = last_event_id(call)
    return request.after_sequence if given is None else given


def _event_batch(served: Served) -> bytes:
    """An EventBatch, put together from the stored bytes without decoding them."""
    parts = [pb.EventBatch(cursor=served.cursor).SerializeToString()]
    for event in served.events:
        parts += (_EVENTS_TAG, _varint(len(event.data)), event.data)
    return b"".join(parts)


_EVENTS_TAG = bytes([pb.EventBatch.EVENTS_FIELD_NUMBER << 3 | 2])


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
