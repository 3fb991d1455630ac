# Generated from ../_async/session.py by `make generate`: do not edit.
"""The calls about one session."""

import io
import os
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any, Literal, TypeVar, Unpack

from sandlot import _fields, _inputs, _tools, _truncation
from sandlot import v1 as pb
from sandlot._errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from sandlot._sync import runtime
from sandlot._sync.calls import Calls
from sandlot._sync.run import OnPermission, OnQuestion, Run
from sandlot._sync.sandbox import Sandbox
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

    def run(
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
            fields["attachments"] = runtime.blocking(_inputs.attachments, attachments, limit)
        turn = _fields.message(pb.Turn, fields)
        request = pb.CreateTurnRequest(session_id=self.id, turn=turn)
        return Run(self, self._calls.unary(self._stub.CreateTurn, request), on_permission, on_question)

    def compact(self, instructions: str = "", *, id: str | None = None) -> Run:
        """Starts a turn that replaces the agent's context by a summary, which is its `output_text`."""
        request = pb.CompactSessionRequest(
            session_id=self.id, instructions=instructions, id=id or _inputs.new_id()
        )
        return Run(self, self._calls.unary(self._stub.CompactSession, request), None, None)

    def watch(
        self, *, after: int = 0, turn_id: str = "", skip_deltas: bool = False
    ) -> Generator[pb.Event, None, None]:
        """Every event after the sequence `after`, once and in order, whatever happens to the connection.

        With a `turn_id` it ends with that turn, and else never.
        """
        request = pb.WatchEventsRequest(
            session_id=self.id, after_sequence=after, turn_id=turn_id, skip_deltas=skip_deltas
        )
        with closing(self._calls.resuming(self._stub.WatchEvents, request, heartbeats=True)) as batches:
            for batch in batches:
                yield from batch.events
                request.after_sequence = batch.cursor

    def steer(self, turn_id: str, prompt: str) -> pb.Item:
        """Adds a message to a running turn."""
        request = pb.SteerTurnRequest(session_id=self.id, turn_id=turn_id, prompt=prompt, id=_inputs.new_id())
        return self._calls.unary(self._stub.SteerTurn, request)

    def cancel(self, turn_id: str) -> pb.Turn:
        """Returns at once; `turn_ended` follows."""
        request = pb.CancelTurnRequest(session_id=self.id, turn_id=turn_id)
        return self._calls.unary(self._stub.CancelTurn, request)

    def mark(self, turn_id: str, *, remove: bool = False) -> None:
        """Makes a turn an example for the session's profile, or takes that back."""
        request = pb.MarkTurnRequest(session_id=self.id, turn_id=turn_id, remove=remove)
        self._calls.unary(self._stub.MarkTurn, request)

    def approve(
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
        return self.resolve(request_id, decision, updated_input=updated_input, on_behalf_of=on_behalf_of)

    def deny(
        self, request_id: str, message: str = "", *, cancel: bool = False, on_behalf_of: str = ""
    ) -> pb.PermissionRequest:
        """The model is told `message`. With `cancel`, the turn ends too."""
        decision = pb.PermissionRequest.DENY_AND_CANCEL if cancel else pb.PermissionRequest.DENY
        return self.resolve(request_id, decision, message, on_behalf_of=on_behalf_of)

    def resolve(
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
        return self._calls.unary(self._stub.ResolvePermissionRequest, request)

    def answer(self, question: pb.Question, *answers: _inputs.Answerable) -> pb.Question:
        """Takes, for each part, a choice's label, a list of labels, free text or an Answer."""
        request = pb.AnswerQuestionRequest(
            session_id=self.id, id=question.id, answers=_inputs.answers(question, answers)
        )
        return self._calls.unary(self._stub.AnswerQuestion, request)

    def decline(self, question: pb.Question) -> pb.Question:
        request = pb.AnswerQuestionRequest(session_id=self.id, id=question.id, decline=True)
        return self._calls.unary(self._stub.AnswerQuestion, request)

    def answer_tool(self, request_id: str, output: str, *, is_error: bool = False) -> pb.ToolRequest:
        request = pb.AnswerToolRequestRequest(
            session_id=self.id, id=request_id, output=output, is_error=is_error
        )
        return self._calls.unary(self._stub.AnswerToolRequest, request)

    def call_tool(self, request: pb.ToolRequest) -> None:
        """Answers with this handle's function of that name, if it has one and the request still waits.

        Reading a run does this for each of its requests.
        """
        function = self._functions.get(request.name)
        if not function or request.id not in [each.id for each in self.tool_requests(pending=True)]:
            return
        arguments = (self.whole(request)).input_json
        try:
            output, is_error = _tools.as_text(runtime.invoke(function.call, arguments)), False
        except Exception as error:
            output, is_error = _tools.as_text(f"{type(error).__name__}: {error}"), True
        with suppress(FailedPrecondition, NotFound):  # it was closed meanwhile
            try:
                self.answer_tool(request.id, output, is_error=is_error)
            except (InvalidArgument, ResourceExhausted) as error:  # it is too long
                self.answer_tool(request.id, str(error), is_error=True)

    def refresh(self) -> pb.Session:
        self.info = self._calls.unary(self._stub.GetSession, pb.GetSessionRequest(session_id=self.id))
        return self.info

    def update(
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
        self.info = self._calls.unary(self._stub.UpdateSession, request)
        self._functions = functions
        return self.info

    def suspend(self) -> pb.Session:
        """Cancels the turns and stops the agent. The next turn wakes it."""
        request = pb.SuspendSessionRequest(session_id=self.id)
        self.info = self._calls.unary(self._stub.SuspendSession, request)
        return self.info

    def diff(self, *, from_turn_id: str = "", to_turn_id: str = "") -> pb.Diff:
        """All that its turns changed, or those from one to another, with the files of every page."""
        request = pb.GetDiffRequest(
            session_id=self.id, from_turn_id=from_turn_id, to_turn_id=to_turn_id, page_size=1000
        )
        return self._all_files(self._stub.GetDiff, request)

    def patch(self, *, from_turn_id: str = "", to_turn_id: str = "") -> bytes:
        """The same change, for `git apply`."""
        request = pb.GetPatchRequest(session_id=self.id, from_turn_id=from_turn_id, to_turn_id=to_turn_id)
        self._calls.download(self._stub.GetPatch, request, buffer := io.BytesIO())
        return buffer.getvalue()

    def push(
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
        return self._calls.unary(self._stub.PushSession, request, timeout=None)

    def ready(self) -> pb.Session:
        """Waits until the workspace has been made from its environment. Turns need not wait for this."""
        info = self.refresh()
        with closing(self.watch(after=info.last_sequence, skip_deltas=True)) as events:
            while info.environment and not info.base_commit:
                if info.state == info.SUSPENDED:
                    cause = info.error.message or "The session was suspended first. A turn tries again."
                    raise FailedPrecondition("WORKSPACE_NOT_READY", cause)
                for event in events:
                    if event.HasField("session_updated"):
                        info = self.refresh()
                        break
        return info

    def preview_rewind(
        self, turn_id: str = "", *, undo_id: str = "", keep_files: bool = False
    ) -> pb.RewindPreview:
        """What `rewind` would do or, with `undo_id`, what `undo_rewind` would."""
        request = pb.PreviewRewindRequest(
            session_id=self.id, turn_id=turn_id, undo_id=undo_id, keep_files=keep_files, page_size=1000
        )
        return self._all_files(self._stub.PreviewRewind, request)

    def rewind(self, turn_id: str, *, keep_files: bool = False, force: bool = False) -> pb.Rewind:
        """Takes back a turn and those after it. `force` overrides later work that conflicts."""
        request = pb.RewindSessionRequest(
            session_id=self.id, turn_id=turn_id, keep_files=keep_files, force=force, id=_inputs.new_id()
        )
        return self._calls.unary(self._stub.RewindSession, request)

    def undo_rewind(self, rewind_id: str, *, keep_files: bool = False, force: bool = False) -> pb.Rewind:
        """Takes back a rewind. `force` overrides later work that conflicts."""
        request = pb.RewindSessionRequest(
            session_id=self.id, undo_id=rewind_id, keep_files=keep_files, force=force, id=_inputs.new_id()
        )
        return self._calls.unary(self._stub.RewindSession, request)

    def _all_files(self, method: "runtime.Unary[Any, Changes]", request: Any) -> Changes:
        pages = list(self._calls.pages(method, request, timeout=None))
        for page in pages[1:]:
            pages[0].file_changes.extend(page.file_changes)
        pages[0].next_page_token = ""
        return pages[0]

    def fork(self, turn_id: str = "", *, id: str | None = None, copy_workspace: bool = False) -> "Session":
        """A copy with the history and the agent's memory up to the end of a turn: the latest by default."""
        request = pb.ForkSessionRequest(
            session_id=self.id, turn_id=turn_id, id=id or _inputs.new_id(), copy_workspace=copy_workspace
        )
        return Session(self._calls, self._calls.unary(self._stub.ForkSession, request), self._functions)

    def delete(self) -> None:
        self._calls.delete(self._stub.DeleteSession, pb.DeleteSessionRequest(session_id=self.id))

    def sandbox(self) -> Sandbox:
        """Where it runs: for commands and files beside the agent's."""
        request = pb.GetSandboxRequest(sandbox_id=self.info.sandbox_id)
        return Sandbox(self._calls, self._calls.unary(self._calls.sandboxes.GetSandbox, request))

    def export(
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
            self._calls.download(self._stub.ExportSession, request, whole)
            whole.seek(0)
            if isinstance(destination, str | os.PathLike):
                with Path(destination).expanduser().open("wb") as file:
                    runtime.blocking(lambda: shutil.copyfileobj(whole, file))
            else:
                runtime.blocking(lambda: shutil.copyfileobj(whole, destination))

    def content(self, content_id: str) -> bytes:
        """An attachment, or the whole of a text that was cut short."""
        buffer = io.BytesIO()
        request = pb.GetContentRequest(session_id=self.id, content_id=content_id)
        self._calls.download(self._stub.GetContent, request, buffer)
        return buffer.getvalue()

    def whole(self, message: Cuttable) -> Cuttable:
        """A copy of a message, with all that `truncated` says was cut from it put back."""
        copy = type(message)()
        copy.CopyFrom(message)
        for owner in _truncation.owners(copy):
            for cut in reversed(owner.truncated):  # a list is cut after the texts in it
                _truncation.restore(owner, cut.field, (self.content(cut.content_id)).decode())
            owner.ClearField("truncated")
        return copy

    def turn(self, turn_id: str) -> pb.Turn:
        return self._calls.unary(self._stub.GetTurn, pb.GetTurnRequest(session_id=self.id, turn_id=turn_id))

    def turns(self, *, page_size: int = 0) -> Iterator[pb.Turn]:
        request = pb.ListTurnsRequest(session_id=self.id, page_size=page_size)
        for page in self._calls.pages(self._stub.ListTurns, request):
            yield from page.turns

    def items(self, *, turn_id: str = "") -> Iterator[pb.Item]:
        """The transcript, without deltas."""
        request = pb.ListItemsRequest(session_id=self.id, turn_id=turn_id)
        for page in self._calls.pages(self._stub.ListItems, request):
            yield from page.items

    def events(
        self, *, after: int = 0, turn_id: str = "", skip_deltas: bool = False
    ) -> Generator[pb.Event, None, None]:
        """The events so far."""
        request = pb.ListEventsRequest(
            session_id=self.id, after_sequence=after, turn_id=turn_id, skip_deltas=skip_deltas, page_size=1000
        )
        for page in self._calls.pages(self._stub.ListEvents, request):
            yield from page.events

    def permission_requests(self, *, pending: bool = False) -> Iterator[pb.PermissionRequest]:
        request = pb.ListPermissionRequestsRequest(session_id=self.id)
        if pending:
            request.state = pb.PermissionRequest.PENDING
        for page in self._calls.pages(self._stub.ListPermissionRequests, request):
            yield from page.permission_requests

    def questions(self, *, pending: bool = False) -> Iterator[pb.Question]:
        request = pb.ListQuestionsRequest(session_id=self.id)
        if pending:
            request.state = pb.Question.PENDING
        for page in self._calls.pages(self._stub.ListQuestions, request):
            yield from page.questions

    def tool_requests(self, *, pending: bool = False) -> Iterator[pb.ToolRequest]:
        request = pb.ListToolRequestsRequest(session_id=self.id)
        if pending:
            request.state = pb.ToolRequest.PENDING
        for page in self._calls.pages(self._stub.ListToolRequests, request):
            yield from page.tool_requests
