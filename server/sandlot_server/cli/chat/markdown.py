"""Markdown that arrives in pieces, drawn a block at a time, since scrollback cannot be redrawn."""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from rich.console import Console
from rich.markdown import Markdown

from sandlot_server.cli.text import printable

MAX_BLOCK_CHARS = 3000  # drawing more at once would hold up the keyboard
_FENCE = re.compile(r"\s*(`{3,}|~{3,})([^`]*)")
# HTML and link definitions would be left out of the drawing, and so could hide text.
_PARSER = MarkdownIt("js-default", {"html": False}).disable(["reference", "image"])


class Blocks:
    """Cuts one message into blocks that are complete."""

    def __init__(self) -> None:
        self._lines = ""
        self._rest = ""
        self._fence: re.Match[str] | None = None
        self._reopening = ""  # the fence that was open when the last block was cut

    @property
    def unfinished(self) -> str:
        return self._lines + self._rest

    def feed(self, text: str) -> Iterator[str]:
        for piece in re.findall(rf"[^\n]{{1,{MAX_BLOCK_CHARS // 10}}}\n?|\n", text):
            self._rest += piece
            if piece.endswith("\n"):
                line, self._rest = self._rest, ""
                self._lines += line
                if self._ends_block(line.rstrip()):
                    yield from self.flush(gap=True)
            if len(self._lines) + len(self._rest) > MAX_BLOCK_CHARS:
                head, _, word = ("", "", self._rest) if self._lines else self._rest.rpartition(" ")
                self._rest, later = (head, word) if head or self._lines else (word, "")
                yield from self.flush()
                self._rest = later

    def flush(self, *, gap: bool = False) -> Iterator[str]:
        block, reopening = self.unfinished, self._reopening
        self._lines = self._rest = ""
        if block.strip():
            self._reopening = f"{self._fence[0]}\n" if self._fence else ""
            yield reopening + block.rstrip("\n") + "\n\n" * gap

    def _ends_block(self, line: str) -> bool:
        found = _FENCE.fullmatch(line)
        if not self._fence:
            self._fence = found
            return not line
        if found and found[1].startswith(self._fence[1]) and not found[2]:
            self._fence = None
            return True
        return False


def draw(block: str, console: Console) -> str:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(block if _FENCE.match(block) else block.lstrip(" "))
    for token in (child for parent in markdown.parsed for child in parent.children or ()):
        token.type = "hardbreak" if token.type == "softbreak" else token.type
    lines = []
    for segments in console.render_lines(markdown, pad=False):
        while segments and not segments[-1].text.strip():  # padding would wrap when the window shrinks
            segments.pop()
        texts = [printable(segment.text) for segment in segments]  # an entity may spell a control character
        texts[-1:] = [text.rstrip() for text in texts[-1:]]
        styles = [segment.style if console.color_system else None for segment in segments]
        lines.append("".join(it.render(text) if it else text for text, it in zip(texts, styles, strict=True)))
    return "\n".join(lines).strip("\n") + ("\n\n" if block.endswith("\n\n") else "\n")
