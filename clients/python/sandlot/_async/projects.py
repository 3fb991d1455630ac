"""The client's calls about projects, keys, spend, the inbox and the feed."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Any, Unpack

from sandlot import _fields, _inputs
from sandlot import v1 as pb
from sandlot._async.calls import Calls


class ProjectCalls:
    _calls: Calls

    async def create_project(self, project_id: str, **limits: Unpack[_inputs.ProjectLimits]) -> pb.Project:
        """Takes the fields of `sandlot.v1.Project`."""
        request = pb.CreateProjectRequest(project=_fields.message(pb.Project, {"id": project_id, **limits}))
        return await self._calls.unary(self._calls.projects.CreateProject, request)

    async def project(self, project_id: str) -> pb.Project:
        return await self._calls.unary(self._calls.projects.GetProject, pb.GetProjectRequest(id=project_id))

    async def projects(self) -> AsyncIterator[pb.Project]:
        async for page in self._calls.pages(self._calls.projects.ListProjects, pb.ListProjectsRequest()):
            for project in page.projects:
                yield project

    async def update_project(self, project_id: str, **limits: Unpack[_inputs.ProjectLimits]) -> pb.Project:
        """Replaces the fields that are given, at any depth, even with empty values; all others stay."""
        request = pb.UpdateProjectRequest(id=project_id, project=_fields.message(pb.Project, limits))
        request.update_mask.paths.extend(_fields.paths(pb.Project.DESCRIPTOR, limits))
        return await self._calls.unary(self._calls.projects.UpdateProject, request)

    async def delete_project(self, project_id: str) -> None:
        await self._calls.delete(self._calls.projects.DeleteProject, pb.DeleteProjectRequest(id=project_id))

    async def create_key(
        self,
        role: pb.Key.Role.ValueType | str,
        *,
        id: str | None = None,
        name: str = "",
        project: str = "",
        ttl: float | timedelta | None = None,
    ) -> pb.Key:
        """Only this reply has its `secret`."""
        fields: dict[str, Any] = {"id": id or _inputs.new_id(), "name": name, "project": project}
        request = pb.CreateKeyRequest(key=_fields.message(pb.Key, {**fields, "role": role, "ttl": ttl}))
        return await self._calls.unary(self._calls.projects.CreateKey, request)

    async def keys(self) -> AsyncIterator[pb.Key]:
        async for page in self._calls.pages(self._calls.projects.ListKeys, pb.ListKeysRequest()):
            for key in page.keys:
                yield key

    async def delete_key(self, key_id: str) -> None:
        await self._calls.delete(self._calls.projects.DeleteKey, pb.DeleteKeyRequest(id=key_id))

    async def audit(self) -> AsyncIterator[pb.AuditEntry]:
        """The changes to projects and keys, oldest first."""
        async for page in self._calls.pages(
            self._calls.projects.ListAuditEntries, pb.ListAuditEntriesRequest()
        ):
            for entry in page.entries:
                yield entry

    async def caller(self) -> pb.Caller:
        return await self._calls.unary(self._calls.projects.GetCaller, pb.GetCallerRequest())

    async def usage(
        self, *group_by: str, start: datetime | None = None, end: datetime | None = None
    ) -> pb.UsageReport:
        """What was spent, with the rows of every page."""
        request = _fields.message(
            pb.GetUsageRequest, {"group_by": group_by, "start_time": start, "end_time": end}
        )
        pages = [page async for page in self._calls.pages(self._calls.projects.GetUsage, request)]
        for page in pages[1:]:
            pages[0].rows.extend(page.rows)
        pages[0].next_page_token = ""
        return pages[0]

    async def inbox(self) -> AsyncIterator[pb.InboxEntry]:
        """All that waits for an answer, oldest first."""
        async for page in self._calls.pages(self._calls.projects.ListInbox, pb.ListInboxRequest()):
            for entry in page.entries:
                yield entry

    async def feed(self, *, cursor: int = 0, from_now: bool = False) -> AsyncGenerator[pb.FeedBatch, None]:
        """Every session's turns and requests, whatever happens to the connection. Store the cursors."""
        request = pb.WatchFeedRequest(cursor=cursor, from_now=from_now)
        async with aclosing(
            self._calls.resuming(self._calls.projects.WatchFeed, request, heartbeats=True)
        ) as batches:
            async for batch in batches:
                yield batch
                request.cursor, request.from_now = batch.cursor, False
