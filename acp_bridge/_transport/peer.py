"""One end of a JSON-RPC 2.0 conversation over a pair of byte streams."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from anyio.abc import ByteReceiveStream
from pydantic_core import PydanticSerializationError, to_json

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import dig
from acp_bridge._transport.framing import Framer, Line, too_large
from acp_bridge._transport.writer import Writer

Tap = Callable[[str, bytes], None]
"""Is shown each line, after the word "sent" or "received"."""

_PARSE_ERROR, _INVALID_REQUEST = -32700, -32600
_SPARE_BYTES = 1024 * 1024  # for the small messages that wait behind one of the largest size


class Handler(Protocol):
    """The protocol on top. It is called in the wire's order, and only waits in `after_read`."""

    @property
    def decode(self) -> Callable[[bytes], Sequence[dict[str, Any]]]: ...
    def take(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Deal with the lines of a kind that has a faster way, and yield the others."""

    def on_request(self, request_id: Any, method: str, params: Any) -> None: ...
    def on_notification(self, method: str, params: Any) -> None: ...
    def on_noise(self, line: bytes) -> None: ...
    async def after_read(self, size: int) -> None:
        """Called once after each read; holds the next one back for as long as it waits."""


class Call:
    """A request of ours. Once `done`, `reply` is None only if the other end has gone."""

    def __init__(self) -> None:
        self.reply: dict[str, Any] | None = None
        self.done = False
        self._on_done: Callable[[], None] = lambda: None

    def on_done(self, callback: Callable[[], None]) -> None:
        """For a call that is not done yet. It runs before any message behind the reply."""
        self._on_done = callback

    def settle(self, reply: dict[str, Any] | None) -> None:
        self.reply, self.done = reply, True
        on_done, self._on_done = self._on_done, lambda: None  # it refers to us
        on_done()


class Peer:
    """Sending only queues, so it never waits and a cancelled caller cannot tear a message."""

    def __init__(
        self, handler: Handler, writer: Writer, message_bytes: int, tap: Tap | None
    ) -> None:
        self._writer = writer
        self._handler = handler
        self._limit = message_bytes
        self.tap = tap
        self._ids = itertools.count(1)
        self._calls: dict[int, Call] = {}
        self._gone = False

    @property
    def waiting(self) -> bool:
        """Whether a request of ours has yet to be answered."""
        return bool(self._calls)

    def request(self, method: str, params: Any, call: Call) -> None:
        request_id = next(self._ids)
        self._send({"id": request_id, "method": method, "params": params})
        if self._gone:
            call.settle(None)
        else:
            self._calls[request_id] = call

    def notify(self, method: str, params: Any) -> None:
        self._send({"method": method, "params": params})

    def respond(self, request_id: Any, result: Any) -> None:
        self._send({"id": request_id, "result": result})

    def refuse(self, request_id: Any, code: int, message: str) -> None:
        self._send({"id": request_id, "error": {"code": code, "message": message}})

    def abandon(self) -> None:
        """No reply can come any more."""
        self._gone = True
        while self._calls:
            self._calls.popitem()[1].settle(None)

    async def read(self, stream: ByteReceiveStream) -> None:
        """Runs until the other end closes its output."""
        framer = Framer(self._limit)
        async for data in stream:
            self._dispatch(framer.feed(data))
            if len(self._writer.backlog) > self._limit + _SPARE_BYTES:
                message = "It keeps asking, and does not read the answers. Record a wire trace."
                raise BridgeError("limit_exceeded", message, remedy="record_trace")
            await self._handler.after_read(len(data))
        self._dispatch(framer.finish())

    def _dispatch(self, lines: list[Line]) -> None:
        for line in self._handler.take(map(self._tapped, lines) if self.tap else lines):
            if line is None:
                raise too_large(self._limit)
            for message in self._handler.decode(line):
                # Their requests carry a method and their replies none, so ids never collide.
                method, request_id = message.get("method"), message.get("id")
                if method is None:
                    self._on_reply(request_id, message, line)
                elif request_id is None:
                    self._handler.on_notification(method, message.get("params"))
                elif type(request_id) in (str, int) or _is_finite(request_id):
                    self._handler.on_request(request_id, method, message.get("params"))
                else:
                    self.refuse(None, _INVALID_REQUEST, "An id is a string or a number")

    def _tapped(self, line: Line) -> Line:
        if self.tap and line is not None:
            self.tap("received", line)
        return line

    def _on_reply(self, request_id: Any, reply: dict[str, Any], line: bytes) -> None:
        if request_id is None and dig(reply, "error", "code") == _PARSE_ERROR:
            request_id = max(self._calls, default=None)  # it could not read even the id
        if type(request_id) in (int, float) and (call := self._calls.pop(request_id, None)):
            call.settle(reply)
        else:
            self._handler.on_noise(line)

    def _send(self, message: dict[str, Any]) -> None:
        line = _encode({"jsonrpc": "2.0", **message})
        if len(line) > self._limit:
            raise too_large(self._limit)
        if not (self._gone or self._writer.closing):
            if self.tap:
                self.tap("sent", line)
            self._writer.write(line + b"\n")


def _encode(message: dict[str, Any]) -> bytes:
    """In ASCII, since some line readers also split at Unicode's own line separators."""
    try:
        return to_json(message, ensure_ascii=True)
    except PydanticSerializationError:  # a lone surrogate, or deep nesting
        return json.dumps(message, separators=(",", ":")).encode()


def _is_finite(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value)
