"""All that one turn produces, gathered for its result and queued for its consumer."""

import contextvars
from collections import deque
from collections.abc import Callable

import anyio

from acp_bridge._providers.quirks import Observer
from acp_bridge._session.queue import Signal
from acp_bridge.events import ContextUsage, Event, Notice, PermissionDecided, Text, ToolCall

_READ_AHEAD_BYTES = 32 * 1024
_KEPT_NOTICES = 100


class Output:
    def __init__(self, queue_limit: int | None) -> None:
        """With no `queue_limit` nobody is listening, and events are not kept."""
        self.events: deque[Event] = deque(maxlen=None if queue_limit else 0)
        self.arrived = Signal()
        self.drained = Signal()
        self.changed = Signal()
        """Wakes the task that runs the turn."""
        self.observer = Observer()
        self.context = contextvars.Context()
        self.denied: list[ToolCall] = []
        self.notices: deque[Notice] = deque(maxlen=_KEPT_NOTICES)
        self.context_usage: ContextUsage | None = None
        self.interruption: Exception | None = None
        self.cancelling = False
        self.finished = False
        self.heard_at = 0.0
        self._queue_limit = queue_limit or 0
        self._holds_back = bool(queue_limit)
        self._unread_bytes = 0
        self._stalled = False
        self._on_stall: Callable[[], None] = lambda: None
        self._owed = 0
        self._progress = False
        self._pieces: list[str] = []
        self._joined: list[str] = []

    @property
    def text(self) -> str:
        return "".join([*self._joined, *self._pieces])

    @property
    def paused(self) -> bool:
        """Whether the provider is waiting for us, so that its silence means nothing."""
        return self._owed > 0

    def owe(self, count: int) -> None:
        self._owed += count
        self.heard_at = anyio.current_time()

    def on_event(self, raw: Event) -> None:
        event = self.observer.sift(raw)
        if type(event) is Text:
            self._pieces.append(event.text)
        elif type(event) is Notice:  # no sign of life: a provider may announce retries for ever
            self.notices.append(event)
            self.events.append(event)
            return
        elif type(event) is ContextUsage:
            self.context_usage = event
        elif event is None:
            return
        self._progress = True
        self.events.append(event)

    def emit(self, event: Event) -> None:
        """An event of the bridge's own."""
        if isinstance(event, PermissionDecided) and not event.granted:
            self.denied.append(event.tool_call)
        self.events.append(event)
        self.arrived.wake()

    async def after_read(self, size: int) -> None:
        """After each read: wake the consumer, and hold the provider back if it is behind."""
        if self._progress:
            self._progress, self.heard_at = False, anyio.current_time()
        if self.observer.hopeless:
            self.changed.wake()
        if len(self._pieces) > 64:  # small strings cost several times their length
            self._joined.append("".join(self._pieces))
            self._pieces.clear()
        if not self.events:
            return
        self.arrived.wake()
        self._unread_bytes += size
        if not self._holds_back:
            while len(self.events) > self._queue_limit:  # the result still has all the text
                self.events.pop()
        elif self._unread_bytes > _READ_AHEAD_BYTES or len(self.events) >= self._queue_limit:
            self.owe(+1)
            self._stalled = True
            self._on_stall()
            await self.drained.wait()
            self._stalled = False
            self.owe(-1)

    def when_stalled(self, callback: Callable[[], None]) -> None:
        """Be told when the turn can go no further until its consumer reads on."""
        self._on_stall = callback
        if self._stalled:
            callback()

    def caught_up(self) -> None:
        self._unread_bytes = 0
        self.drained.wake()

    def stop_holding_back(self) -> None:
        self._holds_back = False
        self.drained.wake()

    def cancel(self) -> None:
        self.cancelling = True
        self.stop_holding_back()
        self.changed.wake()

    def fail(self, error: Exception) -> None:
        self.interruption = self.interruption or error
        self.cancel()

    def finish(self) -> None:
        self.finished = True
        self.stop_holding_back()
        self.arrived.wake()
