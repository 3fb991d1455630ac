"""What is on its way into the terminal's scrollback."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import TextIO

from rich.console import Console

from sandlot_server.cli.chat import markdown
from sandlot_server.cli.screen import Screen
from sandlot_server.cli.text import printable

_FRAME_SECONDS = 0.008
_FRAME_CHARS = 1 << 14
_MAX_BACKLOG = 200


class Page(Screen):
    """Takes the agent's messages as Markdown. Whole lines are drawn later, a frame at a time."""

    def __init__(self) -> None:
        super().__init__(sys.stdout)
        self._console = Console(color_system="auto" if self._colour else None)
        self._blocks = markdown.Blocks()
        self._line = ""
        self._backlog: deque[Callable[[], str]] = deque()
        self.changed = asyncio.Event()
        self.drawn = asyncio.Event()

    @property
    def unfinished(self) -> str:
        return self._blocks.unfinished

    @property
    def is_behind(self) -> bool:
        return len(self._backlog) > _MAX_BACKLOG

    def result(self, text: str) -> None:
        self._add_blocks(self._blocks.feed(printable(text)))

    def end_line(self) -> None:
        self._add_blocks(self._blocks.flush())
        if self._line:
            self._write(sys.stdout, "\n")

    def end_message(self) -> None:
        self.end_line()
        self._blocks = markdown.Blocks()

    def take_frame(self) -> str:
        frame, deadline = "", time.monotonic() + _FRAME_SECONDS
        while self._backlog and len(frame) < _FRAME_CHARS and time.monotonic() < deadline:
            frame += self._backlog.popleft()()
        if not self._backlog:
            self.changed.clear()
            self.drawn.set()
        return frame

    def _write(self, stream: TextIO, text: str) -> None:
        lines, end, self._line = (self._line + text).rpartition("\n")
        self._add([partial(str, lines + end)] if end else [])

    def _add_blocks(self, blocks: Iterable[str]) -> None:
        self._add(partial(markdown.draw, block, self._console) for block in blocks)

    def _add(self, parts: Iterable[Callable[[], str]]) -> None:
        self._backlog.extend(parts)
        self.drawn.clear()
        self.changed.set()
