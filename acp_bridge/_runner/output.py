"""All that one prompt produces, gathered for its result and passed on to its reader."""

import contextvars
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING

from acp_bridge._acp.updates import announces_call
from acp_bridge._model.budget import Budget, exceeded
from acp_bridge._providers.observer import Interpreted, Observer, Stray
from acp_bridge._runner.messages import Messages
from acp_bridge._util.secrets import Secrets
from acp_bridge._util.waiting import Signal
from acp_bridge.events import (
    Attachment,
    Commands,
    ContextUsage,
    Event,
    Notice,
    PermissionDecided,
    Plan,
    Text,
    TextDiscarded,
    Thought,
    ToolCall,
)

if TYPE_CHECKING:
    from acp_bridge._gateway.ledger import Ledger

_KEPT_NOTICES = 100


class Sink:
    """Where a prompt's events go. This one drops them, for a prompt that nobody reads."""

    put: Callable[[Event], None] = deque[Event](maxlen=0).append
    """Called for each event, so it must not wait or wake anything."""
    before_send: Callable[[Secrets], Awaitable[None]] | None = None
    """The prompt is about to go to a process that was given these. It may be called again."""

    def open(self) -> None:
        """The prompt has been sent."""

    def hand_over(self, size: int) -> bool:
        """Pass on what was put, which took `size` bytes of output. True if the reader is behind."""
        return False

    async def wait_for_reader(self) -> None:
        """The agent's output is not read for as long as this waits."""

    def stop_holding_back(self) -> None:
        """The prompt must end, whether or not its reader keeps up."""


