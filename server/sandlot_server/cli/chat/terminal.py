"""The bottom of the terminal: the message being written, what is asked, and the status line."""

import asyncio
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from prompt_toolkit import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import Condition, has_completions, is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyPressEvent
from prompt_toolkit.layout import (
    AnyContainer,
    BufferControl,
    CompletionsMenu,
    ConditionalContainer,
    Dimension,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.widgets import SearchToolbar

from sandlot._locations import data_dir
from sandlot_server.cli.chat.page import Page

# A key answers only if it stands alone: no key came in this time before it, and none follows it.
QUIET_BEFORE_SECONDS = 0.5
QUIET_AFTER_SECONDS = 0.25
_ANSWER_KEYS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ123456789"
_PREVIEW_LINES = 6


@dataclass
class _Ask:
    text: str
    keys: Collection[str]  # none if it takes a line
    answer: asyncio.Future[str]
    pressed: str = ""
    keys_seen: int = 0


class Terminal:
    def __init__(
        self,
        page: Page,
        completer: Completer,
        activity: Callable[[], str],
        status: Callable[[], str],
        escape: Callable[[], bool],
    ) -> None:
        """`escape` says whether there was something to cancel."""
        self.lines: asyncio.Queue[str] = asyncio.Queue()
        self._page, self._escape = page, escape
        self._ask: _Ask | None = None
        self._asking = asyncio.Lock()
        self._last_key = 0.0
        data_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        (history := data_dir() / "chat-history").touch(0o600)
        self._draft = Buffer(completer=completer, history=FileHistory(history), complete_while_typing=True)
        output = Vt100_Output.from_pty(sys.stdout)
        output.enable_cpr = False  # so that it takes only the rows that it needs
        search = SearchToolbar()
        editor = Window(
            BufferControl(self._draft, search_buffer_control=search.control, preview_search=True),
            height=Dimension(min=1, max=12),
            wrap_lines=True,
            dont_extend_height=True,
            get_line_prefix=lambda line, wraps: "  " if line or wraps else "> ",
        )
        rows: list[AnyContainer] = [
            _text_rows(self._preview, ""),
            _text_rows(lambda: "" if self._ask else activity(), "ansibrightblack"),
            _text_rows(lambda: self._ask.text if self._ask else "", "bold ansiyellow"),
            editor,
            search,
            CompletionsMenu(max_height=8),
            Window(FormattedTextControl(status), height=1, style="ansibrightblack"),
        ]
        self._app: Application[None] = Application(
            Layout(HSplit(rows), editor),
            key_bindings=ConditionalKeyBindings(self._bindings(), ~is_searching),
            output=output,
            erase_when_done=True,
            max_render_postpone_time=0,
        )
        self._app.ttimeoutlen, self._app.timeoutlen = 0.05, 0.1  # how long Esc may be the start of Alt+key
        self._app.key_processor.after_key_press += self._note_key

    async def run(self) -> None:
        """Until the person leaves."""

        def start() -> None:
            self._app.create_background_task(self._paint())

        try:
            await self._app.run_async(start)
        finally:
            self._page.end_line()
            while self._page.changed.is_set():
                sys.stdout.write(self._page.take_frame())
            sys.stdout.flush()

    def leave(self) -> None:
        if self._app.is_running and not self._app.is_done:
            self._app.exit()

    def give_back(self, text: str) -> None:
        """A message that could not be sent. The history has it too."""
        if not self._draft.text:
            self._draft.insert_text(text, fire_event=False)

    async def choose(self, text: str, keys: Collection[str]) -> str:
        """One of `keys`. Whatever else is typed goes on into the message."""
        async with self._asking:
            while True:
                ask = await self._show_when_quiet(text, keys)
                try:
                    if key := await ask.answer:
                        return key
                finally:
                    self._hide()

    async def read_line(self, text: str) -> str:
        async with self._asking:
            ask = await self._show_when_quiet(text, ())
            draft = self._draft.document
            self._draft.reset()
            try:
                return await ask.answer
            finally:
                self._draft.reset(draft)
                self._hide()

    async def _show_when_quiet(self, text: str, keys: Collection[str]) -> _Ask:
        await self._page.drawn.wait()
        since = time.monotonic()
        while (left := max(since, self._last_key) + QUIET_BEFORE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)
        self._ask = _Ask(text, keys, asyncio.get_running_loop().create_future())
        self._app.invalidate()
        return self._ask

    def _hide(self) -> None:
        self._ask = None
        self._app.invalidate()

    def _note_key(self, _: object) -> None:
        self._last_key = time.monotonic()
        if (ask := self._ask) and ask.keys and not ask.answer.done():
            ask.keys_seen += 1
            if not ask.pressed or ask.keys_seen > 1:
                ask.answer.set_result("")

    def _take_key(self, ask: _Ask) -> None:
        if not ask.answer.done():
            self._draft.delete_before_cursor()
            ask.answer.set_result(ask.pressed)

    async def _paint(self) -> None:
        output = self._app.output
        while await self._page.changed.wait():
            if frame := self._page.take_frame():
                self._app.renderer.erase()
                output.enable_bracketed_paste()  # erasing turns it off, and a paste would be taken for keys
                output.write_raw(frame)
                output.flush()
            self._app.invalidate()
            await asyncio.sleep(0.01)

    def _preview(self) -> str:
        width = self._app.output.get_size().columns
        lines = self._page.unfinished[-width * _PREVIEW_LINES :].expandtabs().rstrip().split("\n")
        return "\n".join(lines[-_PREVIEW_LINES:])

    def _bindings(self) -> KeyBindings:
        keys, draft = KeyBindings(), self._draft

        def press(event: KeyPressEvent) -> None:
            draft.insert_text(event.data)
            if (ask := self._ask) and event.data.lower() in ask.keys and not ask.pressed:
                ask.pressed = event.data.lower()
                asyncio.get_running_loop().call_later(QUIET_AFTER_SECONDS, self._take_key, ask)

        for key in _ANSWER_KEYS:
            keys.add(key, filter=Condition(lambda: self._ask is not None))(press)

        @keys.add("enter")
        def enter(_: KeyPressEvent) -> None:
            ask = self._ask if self._ask and not self._ask.answer.done() else None
            if ask and ask.pressed:
                self._take_key(ask)
            elif draft.complete_state and draft.complete_state.current_completion:
                draft.complete_state = None
            elif draft.document.char_before_cursor == "\\":
                draft.delete_before_cursor()
                draft.newline(copy_margin=False)
            elif ask and not ask.keys:
                ask.answer.set_result(draft.text.strip())
            elif draft.text.strip():
                self.lines.put_nowait(draft.text)
                draft.reset(append_to_history=True)

        @keys.add("escape", "enter")
        @keys.add("c-j")
        def newline(_: KeyPressEvent) -> None:
            draft.newline(copy_margin=False)

        @keys.add("escape", filter=~has_completions)
        def escape(_: KeyPressEvent) -> None:
            self._escape()

        keys.add("escape", filter=has_completions)(lambda _: draft.cancel_completion())
        keys.add("c-d", filter=Condition(lambda: not draft.text))(lambda _: self.leave())
        keys.add("c-z")(lambda event: event.app.suspend_to_background())

        @keys.add("c-c")
        def interrupt(_: KeyPressEvent) -> None:
            if draft.text:
                draft.reset(append_to_history=True)
            elif not self._escape():
                self.leave()

        return keys


def _text_rows(text: Callable[[], str], style: str) -> ConditionalContainer:
    window = Window(FormattedTextControl(text), wrap_lines=True, dont_extend_height=True, style=style)
    return ConditionalContainer(window, Condition(lambda: bool(text())))
