"""Counts how often each call has been sent, which is all the state that a fault that passes needs."""

import time
from collections.abc import Hashable
from dataclasses import dataclass

_MAX_CALLS = 10_000


@dataclass(frozen=True)
class Arrival:
    number: int  # 1 the first time
    seconds: float  # since the first time


class Arrivals:
    def __init__(self) -> None:
        self._calls: dict[Hashable, tuple[int, float]] = {}

    def add(self, call: Hashable) -> Arrival:
        now = time.monotonic()
        count, first = self._calls.pop(call, (0, now))
        self._calls[call] = count + 1, first
        if len(self._calls) > _MAX_CALLS:
            del self._calls[next(iter(self._calls))]
        return Arrival(count + 1, now - first)

    def forget(self, call: Hashable) -> None:
        """The call was answered in full, so the next one like it is a new call."""
        self._calls.pop(call, None)