class Output:
    """Owns what a prompt has produced so far, and whether it has been asked to stop."""

    def __init__(
        self,
        sink: Sink,
        observer: Observer,
        unpack: Callable[[Interpreted, Event], Iterable[Event]],
        check_size: Callable[[], None],
        budget: Budget | None,
    ) -> None:
        self.sink = sink
        self.observer = observer
        self.context = contextvars.copy_context()
        """Callbacks run in the context of their prompt."""
        self.changed = Signal()
        """Wakes the task that runs the prompt."""
        self.messages = Messages()
        self.message_ids: set[str | None] = set()
        """Those of this turn's text and thoughts."""
        self.earlier_ids: frozenset[str] = frozenset()
        """Those of earlier turns. A chunk that has one is late, and no part of this turn."""
        self.has_attachment = False
        self.denied: list[ToolCall] = []
        self.notices: deque[Notice] = deque(maxlen=_KEPT_NOTICES)
        self.context_usage: ContextUsage | None = None
        self.interruption: Exception | None = None
        self.ledger: Ledger | None = None
        """The gateway's record of the turn, if there is a gateway."""
        self.cancelling = False
        self.outlasts_reply = False
        """Whether the prompt has had its reply, and waits for work that goes on."""
        self.finished = False
        self.heard_at = time.monotonic()
        self._put = sink.put
        self._unpack = unpack
        self._check_size = check_size
        self._late = Messages()
        self._progress = False
        self._most_calls = budget.tool_calls if budget else None
        self._call_ids: set[str] = set()

    def copy_to(self, watcher: Callable[[Event], None]) -> None:
        """Show it each event, too."""
        put = self._put

        def put_both(event: Event) -> None:
            watcher(event)
            put(event)

        self._put = put_both

    def on_event(self, raw: Event) -> None:
        event = self.observer.interpret(raw)
        if type(event) is Text and event.message_id == self.messages.open_id:  # nearly always
            self.messages.pieces.append(event.text)
            self._progress = True
            self._put(event)
        elif type(event) is Plan or (
            type(event) is Thought and event.message_id in self.message_ids
        ):
            self._progress = True  # These add nothing to the result.
            self._put(event)
        elif event is raw and type(raw) is not Commands:
            self._take(raw)
        elif event is not None:
            self._progress |= type(event) is not Notice
            for each in self._unpack(event, raw):
                self._take(each)

    def emit(self, event: Event) -> None:
        """An event of the bridge's own."""
        if isinstance(event, PermissionDecided):
            self._end_message(event.tool_call)  # some providers announce a call only by asking
            if not event.granted:
                self.denied.append(event.tool_call)
        elif isinstance(event, Notice):
            self.notices.append(event)
        elif isinstance(event, Text) and not event.parent_id:  # held back until the reply
            self._add_text(event)
        self._put(event)
        self.sink.hand_over(0)

    async def catch_up(self) -> None:
        """Take the events that the observer could not read without looking something up."""
        observer = self.observer
        if observer.postponed:
            await observer.look_up()
            events, observer.postponed = observer.postponed, []
            if not self.finished:
                for event in events:
                    self.on_event(event)

    def discard_abandoned_start(self) -> None:
        """Take back what was streamed in front of the last message, as the agent recorded that."""
        kept = self.observer.last_message
        if not kept.strip():
            return
        streamed, ending = self.messages.open_text.strip(), kept.strip()
        if streamed != ending and streamed.endswith(ending):
            self.observer.leaves_out_requests = True
            self._take(TextDiscarded())
            self.emit(Text(text=kept))

    def judge_late_text(self) -> bool:
        """For a turn that ended well. True if its only answer seemed late, as ids are reused."""
        is_reuse = self._late.is_open and not self.messages.text and self.observer.command == "none"
        if is_reuse:
            self.messages, self._late = self._late, Messages()
            self._put(Text(text=self.messages.text))
            text = "The answer has the message id of an earlier turn, and may be that turn's."
            self.emit(Notice(severity="warning", text=text))
        elif self._late.text:
            self.emit(Notice(text="Text with the message id of an earlier turn was left out."))
        return is_reuse

    @property
    def size(self) -> int:
        """The characters of text that are kept."""
        return self.messages.size + self._late.size

    def after_read(self, size: int) -> bool:
        """Whether the agent must wait for the reader."""
        if self._progress:
            self._progress = False
            self.restart_silence()
        self.messages.compact()
        self._late.compact()
        self._check_size()
        if self.observer.must_abort or self.outlasts_reply:
            self.changed.wake()
        return self.sink.hand_over(size)

    def count_call(self, call: ToolCall) -> None:
        """The first call over the budget ends the prompt."""
        if self._most_calls is not None:
            self._call_ids.add(call.id)
            if len(self._call_ids) > self._most_calls:
                error = exceeded("tool_calls", self._most_calls, len(self._call_ids))
                self.cancel(error)
                if self.ledger:
                    self.ledger.halt(error)

    def restart_silence(self) -> None:
        self.heard_at = time.monotonic()

    def cancel(self, error: Exception | None = None) -> None:
        """Have the prompt end as cancelled, or with `error`."""
        self.interruption = self.interruption or error
        self.cancelling = True
        self.sink.stop_holding_back()
        self.changed.wake()

    def finish(self) -> None:
        self.finished = True
        self._check_size = lambda: None  # it refers to us

    def _take(self, event: Event) -> None:
        if type(event) is ToolCall:
            if announces_call(event):  # an update may come in the middle of a message
                self._end_message(event)
                self.count_call(event)
        elif type(event) is Text or type(event) is Thought:
            if event.message_id in self.earlier_ids:
                self._set_aside(event)
                return
            self.message_ids.add(event.message_id)
            if type(event) is Text and not event.parent_id:
                self._add_text(event)
        elif type(event) is Notice:  # no sign of life: a provider may announce retries for ever
            self.notices.append(event)
            self._put(event)
            return
        elif type(event) is ContextUsage:
            self.context_usage = event
        elif type(event) is Attachment:
            self.has_attachment = True
        elif type(event) is TextDiscarded:
            text = self.messages.discard()
            if not text:
                return
            event = TextDiscarded(text=text)
        self._progress = True
        self._put(event)

    def _end_message(self, call: ToolCall) -> None:
        if not call.parent_id:  # a sub-agent in the background works while its parent speaks
            self.messages.close()
            self._late.close()

    def _set_aside(self, chunk: Text | Thought) -> None:
        """A late chunk goes to the session's events."""
        self._progress = True
        list(self._unpack(Stray(chunk), chunk))  # It publishes as it is run through.
        if isinstance(chunk, Text) and chunk.text and not chunk.parent_id:
            self._late.begin(chunk.message_id, chunk.text)
            self._late.pieces.append(chunk.text)

    def _add_text(self, chunk: Text) -> None:
        messages = self.messages
        begins = chunk.text and chunk.message_id != messages.open_id
        gap = messages.begin(chunk.message_id, chunk.text) if begins else ""
        if gap:
            self._put(Text(text=gap))  # so that the events add up to the result's text
        messages.pieces.append(chunk.text)
