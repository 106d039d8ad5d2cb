"""The limit on live processes: who waits, who makes room, and when the limit may be passed."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from acp_bridge._util.waiting import Signal

Slot = anyio.Event
"""One process's place in the pool. It is set once granted."""


class Pool:
    """Owns the count of slots. One is held from before a process starts until its tree has gone.

    A process that is blocked on its caller lends its slot, because the caller may be waiting for
    another session. The loan goes to the session with the latest call, which is the likeliest to be
    that one. Such loans at most double the limit.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = limit or math.inf
        self._used = 0
        self._waiting: OrderedDict[Slot, Callable[[], int]] = OrderedDict()
        self._idle: OrderedDict[Slot, Callable[[], None]] = OrderedDict()  # least recent first
        self._leaving: set[Slot] = set()
        self._lent: set[Slot] = set()
        self.changed = Signal()
        """Wakes when a slot is given up, or its process becomes idle."""

    @property
    def has_room(self) -> bool:
        """Whether a slot can be had without a wait or an eviction."""
        return self._used + len(self._waiting) < self._limit

    @contextmanager
    def reserve(
        self, *, borrow: bool = False, latest_call: Callable[[], int] = int
    ) -> Iterator[Slot]:
        """A place in line, to wait on. The slot is given up when the block ends."""
        slot = Slot()
        self._waiting[slot] = latest_call
        try:
            if borrow:
                self.borrow(slot)
            else:
                self._grant()
                self._evict()
            yield slot
        finally:
            self._used -= slot.is_set()
            self._waiting.pop(slot, None)
            self._idle.pop(slot, None)
            self._leaving.discard(slot)
            self._lent.discard(slot)
            self._grant()
            self.changed.wake()

    def borrow(self, slot: Slot) -> None:
        """Grant it now, even over the limit."""
        if slot in self._waiting:
            del self._waiting[slot]
            self._used += 1
            slot.set()

    def lend(self, slot: Slot) -> None:
        """Called again for as long as its process is blocked."""
        self._lent.add(slot)
        if self._waiting and self._used < self._limit + min(len(self._lent), self._limit):
            self.borrow(max(self._waiting, key=lambda waiter: self._waiting[waiter]()))

    def reclaim(self, slot: Slot) -> None:
        self._lent.discard(slot)

    def idle(self, slot: Slot, end_process: Callable[[], None], *, first: bool = False) -> None:
        """With `first`, it makes room before any other does."""
        self._idle[slot] = end_process
        self._idle.move_to_end(slot, last=not first)
        self._evict()
        self.changed.wake()

    def busy(self, slot: Slot) -> None:
        self._idle.pop(slot, None)

    def leaving(self, slot: Slot) -> None:
        """Its process is ending, so no other need be evicted in its place."""
        self.busy(slot)
        self._leaving.add(slot)

    def _grant(self) -> None:
        while self._waiting and self._used < self._limit:
            self.borrow(next(iter(self._waiting)))

    def _evict(self) -> None:
        while self._idle and self._used + len(self._waiting) - len(self._leaving) > self._limit:
            slot, end_process = next(iter(self._idle.items()))
            self.leaving(slot)
            end_process()
