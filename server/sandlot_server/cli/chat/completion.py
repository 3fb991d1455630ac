"""Completes commands, and the names of files."""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import suppress

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

import sandlot
from sandlot import aio

_MAX_NAMES = 2000


class Completions(Completer):
    """A workspace's files come through the API, since they may be on another machine."""

    def __init__(self, commands: Mapping[str, str], session: Callable[[], aio.Session]) -> None:
        self._commands, self._session = commands, session

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        text = document.text_before_cursor
        if text.startswith("/attach "):
            return PathCompleter(expanduser=True).get_completions(Document(text.partition(" ")[2]), event)
        found = (name for name in self._commands if text and name.startswith(text))
        return [Completion(name, -len(text), display_meta=self._commands[name]) for name in found]

    async def get_completions_async(
        self, document: Document, event: CompleteEvent
    ) -> AsyncGenerator[Completion, None]:
        for completion in self.get_completions(document, event):
            yield completion
        word = document.get_word_before_cursor(WORD=True)
        if document.text.startswith("/attach ") or word.startswith("/"):
            return
        if word.startswith("@") or event.completion_requested:
            folder, slash, start = word.removeprefix("@").rpartition("/")
            for name in await self._names(folder):
                if name.lower().startswith(start.lower()) and (start or not name.startswith(".")):
                    yield Completion(folder + slash + name, -len(word), display=name)

    async def _names(self, folder: str) -> list[str]:
        names: list[str] = []
        with suppress(sandlot.SandlotError):
            async for file in (await self._session().sandbox()).files(folder):
                names.append(file.path.rpartition("/")[2] + "/" * (file.kind == file.DIRECTORY))
                if len(names) == _MAX_NAMES:
                    break
        return [name for name in names if name.isprintable()]
