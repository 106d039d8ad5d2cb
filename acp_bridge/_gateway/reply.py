"""Reading a reply's model, tokens and ending as its body streams past, in bounded memory."""

import json
from typing import Any

from acp_bridge._gateway.apis import WORTH_READING, Api, Share, Stated, stated_cost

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
        self.stop_reason: str | None = None
        self.shares: list[Share] = []
        """Empty until it has stated any tokens."""
        self._api = api
        self._counts: dict[str, Any] = {}
        self.failed = False
        self._is_json: bool | None = None  # told by the first byte: not every API labels a stream
        self._line = bytearray()
        self._data = bytearray()

    @property
    def cost(self) -> float | None:
        """What the API says that it charges."""
        return stated_cost(self._counts)

    def feed(self, chunk: bytes) -> None:
        if self._is_json is None and chunk.strip():
            self._is_json = chunk.lstrip()[:1] in b"{["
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
            self.failed |= self._api.is_failure(event)
            self._take(self._api.read(event))

    def _take(self, stated: Stated) -> None:
        self.model = stated.model or self.model
        if self.stop_reason != "refusal":  # A refusal in words goes on to an ordinary ending.
            self.stop_reason = stated.stop_reason or self.stop_reason
        if stated.service_tier:
            self._counts["service_tier"] = stated.service_tier
        if isinstance(stated.counts, dict):  # each count is a running total
            self._counts |= {name: n for name, n in stated.counts.items() if n is not None}
            shares = self._api.shares(self._counts)
            # A server that does not count may state zeros.
            self.shares = [share for share in shares if share.usage.total_tokens]


def _extend(buffer: bytearray, piece: bytes | bytearray) -> None:
    """What passes the limit is dropped, and what is left then fails to parse."""
    buffer += piece[: MAX_EVENT_BYTES - len(buffer)]
