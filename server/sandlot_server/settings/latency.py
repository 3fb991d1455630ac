"""How long the latest routed turns took. Figures expire, so that a slow profile is tried again."""

import time
from collections import defaultdict, deque

WINDOW_SECONDS = 300
_KEPT = 100


class Latencies:
    def __init__(self) -> None:
        self._seen: defaultdict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def add(self, profile_id: str, seconds: float) -> None:
        self._seen[profile_id].append((time.monotonic(), seconds))

    def median(self, profile_id: str) -> float:
        """Zero if there is no recent figure."""
        oldest = time.monotonic() - WINDOW_SECONDS
        recent = sorted(took for when, took in self._seen[profile_id] if when >= oldest) or [0.0]
        return (recent[len(recent) // 2] + recent[(len(recent) - 1) // 2]) / 2
