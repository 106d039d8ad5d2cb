"""The limit on live processes: who waits, and who makes room."""

from typing import Protocol

import anyio


class Evictable(Protocol):
    def end(self) -> None: ...


class Slots:
    """A slot is held from before a process starts until its whole tree has gone."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit or float("inf")
        self._used = 0
        self._waiting: dict[object, anyio.Event] = {}  # in order of arrival
        self._idle: dict[Evictable, None] = {}  # least recently used first
        self._leaving: set[Evictable] = set()

    async def acquire(self, who: object, *, borrow: bool) -> None:
        """`borrow` goes over the limit, for a caller that would otherwise wait for itself."""
        if borrow or (self._used < self._limit and not self._waiting):
            self._used += 1
            return
        self._waiting[who] = admitted = anyio.Event()
        self._make_room()
        try:
            await admitted.wait()
        except BaseException:
            if admitted.is_set():
                self.release()
            else:
                del self._waiting[who]
            raise

    def release(self) -> None:
        self._used -= 1
        if self._waiting and self._used < self._limit:
            self.admit(next(iter(self._waiting)))

    def admit(self, who: object) -> None:
        """End this one's wait, if it is waiting, even over the limit."""
        if admitted := self._waiting.pop(who, None):
            self._used += 1
            admitted.set()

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
