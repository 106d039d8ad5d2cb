"""The limit on live processes: who waits, and who makes room."""

from collections import deque
from typing import Protocol

import anyio


class Evictable(Protocol):
    def end(self) -> None: ...


class Slots:
    """A slot is held from before a process starts until its whole tree has gone."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit or float("inf")
        self._used = 0
        self._waiting: deque[anyio.Event] = deque()
        self._idle: dict[Evictable, None] = {}  # least recently used first
        self._leaving: set[Evictable] = set()

    async def acquire(self, *, borrow: bool) -> None:
        """`borrow` goes over the limit, for a caller that would otherwise wait for itself."""
        if borrow or (self._used < self._limit and not self._waiting):
            self._used += 1
            return
        self._waiting.append(admitted := anyio.Event())
        self._make_room()
        try:
            await admitted.wait()
        except BaseException:
            if admitted.is_set():
                self.release()
            else:
                self._waiting.remove(admitted)
            raise

    def release(self) -> None:
        self._used -= 1
        if self._waiting and self._used < self._limit:
            self._used += 1
            self._waiting.popleft().set()

    def idle(self, process: Evictable) -> None:
        self._idle[process] = None
        self._make_room()

    def busy(self, process: Evictable) -> None:
        self._idle.pop(process, None)

    def leaving(self, process: Evictable) -> None:
        self.busy(process)
        self._leaving.add(process)

    def gone(self, process: Evictable) -> None:
        self.busy(process)
        self._leaving.discard(process)

    def _make_room(self) -> None:
        while self._idle and self._used + len(self._waiting) - len(self._leaving) > self._limit:
            oldest = next(iter(self._idle))
            self.leaving(oldest)
            oldest.end()
