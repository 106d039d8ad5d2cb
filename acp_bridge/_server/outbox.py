"""Messages on their way to the client: one write for whatever has gathered."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from acp_bridge._server.wire import encode, encode_event
from acp_bridge._session.queue import Signal
from acp_bridge.events import Event

Write = Callable[[bytes], Awaitable[object]]

_EVENT_BYTES = 256 * 1024


class Outbox:
    """Sending only queues, so that a client that does not read can still be heard."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0
        self._holds_back = True
        self._closed = False
        self._filled = Signal()
        self._drained = Signal()

    def send(self, message: Any) -> None:
        self._put(encode(message) + b"\n")

    def notify(self, method: str, params: Any) -> None:
        self.send({"jsonrpc": "2.0", "method": method, "params": params})

    async def forward(self, events: AsyncIterator[Event], session_id: str, request_id: Any) -> None:
        """Pass events on, no faster than the client reads. Leaving them unread slows the source."""
        head = (
            b'{"jsonrpc":"2.0","method":"event","params":{"session_id":%b,"request_id":%b,"event":'
            % (encode(session_id), encode(request_id))
        )
        async for event in events:
            self._put(b"%b%b}}\n" % (head, encode_event(event)))
            if self._size > _EVENT_BYTES:
                await self.room()

    async def room(self, limit: int = _EVENT_BYTES) -> None:
        """Wait until no more than `limit` bytes are queued."""
        while self._size > limit and self._holds_back:
            await self._drained.wait()

    def stop_holding_back(self) -> None:
        self._holds_back = False
        self._drained.wake()

    def close(self) -> None:
        self._closed = True
        self._filled.wake()

    async def run(self, write: Write) -> None:
        """Write until closed and empty."""
        while self._pieces or not self._closed:
            if not self._pieces:
                await self._filled.wait()
                continue
            data, self._pieces, self._size = b"".join(self._pieces), [], 0
            self._drained.wake()
            await write(data)

    def _put(self, line: bytes) -> None:
        if not self._pieces:
            self._filled.wake()
        self._pieces.append(line)
        self._size += len(line)
