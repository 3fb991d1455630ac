"""The calls about one session."""

import io
import os
import shutil
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import IO, Any, Literal, TypeVar, Unpack

from sandlot import _fields, _inputs, _tools, _truncation
from sandlot import v1 as pb
from sandlot._async import runtime
from sandlot._async.calls import Calls
from sandlot._async.run import OnPermission, OnQuestion, Run
from sandlot._async.sandbox import Sandbox
from sandlot._errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from sandlot._target import StrPath

Changes = TypeVar("Changes", pb.Diff, pb.RewindPreview)
Cuttable = TypeVar(
    "Cuttable", pb.Event, pb.Item, pb.PermissionRequest, pb.Question, pb.Rewind, pb.ToolRequest, pb.Turn
)


class Session:
    """A handle on a session that the server holds. `info` is the session as this handle last heard of it."""

    def __init__(
        self, calls: Calls, info: pb.Session, functions: Mapping[str, _tools.FunctionTool] | None = None
    ) -> None:
        self._calls = calls
        self._stub = calls.agents
        self.id = info.id
        self.info = info
        self._functions = dict(functions or {})

    def __repr__(self) -> str:
        return f"<sandlot session {self.id} ({self.info.agent})>"

    async def run(
        self,
        prompt: str,
        *,
        id: str | None = None,
        attachments: Iterable[_inputs.Attachable] = (),
        output_schema: _inputs.Fields | str | None = None,
        output_format: pb.Turn.OutputFormat.ValueType | str | None = None,
        max_output_retries: int | None = None,
        budget: pb.Budget | _inputs.Fields | None = None,
        variables: Mapping[str, str] | None = None,
        examples: pb.Turn.Examples | _inputs.Fields | None = None,
        check: pb.Check | _inputs.Fields | str | None = None,
        fail_if_busy: bool = False,
        allow_empty_workspace: bool = False,
        on_permission: OnPermission | None = None,
        on_question: OnQuestion | None = None,
    ) -> Run:
        """Starts a turn, and returns once the server has accepted it.

        The callbacks are called while the run is read. `on_permission` returns True, False or a Decision.
        `on_question` returns an answer for each part, or None to decline. Without them, the turn waits
        until somebody answers.
        """
        if isinstance(attachments, str | bytes | os.PathLike):
            raise TypeError("`attachments` takes a list of paths, bytes or Attachment messages.")
        fields: dict[str, Any] = {
            "id": id or _inputs.new_id(),
            "prompt": prompt,
            "fail_if_busy": fail_if_busy,
            "allow_empty_workspace": allow_empty_workspace,
            "output_schema_json": _inputs.as_json(output_schema),
            "max_output_retries": max_output_retries,
            "output_format": output_format,
            "examples": examples,
            "budget": budget,
            "variables": variables,
            "check": pb.Check(command=check) if isinstance(check, str) else check,
        }
        if attachments:
            limit = self._calls.max_request_bytes
            fields["attachments"] = await runtime.blocking(_inputs.attachments, attachments, limit)
        turn = _fields.message(pb.Turn, fields)
        request = pb.CreateTurnRequest(session_id=self.id, turn=turn)
        return Run(self, await self._calls.unary(self._stub.CreateTurn, request), on_permission, on_question)

    async def compact(self, instructions: str = "", *, id: str | None = None) -> Run:
        """Starts a turn that replaces the agent's context by a summary, which is its `output_text`."""
        request = pb.CompactSessionRequest(
            session_id=self.id, instructions=instructions, id=id or _inputs.new_id()
        )
        return Run(self, await self._calls.unary(self._stub.CompactSession, request), None, None)

    async def watch(
        self, *, after: int = 0, turn_id: str = "", skip_deltas: bool = False
    ) -> AsyncGenerator[pb.Event, None]:
        """Every event after the sequence `after`, once and in order, whatever happens to the connection.

        With a `turn_id` it ends with that turn, and else never.
        """
        request = pb.WatchEventsRequest(
            session_id=self.id, after_sequence=after, turn_id=turn_id, skip_deltas=skip_deltas
        )
        async with aclosing(
            self._calls.resuming(self._stub.WatchEvents, request, heartbeats=True)
        ) as batches:
            async for batch in batches:
                for event in batch.events:
                    yield event
                request.after_sequence = batch.cursor

    async def steer(self, turn_id: str, prompt: str) -> pb.Item:
        """Adds a message to a running turn."""
        request = pb.SteerTurnRequest(session_id=self.id, turn_id=turn_id, prompt=prompt, id=_inputs.new_id())
        return await self._calls.unary(self._stub.SteerTurn, request)

    async def cancel(self, turn_id: str) -> pb.Turn:
        """Returns at once; `turn_ended` follows."""
        request = pb.CancelTurnRequest(session_id=self.id, turn_id=turn_id)
        return await self._calls.unary(self._stub.CancelTurn, request)

    async def mark(self, turn_id: str, *, remove: bool = False) -> None:
        """Makes a turn an example for the session's profile, or takes that back."""
        request = pb.MarkTurnRequest(session_id=self.id, turn_id=turn_id, remove=remove)
        await self._calls.unary(self._stub.MarkTurn, request)

    async def approve(
        self,
        request_id: str,
        *,
        for_session: bool = False,
        updated_input: _inputs.Fields | str | None = None,
        on_behalf_of: str = "",
    ) -> pb.PermissionRequest:
        """With `updated_input`, a mapping or JSON, the call runs with that input in place of its own."""
        kind = pb.PermissionRequest
        decision = kind.ALLOW_FOR_SESSION if for_session else kind.ALLOW_ONCE
        return await self.resolve(
            request_id, decision, updated_input=updated_input, on_behalf_of=on_behalf_of
        )

    async def deny(
        self, request_id: str, message: str = "", *, cancel: bool = False, on_behalf_of: str = ""
    ) -> pb.PermissionRequest:
        """The model is told `message`. With `cancel`, the turn ends too."""
        decision = pb.PermissionRequest.DENY_AND_CANCEL if cancel else pb.PermissionRequest.DENY
        return await self.resolve(request_id, decision, message, on_behalf_of=on_behalf_of)

    async def resolve(
        self,
        request_id: str,
        decision: pb.PermissionRequest.Decision.ValueType,
        message: str = "",
        *,
        updated_input: _inputs.Fields | str | None = None,
        on_behalf_of: str = "",
    ) -> pb.PermissionRequest:
        request = pb.ResolvePermissionRequestRequest(
            session_id=self.id,
            id=request_id,
            decision=decision,
            message=message,
            updated_input_json=_inputs.as_json(updated_input) or "",
            on_behalf_of=on_behalf_of,
        )
        return await self._calls.unary(self._stub.ResolvePermissionRequest, request)

    async def answer(self, question: pb.Question, *answers: _inputs.Answerable) -> pb.Question:
        """Takes, for each part, a choice's label, a list of labels, free text or an Answer."""
        request = pb.AnswerQuestionRequest(
            session_id=self.id, id=question.id, answers=_inputs.answers(question, answers)
        )
        return await self._calls.unary(self._stub.AnswerQuestion, request)

    async def decline(self, question: pb.Question) -> pb.Question:
        request = pb.AnswerQuestionRequest(session_id=self.id, id=question.id, decline=True)
        return await self._calls.unary(self._stub.AnswerQuestion, request)

    async def answer_tool(self, request_id: str, output: str, *, is_error: bool = False) -> pb.ToolRequest:
        request = pb.AnswerToolRequestRequest(
            session_id=self.id, id=request_id, output=output, is_error=is_error
        )
        return await self._calls.unary(self._stub.AnswerToolRequest, request)

    async def call_tool(self, request: pb.ToolRequest) -> None:
        """Answers with this handle's function of that name, if it has one and the request still waits.

        Reading a run does this for each of its requests.
        """
        function = self._functions.get(request.name)
        if not function or request.id not in [each.id async for each in self.tool_requests(pending=True)]:
            return
        arguments = (await self.whole(request)).input_json
        try:
            output, is_error = _tools.as_text(await runtime.invoke(function.call, arguments)), False
        except Exception as error:
            output, is_error = _tools.as_text(f"{type(error).__name__}: {error}"), True
        with suppress(FailedPrecondition, NotFound):  # it was closed meanwhile
            try:
                await self.answer_tool(request.id, output, is_error=is_error)
            except (InvalidArgument, ResourceExhausted) as error:  # it is too long
                await self.answer_tool(request.id, str(error), is_error=True)

    async def refresh(self) -> pb.Session:
        self.info = await self._calls.unary(self._stub.GetSession, pb.GetSessionRequest(session_id=self.id))
        return self.info

    async def update(
        self, *, agent: str | None = None, join: bool = False, **settings: Unpack[_inputs.Settings]
    ) -> pb.Session:
        """Replaces the fields that are given, at any depth, even with empty values; all others stay.

        With `join`, maps and permission rules are added to the session's instead, and empty values change
        nothing. A new `agent` swaps the agent.
        """
        fields: dict[str, Any] = {**settings, "agent": agent} if agent else {**settings}
        functions = self._functions
        if "tools" in settings:
            fields["tools"], functions = _tools.sort_out(settings["tools"])
        request = pb.UpdateSessionRequest(session_id=self.id, session=_fields.message(pb.Session, fields))
        if not join:
            request.update_mask.paths.extend(_fields.paths(pb.Session.DESCRIPTOR, fields))
        self.info = await self._calls.unary(self._stub.UpdateSession, request)
        self._functions = functions
        return self.info

    async def suspend(self) -> pb.Session:
        """Cancels the turns and stops the agent. The next turn wakes it."""
        request = pb.SuspendSessionRequest(session_id=self.id)
        self.info = await self._calls.unary(self._stub.SuspendSession, request)
        return self.info

    async def diff(self, *, from_turn_id: str = "", to_turn_id: str = "") -> pb.Diff:
        """All that its turns changed, or those from one to another, with the files of every page."""
        request = pb.GetDiffRequest(
            session_id=self.id, from_turn_id=from_turn_id, to_turn_id=to_turn_id, page_size=1000
        )
        return await self._all_files(self._stub.GetDiff, request)

    async def patch(self, *, from_turn_id: str = "", to_turn_id: str = "") -> bytes:
        """The same change, for `git apply`."""
        request = pb.GetPatchRequest(session_id=self.id, from_turn_id=from_turn_id, to_turn_id=to_turn_id)
        await self._calls.download(self._stub.GetPatch, request, buffer := io.BytesIO())
        return buffer.getvalue()

    async def push(
        self,
        branch: str,
        *,
        message: str = "",
        author: str = "",
        expected_digest: str = "",
        validate_only: bool = False,
    ) -> pb.Push:
        """Pushes what `diff` shows. With its `expected_digest`, only if the work is still the same."""
        request = pb.PushSessionRequest(
            session_id=self.id,
            branch=branch,
            message=message,
            author=author,
            expected_digest=expected_digest,
            validate_only=validate_only,
        )
        return await self._calls.unary(self._stub.PushSession, request, timeout=None)

    async def ready(self) -> pb.Session:
        """Waits until the workspace has been made from its environment. Turns need not wait for this."""
        info = await self.refresh()
        async with aclosing(self.watch(after=info.last_sequence, skip_deltas=True)) as events:
            while info.environment and not info.base_commit:
                if info.state == info.SUSPENDED:
                    cause = info.error.message or "The session was suspended first. A turn tries again."
                    raise FailedPrecondition("WORKSPACE_NOT_READY", cause)
                async for event in events:
                    if event.HasField("session_updated"):
                        info = await self.refresh()
                        break
        return info

    async def preview_rewind(
        self, turn_id: str = "", *, undo_id: str = "", keep_files: bool = False
    ) -> pb.RewindPreview:
        """What `rewind` would do or, with `undo_id`, what `undo_rewind` would."""
        request = pb.PreviewRewindRequest(
            session_id=self.id, turn_id=turn_id, undo_id=undo_id, keep_files=keep_files, page_size=1000
        )
        return await self._all_files(self._stub.PreviewRewind, request)

    async def rewind(self, turn_id: str, *, keep_files: bool = False, force: bool = False) -> pb.Rewind:
        """Takes back a turn and those after it. `force` overrides later work that conflicts."""
        request = pb.RewindSessionRequest(
            session_id=self.id, turn_id=turn_id, keep_files=keep_files, force=force, id=_inputs.new_id()
        )
        return await self._calls.unary(self._stub.RewindSession, request)

    async def undo_rewind(
        self, rewind_id: str, *, keep_files: bool = False, force: bool = False
    ) -> pb.Rewind:
        """Takes back a rewind. `force` overrides later work that conflicts."""
        request = pb.RewindSessionRequest(
            session_id=self.id, undo_id=rewind_id, keep_files=keep_files, force=force, id=_inputs.new_id()
        )
        return await self._calls.unary(self._stub.RewindSession, request)

    async def _all_files(self, method: "runtime.Unary[Any, Changes]", request: Any) -> Changes:
        pages = [page async for page in self._calls.pages(method, request, timeout=None)]
        for page in pages[1:]:
            pages[0].file_changes.extend(page.file_changes)
        pages[0].next_page_token = ""
        return pages[0]

    async def fork(
        self, turn_id: str = "", *, id: str | None = None, copy_workspace: bool = False
    ) -> "Session":
        """A copy with the history and the agent's memory up to the end of a turn: the latest by default."""
        request = pb.ForkSessionRequest(
            session_id=self.id, turn_id=turn_id, id=id or _inputs.new_id(), copy_workspace=copy_workspace
        )
        return Session(self._calls, await self._calls.unary(self._stub.ForkSession, request), self._functions)

    async def delete(self) -> None:
        await self._calls.delete(self._stub.DeleteSession, pb.DeleteSessionRequest(session_id=self.id))

    async def sandbox(self) -> Sandbox:
        """Where it runs: for commands and files beside the agent's."""
        request = pb.GetSandboxRequest(sandbox_id=self.info.sandbox_id)
        return Sandbox(self._calls, await self._calls.unary(self._calls.sandboxes.GetSandbox, request))

    async def export(
        self,
        destination: StrPath | IO[bytes],
        format: Literal["archive", "jsonl", "markdown"] = "archive",
        *,
        without_workspace: bool = False,
    ) -> None:
        """Writes an archive for `import_session`, or a transcript. A failed export writes nothing."""
        kind = pb.ExportSessionRequest.Format.Value(format.upper())
        request = pb.ExportSessionRequest(
            session_id=self.id, format=kind, without_workspace=without_workspace
        )
        with tempfile.TemporaryFile() as whole:
            await self._calls.download(self._stub.ExportSession, request, whole)
            whole.seek(0)
            if isinstance(destination, str | os.PathLike):
                with Path(destination).expanduser().open("wb") as file:
                    await runtime.blocking(lambda: shutil.copyfileobj(whole, file))
            else:
                await runtime.blocking(lambda: shutil.copyfileobj(whole, destination))

    async def content(self, content_id: str) -> bytes:
        """An attachment, or the whole of a text that was cut short."""
        buffer = io.BytesIO()
        request = pb.GetContentRequest(session_id=self.id, content_id=content_id)
        await self._calls.download(self._stub.GetContent, request, buffer)
        return buffer.getvalue()

    async def whole(self, message: Cuttable) -> Cuttable:
        """A copy of a message, with all that `truncated` says was cut from it put back."""
        copy = type(message)()
        copy.CopyFrom(message)
        for owner in _truncation.owners(copy):
            for cut in reversed(owner.truncated):  # a list is cut after the texts in it
                _truncation.restore(owner, cut.field, (await self.content(cut.content_id)).decode())
            owner.ClearField("truncated")
        return copy

    async def turn(self, turn_id: str) -> pb.Turn:
        return await self._calls.unary(
            self._stub.GetTurn, pb.GetTurnRequest(session_id=self.id, turn_id=turn_id)
        )

    async def turns(self, *, page_size: int = 0) -> AsyncIterator[pb.Turn]:
        request = pb.ListTurnsRequest(session_id=self.id, page_size=page_size)
        async for page in self._calls.pages(self._stub.ListTurns, request):
            for turn in page.turns:
                yield turn

    async def items(self, *, turn_id: str = "") -> AsyncIterator[pb.Item]:
        """The transcript, without deltas."""
        request = pb.ListItemsRequest(session_id=self.id, turn_id=turn_id)
        async for page in self._calls.pages(self._stub.ListItems, request):
            for item in page.items:
                yield item

    async def events(
        self, *, after: int = 0, turn_id: str = "", skip_deltas: bool = False
    ) -> AsyncGenerator[pb.Event, None]:
        """The events so far."""
        request = pb.ListEventsRequest(
            session_id=self.id, after_sequence=after, turn_id=turn_id, skip_deltas=skip_deltas, page_size=1000
        )
        async for page in self._calls.pages(self._stub.ListEvents, request):
            for event in page.events:
                yield event

    async def permission_requests(self, *, pending: bool = False) -> AsyncIterator[pb.PermissionRequest]:
        request = pb.ListPermissionRequestsRequest(session_id=self.id)
        if pending:
            request.state = pb.PermissionRequest.PENDING
        async for page in self._calls.pages(self._stub.ListPermissionRequests, request):
            for permission_request in page.permission_requests:
                yield permission_request

    async def questions(self, *, pending: bool = False) -> AsyncIterator[pb.Question]:
        request = pb.ListQuestionsRequest(session_id=self.id)
        if pending:
            request.state = pb.Question.PENDING
        async for page in self._calls.pages(self._stub.ListQuestions, request):
            for question in page.questions:
                yield question

    async def tool_requests(self, *, pending: bool = False) -> AsyncIterator[pb.ToolRequest]:
        request = pb.ListToolRequestsRequest(session_id=self.id)
        if pending:
            request.state = pb.ToolRequest.PENDING
        async for page in self._calls.pages(self._stub.ListToolRequests, request):
            for tool_request in page.tool_requests:
                yield tool_request
