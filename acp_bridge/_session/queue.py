"""Events on their way to a consumer, handed over once for each read and not one by one."""

from collections import deque
from typing import Self

import anyio

from acp_bridge._errors import BridgeError
from acp_bridge.events import Commands, Event


class Signal:
    """Wakes whoever waits at this moment. Costs nothing when nobody does."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def wake(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()


class Backlog:
    """What happens between turns. It never holds the provider back, so it must have an end."""

    def __init__(self, limit: int) -> None:
        self._events: deque[Event] = deque(maxlen=limit)
        self._commands: Event | None = None
        self._dropped = 0
        self._closed = False
        self._arrived = Signal()

    def put(self, event: Event) -> None:
        if type(event) is Commands:  # large, sent at every start, and the latest says it all
            if self._commands and self._commands in self._events:
                self._events.remove(self._commands)
            self._commands = event
        self._dropped += len(self._events) == self._events.maxlen
        self._events.append(event)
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
        if dropped := self._dropped:
            self._dropped = 0
            raise BridgeError(
                "limit_exceeded",
                f"{dropped:,} unread events were dropped. Call events() again for the latest "
                f"{len(self._events):,}; read sooner, or raise Limits.queued_events.",
            )
        return self._events.popleft()
