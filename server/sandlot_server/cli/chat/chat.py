"""Acts on what the person enters: a message, or a command."""

import asyncio
import inspect
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

import sandlot
from sandlot import aio
from sandlot import v1 as pb
from sandlot._async.runtime import in_background
from sandlot_server import errors
from sandlot_server.cli.chat.completion import Completions
from sandlot_server.cli.chat.conversation import Conversation
from sandlot_server.cli.chat.page import Page
from sandlot_server.cli.chat.terminal import Terminal
from sandlot_server.cli.opening import Opened
from sandlot_server.cli.sessions.changes import diff_summary, latest_remembered_turn, show_diffs
from sandlot_server.cli.text import one_line
from sandlot_server.config.loader import typed_path

_KEYS = """Enter sends; during a turn it steers. Alt+Enter, Ctrl-J or \\ and Enter start a new line.
Esc cancels the turn. Up and Down go through the history. Tab or @ completes a file. Ctrl-D leaves."""
_COMMAND = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Habits:
    turn: dict[str, Any]  # the fields of every turn
    yes: bool
    verbose: bool


class Chat:
    """Each `on_NAME` is the command `/NAME`, and its docstring is its help."""

    def __init__(self, opened: Opened, habits: Habits, files: list[Path]) -> None:
        self._opened, self._habits, self._files = opened, habits, files
        self._page = Page()
        self._conversation = self._converse(opened.session)
        self._following: asyncio.Queue[int] = asyncio.Queue()
        self._is_sending = False
        self._help = {
            f"/{name[3:]}": method.__doc__ or ""
            for name, method in inspect.getmembers(type(self))
            if name.startswith("on_")
        }
        completions = Completions(self._help, lambda: self._session)
        self._terminal = Terminal(
            self._page, completions, self._activity, lambda: self._conversation.status(), self._cancel
        )

    async def run(self, first_prompt: str) -> aio.Session:
        """Returns the session that the person ended in."""
        self._opened.introduce(self._page)
        self._page.note("/help lists the keys and the commands.", "dim")
        await self._session.refresh()
        self._following.put_nowait(await self._conversation.catch_up())
        if first_prompt:
            self._terminal.lines.put_nowait(first_prompt)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._follow)
            tasks.start_soon(self._take_lines)
            await self._terminal.run()
            tasks.cancel_scope.cancel()
        return self._session

    async def on_help(self, _: str) -> None:
        """List the keys and the commands."""
        self._page.note(_KEYS)
        for name, about in self._help.items():
            self._page.note(f"  {name:<10}{about}")

    async def on_quit(self, _: str) -> None:
        """Leave. The session is kept."""
        self._terminal.leave()

    async def on_queue(self, text: str) -> None:
        """TEXT: send it after the running turn, instead of steering that."""
        await self._session.run(text, attachments=self._files, **self._habits.turn)
        self._files = []

    async def on_attach(self, name: str) -> None:
        """FILE: send an image or a file with the next message."""
        if name:
            (path := typed_path(name.strip("'\""))).open("rb").close()
        self._files = [*self._files, path] if name else []
        self._page.note(
            f"The next message takes along: {', '.join(map(str, self._files)) or 'nothing'}", "dim"
        )

    async def on_diff(self, _: str) -> None:
        """Show all that the session has changed."""
        found = await self._session.diff()
        for change in found.file_changes:
            show_diffs(self._page, [change])
            if self._page.is_behind:
                await self._page.drawn.wait()
        self._page.note(diff_summary(found))

    async def on_undo(self, _: str) -> None:
        """Take back the latest turn, after a preview."""
        session, page = self._session, self._page
        turn = await session.turn(
            latest_remembered_turn([it async for it in session.events(skip_deltas=True)])
        )
        preview = await session.preview_rewind(turn.id)
        page.note(f"The agent would forget: {one_line(turn.prompt)[:200]}")
        show_diffs(page, preview.file_changes)
        if preview.swaps_agent:
            page.note(f"The session would go back to {preview.agent_choice.agent}.", "yellow")
        for path in preview.conflicts:
            page.note(f"Later work on {one_line(path)} would be overridden.", "red")
        if await self._confirmed("Undo it?"):
            done = await session.rewind(turn.id, force=bool(preview.conflicts))
            page.note(f"To have it back: sandlot sessions rewind {session.id} --undo {done.id}", "dim")

    async def on_push(self, branch: str) -> None:
        """BRANCH: push the session's work, after a preview."""
        await self._session.push(branch, validate_only=True)
        found = await self._session.diff()
        show_diffs(self._page, found.file_changes, bodies=False)
        self._page.note(diff_summary(found))
        if await self._confirmed(f"Push this to {one_line(branch)}?"):
            await self._session.push(branch, expected_digest=found.digest)

    async def on_agent(self, name: str) -> None:
        """NAME: hand the session to another agent. With no name, list them."""
        if not name:
            self._page.note(", ".join([agent.id async for agent in self._opened.client.agents()]))
            return
        endpoint = self._session.info.endpoint  # every agent speaks to the scripted model
        await self._session.update(agent=name, endpoint=endpoint if endpoint == "scripted" else "", join=True)
        self._page.note(f"The agent is now {name}.", "dim")

    async def on_model(self, name: str) -> None:
        """NAME: change the model. With no name, list them."""
        if info := not name and self._session.info:
            models = self._opened.client.models(info.agent, endpoint=info.endpoint)
            self._page.note(", ".join([model.id async for model in models]) or "The agent lists no models.")
        else:
            self._page.note(f"The model is now {(await self._session.update(model=name)).model}.", "dim")

    async def on_plan(self, text: str) -> None:
        """Turn plan mode on or off. With a text, turn it on and send that."""
        is_on = bool(text) or self._session.info.mode != pb.Session.PLAN
        await self._session.update(mode="PLAN" if is_on else "DEFAULT")
        self._page.note(f"Plan mode is {'on' if is_on else 'off'}.", "dim")
        if text:
            await self.on_queue(text)

    async def on_compact(self, instructions: str) -> None:
        """Replace the agent's context by a summary. A text says what to keep."""
        await self._session.compact(instructions)

    async def on_fork(self, _: str) -> None:
        """Go on in a copy of the session."""
        fork = await self._session.fork()
        self._opened.record(fork)
        self._page.note(f"This is now {fork.id}, a fork of {self._session.id}, in {fork.info.cwd}.", "yellow")
        self._conversation = self._converse(fork)
        self._following.put_nowait(fork.info.last_sequence)

    @property
    def _session(self) -> aio.Session:
        return self._conversation.session

    def _converse(self, session: aio.Session) -> Conversation:
        return Conversation(session, self._page, yes=self._habits.yes, verbose=self._habits.verbose)

    def _activity(self) -> str:
        return "Waiting for the server." if self._is_sending else self._conversation.activity()

    def _cancel(self) -> bool:
        async def cancel(turn_id: str) -> None:
            try:
                await self._session.cancel(turn_id)
            except sandlot.SandlotError as error:
                self._page.note(one_line(error.message), "red")

        for turn_id in self._conversation.turns[:1]:
            in_background(cancel, turn_id)
        return bool(self._conversation.turns)

    async def _confirmed(self, question: str) -> bool:
        if await self._terminal.choose(f"{question} [y]es [n]o", "yn") == "n":
            self._page.note("Nothing was changed.", "dim")
            return False
        return True

    async def _follow(self) -> None:
        after = await self._following.get()
        while True:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._conversation.follow, after, self._terminal)
                after = await self._following.get()
                tasks.cancel_scope.cancel()

    async def _take_lines(self) -> None:
        while line := await self._terminal.lines.get():
            self._is_sending = True
            self._page.changed.set()
            try:
                await self._act(line.rstrip())
            except (sandlot.SandlotError, errors.SandlotError, OSError) as error:
                self._page.note(one_line(getattr(error, "message", str(error))), "red")
                if not _COMMAND.fullmatch(line):
                    self._terminal.give_back(line)
            self._is_sending = False
            self._page.changed.set()

    async def _act(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            name = f"/{command[1].lower()}"
            if name not in self._help:
                hint = f"There is no command {name}. To send it as text, put a space first. /help lists them."
                raise errors.InvalidArgument("BAD_FLAG", hint)
            self._page.note(line, "dim", "> ")
            await getattr(self, f"on_{name[1:]}")(command[2] or "")
            return
        if self._conversation.turns and not self._files:
            with suppress(sandlot.FailedPrecondition):  # the turn has just ended, or cannot be steered
                await self._session.steer(self._conversation.turns[0], line)
                self._page.note(f"Steering: {one_line(line)[:200]}", "dim")
                return
        await self.on_queue(line)
