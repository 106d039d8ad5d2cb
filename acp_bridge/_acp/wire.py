"""From a line to a message, whatever noise or damage it has."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import from_json

from acp_bridge._model.values import dig
from acp_bridge._transport.framing import salvage, with_valid_text

_BRACE = ord("{")


class Decoder:
    def __init__(self, nesting: int, on_noise: Callable[[bytes], None]) -> None:
        self._nesting = nesting
        self._on_noise = on_noise
        self._half = ""

    def decode(self, line: bytes) -> Sequence[dict[str, Any]]:
        """The messages in a line: as a rule, one."""
        if _BRACE not in line:  # a failed parse costs too much for a flood of short lines
            if line:
                self._on_noise(line)
            return ()
        try:
            message = from_json(line)
        except ValueError:
            message = None
        if type(message) is not dict:
            return self._repair(line)
        if "params" in message or "result" in message or b'"jsonrpc"' in line:
            return (message,)
        self._on_noise(line)  # a structured log, which may well have an `id` or a `method`
        return ()

    def _repair(self, line: bytes) -> list[dict[str, Any]]:
        messages, noise = salvage(line, self._nesting)
        if noise.strip():
            self._on_noise(noise.encode())
        for message in messages:
            self._join_halves(dig(message, "params", "update", "content"))
        return [with_valid_text(message) for message in messages]

    def _join_halves(self, content: Any) -> None:
        """JavaScript agents may cut a chunk between the two halves of an emoji."""
        if isinstance(text := dig(content, "text"), str) and text:
            if "\udc00" <= text[0] <= "\udfff":
                text = self._half + text
            self._half = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
            content["text"] = text.removesuffix(self._half)
