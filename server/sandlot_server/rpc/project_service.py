"""ProjectService."""

import copy
import math
from collections.abc import AsyncGenerator
from functools import partial

from google.protobuf.empty_pb2 import Empty

from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound
from sandlot_server.projects import spend
from sandlot_server.projects.directory import no_such_project
from sandlot_server.rpc.access import ADMIN, OPERATOR
from sandlot_server.rpc.auth import Authenticator
from sandlot_server.rpc.core import Core
from sandlot_server.rpc.dispatch import Call
from sandlot_server.rpc.streams import last_event_id
from sandlot_server.scoping import DEFAULT
from sandlot_server.sessions.log.ids import chosen_id
from sandlot_server.sessions.reading import paging
from sandlot_server.sessions.reading.inbox import list_inbox
from sandlot_server.settings import updates, validation
from sandlot_server.settings.projects import validate_project

_MAX_KEYS = 1000  # in a project; every server holds them all in memory
_MAX_TTL_SECONDS = 100 * 365 * 86_400


class ProjectService:
    def __init__(self, core: Core, auth: Authenticator) -> None:
        self._services, self._watchers, self._auth = core.services, core.watchers, auth
        self._directory, self._store = core.services.directory, core.services.store
        self._spawn = core.registry.spawn

    async def _project(self, project_id: str, call: Call) -> pb.Project:
        if call.caller.role != OPERATOR and project_id != call.project:
            raise no_such_project(project_id)
        await self._directory.refresh()
        return self._directory.get(project_id)

    async def _keys(self, call: Call) -> dict[str, pb.Key]:
        await self._directory.refresh()
        return {
            digest: key
            for digest, key in self._directory.keys.items()
            if call.named_project in (None, key.project)
        }

    def _validate(self, project: pb.Project) -> None:
        validate_project(self._services, project, self._services.environments.all_mirrors.remotes.tables)

    async def CreateProject(self, request: pb.CreateProjectRequest, call: Call) -> pb.Project:
        self._validate(project := request.project)
        async with self._directory.writing:
            await self._directory.refresh()
            if project.id not in self._directory.projects:
                await self._spawn(
                    lambda: self._directory.put_project(project, call.caller.actor, "CreateProject")
                )()
            elif self._directory.get(project.id) != project:
                raise AlreadyExists(
                    "PROJECT_EXISTS", f"The project {project.id!r} has other settings. Update it."
                )
        return project

    async def ListProjects(self, request: pb.ListProjectsRequest, call: Call) -> pb.ListProjectsResponse:
        await self._directory.refresh()
        names = sorted(self._directory.projects) if call.caller.role == OPERATOR else [call.project]
        page, token = paging.slice_of(request, list(map(self._directory.get, names)))
        return pb.ListProjectsResponse(projects=page, next_page_token=token)

    async def GetProject(self, request: pb.GetProjectRequest, call: Call) -> pb.Project:
        return await self._project(request.id, call)

    async def UpdateProject(self, request: pb.UpdateProjectRequest, call: Call) -> pb.Project:
        async with self._directory.writing:
            project = copy.copy(await self._project(request.id, call))
            for path in request.update_mask.paths:
                updates.replace(project, request.project, path)
            project = project if request.update_mask.paths else laid_over(project, request.project)
            project.id = request.id
            self._validate(project)
            await self._spawn(
                lambda: self._directory.put_project(project, call.caller.actor, "UpdateProject")
            )()
        return project

    async def DeleteProject(self, request: pb.DeleteProjectRequest, call: Call) -> Empty:
        async with self._directory.writing:
            self._directory.require_changeable(name := (await self._project(request.id, call)).id)
            has_sandbox = [each async for each in self._services.workspaces.of_project(name)]
            if name == DEFAULT or has_sandbox or await self._store.list_sessions(name, None, 1):
                raise FailedPrecondition(
                    "PROJECT_IN_USE",
                    "Delete its sessions and sandboxes first. The project `default` always stays.",
                )
            for environment_id in await self._services.environments.library.ids(name):
                await self._services.environments.delete(environment_id)
            await self._spawn(lambda: self._directory.delete_project(name, call.caller.actor))()
        return Empty()

    async def CreateKey(self, request: pb.CreateKeyRequest, call: Call) -> pb.Key:
        self._auth.require_tokens()
        validation.drop_output_fields(key := request.key)
        key.id, key.created_by = chosen_id(key.id, "key"), call.caller.actor
        if not key.role:
            raise InvalidArgument("BAD_TOKEN_REQUEST", "role must be VIEWER, APPROVER, DEVELOPER or ADMIN.")
        if "main" in (key.id, key.name) or len(key.name) > 128 or not key.name.isprintable():
            raise InvalidArgument(
                "BAD_TOKEN_REQUEST", "name is one line of up to 128 characters. Neither it nor id is 'main'."
            )
        key.create_time.GetCurrentTime()
        if key.HasField("ttl"):
            if not 0 < key.ttl.ToNanoseconds() <= _MAX_TTL_SECONDS * 10**9:
                raise InvalidArgument(
                    "BAD_TOKEN_REQUEST", "ttl must be more than zero, and at most 100 years."
                )
            key.expire_time.FromNanoseconds(key.create_time.ToNanoseconds() + key.ttl.ToNanoseconds())
            key.ClearField("ttl")
        async with self._directory.writing:
            key.project = (await self._project(key.project or call.project, call)).id
            others = [each.id for each in self._directory.keys.values() if each.project == key.project]
            if key.id in others:
                raise AlreadyExists(
                    "KEY_EXISTS", f"There is already a key {key.id!r}. Delete it, or use another id."
                )
            if len(others) >= _MAX_KEYS:
                raise FailedPrecondition("TOO_MANY_KEYS", f"The project has {_MAX_KEYS} keys. Delete one.")
            key.secret = await self._spawn(lambda: self._directory.add_key(key))()
        return key

    async def ListKeys(self, request: pb.ListKeysRequest, call: Call) -> pb.ListKeysResponse:
        keys = sorted((await self._keys(call)).items(), key=lambda pair: (pair[1].project, pair[1].id))
        page, token = paging.slice_of(request, [key for _, key in keys])
        response, [start] = (
            pb.ListKeysResponse(keys=page, next_page_token=token),
            paging.token_numbers(request),
        )
        for key, (digest, _) in zip(response.keys, keys[start:], strict=False):
            if seconds := await self._directory.last_use(digest):
                key.last_use_time.seconds = seconds
        return response

    async def DeleteKey(self, request: pb.DeleteKeyRequest, call: Call) -> Empty:
        async with self._directory.writing:
            found = {digest: key for digest, key in (await self._keys(call)).items() if key.id == request.id}
            if not found:
                raise NotFound(
                    "KEY_NOT_FOUND", f"There is no key {request.id[:140]!r}. Check the list of keys."
                )
            if len({key.project for key in found.values()}) > 1:
                raise InvalidArgument(
                    "MISSING_PROJECT",
                    "Several projects have that key. Name one in the header sandlot-project.",
                )
            for digest in found:  # two replicas can each have made one
                await self._spawn(partial(self._directory.delete_key, digest, call.caller.actor))()
        return Empty()

    async def ListAuditEntries(
        self, request: pb.ListAuditEntriesRequest, call: Call
    ) -> pb.ListAuditEntriesResponse:
        page, token = await paging.collect(
            request, self._directory.audit(call.named_project, request.page_token)
        )
        return pb.ListAuditEntriesResponse(entries=page, next_page_token=token)

    async def GetCaller(self, _: pb.GetCallerRequest, call: Call) -> pb.Caller:
        caller = call.caller
        shown = pb.Caller(name=caller.name, project=caller.project, session_id=caller.session_id)
        shown.role, shown.operator = pb.Key.Role.ValueType(min(caller.rights, ADMIN)), caller.role == OPERATOR
        if caller.expires != math.inf:
            shown.expire_time.FromNanoseconds(int(caller.expires * 1e9))
        return shown

    async def GetUsage(self, request: pb.GetUsageRequest, call: Call) -> pb.UsageReport:
        groups = spend.read_groups(request.group_by)
        project = call.named_project if ("project", "") in groups else call.project
        report = await spend.report(self._store, project, request, groups)
        request.page_size = request.page_size or paging.MAX_PAGE_SIZE
        page, token = paging.slice_of(request, report.rows)
        return pb.UsageReport(
            total=report.total, unpriced_tokens=report.unpriced_tokens, rows=page, next_page_token=token
        )

    async def ListInbox(self, request: pb.ListInboxRequest, call: Call) -> pb.ListInboxResponse:
        return await list_inbox(self._store, call.project, request)

    def WatchFeed(self, request: pb.WatchFeedRequest, call: Call) -> AsyncGenerator[pb.FeedBatch, None]:
        if (cursor := last_event_id(call)) is not None:
            request.cursor, request.from_now = cursor, False
        return self._watchers.feed(call.project, request)
