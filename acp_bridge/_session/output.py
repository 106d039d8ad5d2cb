"""All that one turn produces, gathered for its result and queued for its consumer."""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable

import anyio

from acp_bridge._providers.quirks import Observer, Sifted
from acp_bridge._session.messages import Messages
from acp_bridge._session.queue import Signal
from acp_bridge.events import (
    Attachment,
    Commands,
    ContextUsage,
    Event,
    Notice,
    PermissionDecided,
    Text,
    TextDiscarded,
    ToolCall,
)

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
        self.unpack: Callable[[Sifted, Event], Iterable[Event]] = lambda sifted, raw: ()
        """The turn's share of what the observer made of an event. The router sets it."""
        self.messages = Messages()
        self.has_attachment = False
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

    @property
    def paused(self) -> bool:
        """Whether the provider is waiting for us, so that its silence means nothing."""
        return self._owed > 0

    def owe(self, count: int) -> None:
        self._owed += count
        self.heard_at = anyio.current_time()

    def on_event(self, raw: Event) -> None:
        event = self.observer.sift(raw)
        if type(event) is Text and event.message_id == self.messages.open_id:  # nearly always
            self.messages.pieces.append(event.text)
            self._progress = True
            self.events.append(event)
        elif event is raw and type(raw) is not Commands:
            self._take(raw)
        elif event is not None:
            self._progress |= type(event) is not Notice
            for each in self.unpack(event, raw):
                self._take(each)

    def _take(self, event: Event) -> None:
        if type(event) is ToolCall:
            if event.origin == "tool_call":  # an update may come in the middle of a message
                self.messages.close()
        elif type(event) is Text:
            self._add_text(event)
        elif type(event) is Notice:  # no sign of life: a provider may announce retries for ever
            self.notices.append(event)
            self.events.append(event)
            return
        elif type(event) is ContextUsage:
            self.context_usage = event
        elif type(event) is Attachment:
            self.has_attachment = True
        elif type(event) is TextDiscarded:
            if not (text := self.messages.discard()):
                return
            event = TextDiscarded(text=text)
        self._progress = True
        self.events.append(event)

    def _add_text(self, chunk: Text) -> None:
        messages = self.messages
        begins = chunk.text and chunk.message_id != messages.open_id
        if begins and (gap := messages.begin(chunk.message_id, chunk.text)):
            self.events.append(Text(text=gap))  # so that the events add up to the result's text
        messages.pieces.append(chunk.text)

    def emit(self, event: Event) -> None:
        """An event of the bridge's own."""
        if isinstance(event, PermissionDecided):
            self.messages.close()  # some providers announce a tool call only by asking
            if not event.granted:
                self.denied.append(event.tool_call)
        elif isinstance(event, Notice):
            self.notices.append(event)
        self.events.append(event)
        self.arrived.wake()

    async def after_read(self, size: int) -> None:
        """After each read: wake the consumer, and hold the provider back if it is behind."""
        if self._progress:
            self._progress, self.heard_at = False, anyio.current_time()
        if self.observer.hopeless:
            self.changed.wake()
        self.messages.compact()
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
