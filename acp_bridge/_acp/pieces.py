"""A command's output that comes in pieces under `_meta`, as Zed's extension of ACP has it."""

from typing import Any

from acp_bridge._model.values import dig

_KEYS = ("terminal_output", "terminal_output_delta")
_MOST_REPEATS = 4


def take_piece(update: dict[str, Any]) -> str | None:
    """Remove the piece from an update. A secret could not be masked in pieces of it."""
    meta = update["_meta"]
    for key in _KEYS:
        piece = dig(meta, key, "data")
        if isinstance(piece, str):
            rest = {name: value for name, value in meta.items() if name != key}
            if rest:
                update["_meta"] = rest
            else:
                del update["_meta"]
            return piece
    return None


class Pieces:
    """One command's output so far.

    Each event has the whole of it, so an event for every piece would cost the square of its
    length, in time and in the session's log. Events therefore get rarer as the output grows.
    """

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._pieces: list[str] = []
        self._length = 0
        self._unshown_bytes = 0

    def add(self, piece: str, size: int) -> None:
        """`size` is that of the update that brought it."""
        if self._length <= self._limit:  # Between turns no other limit holds.
            self._pieces.append(piece)
            self._length += len(piece)
        self._unshown_bytes += size

    def whole(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def lines_to_show(self) -> str | None:
        """None until an event is due. The unfinished line is left out: it may end in half a key."""
        if self._unshown_bytes * _MOST_REPEATS < self._length:
            return None
        self._unshown_bytes = 0
        text = self.whole()
        return text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
