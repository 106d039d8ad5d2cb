"""One timer for a process's deadlines, since setting one for each turn is slow."""

import math
import time
from collections.abc import Callable

import anyio


class Alarm:
    """Rings at the earliest time asked for. Whoever it wakes checks the time, and asks again."""

    def __init__(self) -> None:
        self._sleep = anyio.CancelScope()
        self._due = math.inf

    def ring_by(self, when: float) -> None:
        """`when` is a `time.monotonic()`, which is far quicker to read than anyio's clock."""
        if when < self._due:
            self._due = when
            self._sleep.deadline = anyio.current_time() + when - time.monotonic()

    async def run(self, ring: Callable[[], None]) -> None:
        while True:
            with self._sleep:
                await anyio.sleep_forever()
            self._sleep, self._due = anyio.CancelScope(), math.inf
            ring()
