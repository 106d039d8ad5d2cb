"""Messages on their way to the client: one write for whatever has gathered."""

from collections.abc import Awaitable, Callable
from typing import Any

from acp_bridge._runner.output import Sink
from acp_bridge._util.json import encode, encode_event
from acp_bridge._util.waiting import Signal
from acp_bridge.events import Event

Write = Callable[[bytes], Awaitable[object]]

_EVENT_BYTES = 256 * 1024
_EVENT_BYTES_AFTER_CANCEL = 4 * 1024 * 1024


class Outbox:
    """Sending only queues, so that a client that does not read can still be heard."""

    def __init__(self) -> None:
        self.size = 0
        """The bytes that wait to be written."""
        self.drained = Signal()
        self._pieces: list[bytes] = []
        self._holds_back = True
        self._closed = False
        self._filled = Signal()

    def send(self, message: Any) -> None:
        self.put(encode(message) + b"\n")

    def notify(self, method: str, params: Any) -> None:
        self.send({"jsonrpc": "2.0", "method": method, "params": params})

    def put(self, line: bytes) -> None:
        if not self._pieces:
            self._filled.wake()
        self._pieces.append(line)
        self.size += len(line)

    def is_full(self, limit: int = _EVENT_BYTES) -> bool:
        return self.size > limit and self._holds_back

    async def room(self, limit: int = _EVENT_BYTES) -> None:
        """Wait until no more than `limit` bytes are queued."""
        while self.is_full(limit):
            await self.drained.wait()

    def stop_holding_back(self) -> None:
        self._holds_back = False
        self.drained.wake()

    def close(self) -> None:
        self._closed = True
        self._filled.wake()

    async def run(self, write: Write) -> None:
        """Write until closed and empty."""
        while self._pieces or not self._closed:
            if not self._pieces:
                await self._filled.wait()
                continue
            data, self._pieces, self.size = b"".join(self._pieces), [], 0
            self.drained.wake()
            await write(data)


class EventSink(Sink):
    """Writes events as notifications, and holds their source back while the client is behind."""

    def __init__(self, outbox: Outbox, session_id: str, request_id: Any) -> None:
        self._outbox = outbox
        self._holds_back = True
        self._head = (
            b'{"jsonrpc":"2.0","method":"event","params":{"session_id":%b,"request_id":%b,"event":'
            % (encode(session_id), encode(request_id))
        )
        self.put = self._put

    def hand_over(self, size: int) -> bool:
        return self._holds_back and self._outbox.is_full()

    async def wait_for_reader(self) -> None:
        while self.hand_over(0):
            await self._outbox.drained.wait()

    def stop_holding_back(self) -> None:
        self._holds_back = False
        self._outbox.drained.wake()

    def _put(self, event: Event) -> None:
        # An event that is dropped after a cancel is still in the result.
        if self._holds_back or self._outbox.size < _EVENT_BYTES_AFTER_CANCEL:
            self._outbox.put(b"%b%b}}\n" % (self._head, encode_event(event)))
