"""Bytes to lines, and lines to JSON."""

import json
import re
from io import BytesIO
from itertools import repeat
from typing import Any

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import valid_text

_OBJECT_START = re.compile(r'\{\s*"')
_FALSE_STARTS = 20  # each may cost a pass over the line
_parse = json.JSONDecoder(strict=False).raw_decode

Line = bytes | None
"""None stands for one that was over the limit, and was dropped."""


class Framer:
    """Splits a byte stream into lines, in linear time however it is cut."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pieces: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[Line]:
        """The lines that `data` ends."""
        # `split` looks at each byte, and takes twice as long as this.
        ended = list(map(bytes.removesuffix, BytesIO(data), repeat(b"\n")))
        rest = ended.pop() if ended and not data.endswith(b"\n") else b""
        if not (rest or self._size) and len(data) <= self._limit:  # as most reads are
            return [*ended]
        lines: list[Line] = []
        if ended:
            self._hold(ended[0], lines)
            if self._size <= self._limit:
                lines.append(b"".join(self._pieces))
            self._pieces, self._size = [], 0
            if len(data) <= self._limit:
                lines += ended[1:]
            else:
                lines += [line if len(line) <= self._limit else None for line in ended[1:]]
        self._hold(rest, lines)
        return lines

    def finish(self) -> list[Line]:
        """The last line, if the stream ended without a line break."""
        return self.feed(b"\n") if self._size else []

    def _hold(self, piece: bytes, lines: list[Line]) -> None:
        if not piece or self._size > self._limit:
            return
        self._size += len(piece)
        self._pieces.append(piece)
        if self._size > self._limit:
            self._pieces = []
            lines.append(None)  # at once: the end of the line may never come


def salvage(line: bytes, nesting: int) -> tuple[list[dict[str, Any]], str]:
    """The messages in a line that strict parsing refused, and the noise between them.

    Copes with invalid UTF-8, lone surrogates, deep nesting, a missing line break, and log text
    or terminal escapes on either side of a message.
    """
    text = line.decode(errors="replace")
    messages, noise = [], []
    taken = position = false_starts = 0
    if '"jsonrpc"' not in text:
        return [], text
    while false_starts < _FALSE_STARTS and (found := _OBJECT_START.search(text, position)):
        try:
            message, position = _parse(text, found.start())
        except ValueError as error:  # a message that was cut short may run into the next
            broke_at = getattr(error, "pos", len(text))
            position = max(found.start() + 1, text.rfind("{", 0, broke_at + 1))
            false_starts += 1
            continue
        except RecursionError:
            raise _too_deep(nesting) from None
        if "jsonrpc" in message:
            if depth(message) > nesting:
                raise _too_deep(nesting)
            messages.append(message)
            noise.append(text[taken : found.start()])
            taken = position
    return messages, "".join([*noise, text[taken:]])


def depth(value: Any) -> int:
    """How many levels of arrays and objects a value has."""
    levels, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        levels += 1
        level = [
            child for item in level for child in (item.values() if isinstance(item, dict) else item)
        ]
    return levels


def with_valid_text(message: dict[str, Any]) -> dict[str, Any]:
    """The same message with its lone surrogates replaced."""
    repaired: dict[str, Any] = json.loads(valid_text(json.dumps(message, ensure_ascii=False)))
    return repaired


def _too_deep(nesting: int) -> BridgeError:
    return BridgeError(
        "limit_exceeded",
        f"A message is nested more than {nesting} levels deep. Raise Limits.nesting to accept it.",
        remedy="raise_limit",
    )


def too_large(limit: int) -> BridgeError:
    return BridgeError(
        "limit_exceeded",
        f"A message is larger than {limit:,} bytes. Raise Limits.message_bytes to allow it.",
        remedy="raise_limit",
    )
