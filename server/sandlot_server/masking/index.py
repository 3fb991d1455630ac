"""Narrows many forms of secrets, such as the lines of key files, to the few that a text may hold."""

import bisect
from collections import defaultdict
from mmap import mmap

from ahocorasick_rs import BytesAhoCorasick

_START_CHARS = 32
_WINDOW_BYTES = 1 << 16  # bounds the matches that are held at once


class Index:
    def __init__(self, forms: list[str]) -> None:
        self._sorted = sorted(forms)
        by_start = defaultdict(list)
        for form in forms:
            by_start[form[:_START_CHARS].encode(errors="replace")].append(form)
        self._groups, self._starts = list(by_start.values()), BytesAhoCorasick(list(by_start))

    def begun_in(self, data: bytes | mmap) -> list[str]:
        """The longest first."""
        found: set[int] = set()
        for at in range(0, len(data), _WINDOW_BYTES):
            window = data[at : at + _WINDOW_BYTES + 4 * _START_CHARS]
            found.update(match[0] for match in self._starts.find_matches_as_indexes(window, overlapping=True))
        return sorted((form for group in found for form in self._groups[group]), key=len, reverse=True)

    def begun_at_the_end_of(self, text: str) -> list[str]:
        """For each end that is too short for `begun_in`, a form that it may be the start of."""
        places = (bisect.bisect_right(self._sorted, text[-size:]) for size in range(1, _START_CHARS))
        return [form for at in places for form in self._sorted[at : at + 1]]
