"""Reading a reply's model and tokens as its body streams past, in bounded memory."""

import json
from typing import Any

from acp_bridge._gateway.apis import WORTH_READING, Api
from acp_bridge._model.usage import Usage

MAX_EVENT_BYTES = 16 * 2**20
"""A larger event, or reply that does not stream, is forwarded unread."""


def parsed(data: bytes | bytearray) -> Any:
    """None for what is not JSON, which the gateway must still be able to forward."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


class Reply:
    """Owns what one reply has stated so far. The body is server-sent events, or one JSON value."""

    def __init__(self, api: Api) -> None:
        self.model: str | None = None
        self._api = api
        self._counts: dict[str, Any] = {}
        self.failed = False
        self._is_json: bool | None = None  # told by the first byte: not every API labels a stream
        self._line = bytearray()
        self._data = bytearray()

    @property
    def usage(self) -> Usage:
        return self._api.usage(self._counts)

    @property
    def is_uncounted(self) -> bool:
        """Whether it states no tokens, and no error that would explain that."""
        return not self.failed and self.usage.total_tokens is None

    def feed(self, chunk: bytes) -> None:
        if self._is_json is None and (start := chunk.lstrip()[:1]):
            self._is_json = start in b"{["
        if self._is_json:
            _extend(self._data, chunk)
            return
        *ended, rest = chunk.split(b"\n")
        for piece in ended:
            _extend(self._line, piece)
            self._end_line()
        _extend(self._line, rest)

    def finish(self) -> None:
        self._end_line()
        self._end_event()

    def _end_line(self) -> None:
        if self._line.startswith(b"data:"):
            _extend(self._data, self._line[5:])
        elif not self._line.strip():
            self._end_event()
        self._line.clear()

    def _end_event(self) -> None:
        value = parsed(self._data) if WORTH_READING.search(self._data) else []
        self._data.clear()
        for event in value if isinstance(value, list) else [value]:
            model, counts = self._api.read(event)
            self.model = model or self.model
            self.failed |= self._api.is_failure(event)
            if isinstance(counts, dict):  # each count is a running total
                self._counts |= {name: n for name, n in counts.items() if n is not None}


def _extend(buffer: bytearray, piece: bytes | bytearray) -> None:
    """What passes the limit is dropped, and what is left then fails to parse."""
    buffer += piece[: MAX_EVENT_BYTES - len(buffer)]
