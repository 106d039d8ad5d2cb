"""One timer for a process's deadlines, since setting one for each turn is slow."""

import math
from collections.abc import Callable

import anyio


class Alarm:
    """Rings at the earliest time asked for. Whoever it wakes checks the time, and asks again."""

    def __init__(self) -> None:
        self._sleep = anyio.CancelScope()
        self._due = math.inf

    def ring_by(self, when: float) -> None:
        if when < self._due:
            self._due = self._sleep.deadline = when

    async def run(self, ring: Callable[[], None]) -> None:
        while True:
            with self._sleep:
                await anyio.sleep_forever()
            self._sleep, self._due = anyio.CancelScope(), math.inf
            ring()
