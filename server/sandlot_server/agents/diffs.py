"""Unified diffs in bounded time. difflib's own search is quadratic or worse."""

import difflib
import io

_CONTEXT_LINES = 3
_MAX_LINE_PAIRS = 200_000_000  # one bit each. Past this, all that lies between the common ends is replaced


def hunks_between(before: str, after: str) -> str:
    # Not splitlines, which also breaks at form feeds and carriage returns.
    old, new = (io.StringIO(text, newline="\n").readlines() for text in (before, after))
    parts = []
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT_LINES):
        parts.append(f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@\n")
        for tag, old_start, old_end, new_start, new_end in group:
            parts.append(_signed(" " if tag == "equal" else "-", old[old_start:old_end]))
            parts.append("" if tag == "equal" else _signed("+", new[new_start:new_end]))
    return "".join(parts)


class _Matcher(difflib.SequenceMatcher[str]):
    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        from rapidfuzz.distance import LCSseq, Postfix, Prefix

        old, new = self._old, self._new
        head = Prefix.similarity(old, new)
        tail = Postfix.similarity(old[head:], new[head:])
        if (len(old) - head - tail) * (len(new) - head - tail) <= _MAX_LINE_PAIRS:
            return [difflib.Match(*block) for block in LCSseq.editops(old, new).as_matching_blocks()]
        blocks = (0, 0, head), (len(old) - tail, len(new) - tail, tail), (len(old), len(new), 0)
        return [difflib.Match(*block) for block in blocks]


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _signed(sign: str, lines: list[str]) -> str:
    text = sign + sign.join(lines) if lines else ""
    return text if text.endswith("\n") or not text else f"{text}\n\\ No newline at end of file\n"
