"""Events on their way to a reader: a turn's, and those between turns."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Self

import anyio

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Limits
from acp_bridge._model.values import size_of
from acp_bridge._runner.output import Sink
from acp_bridge._util.waiting import Signal
from acp_bridge.events import Commands, Event

_READ_AHEAD_BYTES = 32 * 1024


class TurnQueue(Sink):
    """One turn's unread events. They cross once for each read, and not one by one.

    A reader that is behind holds the provider back. `on_unread` is called each time that it has
    done so for `patience` seconds without reading any.
    """

    def __init__(self, limit: int, patience: float, on_unread: Callable[[], None]) -> None:
        self.events: deque[Event] = deque()
        self.put = self.events.append
        self.opened = False
        self.closed = False
        self._limit = limit
        self._patience = patience
        self._on_unread = on_unread
        self._unread_bytes = 0
        self._holds_back = True
        self._arrived = Signal()
        self._drained = Signal()

    def open(self) -> None:
        self.opened = True
        self._arrived.wake()

    def close(self) -> None:
        self.closed = True
        self.stop_holding_back()
        self._arrived.wake()

    def hand_over(self, size: int) -> bool:
        if not self.events:
            return False
        self._arrived.wake()
        self._unread_bytes += size
        if size and not self._holds_back:
            with suppress(IndexError):  # the blocking API reads from another thread
                while len(self.events) > self._limit:  # the result still has all the text
                    self.events.pop()
        return self._is_behind()

    async def wait_for_reader(self) -> None:
        while self._is_behind():
            unread = len(self.events)
            with anyio.move_on_after(self._patience) as timer:
                await self._drained.wait()
            if timer.cancelled_caught and len(self.events) >= unread:
                self._on_unread()

    def stop_holding_back(self) -> None:
        self._holds_back = False
        self._drained.wake()

    async def wait_until_open(self) -> None:
        while not (self.opened or self.closed):
            await self._arrived.wait()

    async def wait_for_events(self) -> None:
        """The reader has read all that there is."""
        self._unread_bytes = 0
        self._drained.wake()
        await self._arrived.wait()

    def _is_behind(self) -> bool:
        full = self._unread_bytes > _READ_AHEAD_BYTES or len(self.events) >= self._limit
        return full and self._holds_back


class Feed:
    """What happens between turns. It never holds the provider back, so it drops the oldest."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._events: OrderedDict[Hashable, tuple[Event, int]] = OrderedDict()
        self._numbers = itertools.count()
        self._bytes = 0
        self._dropped = 0
        self._closed = False
        self._arrived = Signal()

    def put(self, event: Event) -> None:
        # A list of commands is large, comes at every start, and replaces the last.
        key = Commands if type(event) is Commands else next(self._numbers)
        if key in self._events:
            self._take(key)
        size = size_of(event)
        self._events[key] = event, size
        self._bytes += size
        while len(self._events) > 1 and (
            len(self._events) > self._limits.queued_events
            or self._bytes > self._limits.queued_bytes
        ):
            self._take(next(iter(self._events)))
            self._dropped += 1
        self._arrived.wake()

    def close(self) -> None:
        self._closed = True
        self._arrived.wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self._closed:
                raise StopAsyncIteration
            await self._arrived.wait()
        dropped = self._dropped
        if dropped:
            self._dropped = 0
            raise BridgeError(
                "limit_exceeded",
                f"{dropped:,} unread events were dropped. Call events() again for the latest "
                f"{len(self._events):,}; read sooner, or raise Limits.queued_events and "
                "queued_bytes.",
                remedy="raise_limit",
            )
        return self._take(next(iter(self._events)))

    def _take(self, key: Hashable) -> Event:
        event, size = self._events.pop(key)
        self._bytes -= size
        return event
