"""A turn's text, as separate messages. No I/O."""

from itertools import chain

_BLANK_LINE = "\n\n"
_NONE_OPEN = object()


class Messages:
    """While a chunk's message id is `open_id`, append it to `pieces`. Otherwise `begin` first."""

    def __init__(self) -> None:
        self.open_id: object = _NONE_OPEN
        self.pieces: list[str] = []
        self.size = 0
        """The characters taken in so far, apart from those in `pieces`."""
        self._joined: list[str] = []
        self._gap = ""
        self._stated_id: str | None = None
        self._closed: list[tuple[str, str]] = []
        """Each earlier message, after what parts it from the one before."""

    @property
    def text(self) -> str:
        return "".join(chain(*self._closed, [self._gap], self._joined, self.pieces))

    @property
    def is_open(self) -> bool:
        return self.open_id is not _NONE_OPEN

    @property
    def open_text(self) -> str:
        return "".join(self._joined + self.pieces)

    @property
    def answer(self) -> str:
        message = self.open_text
        if message.strip():
            return message
        for _, message in reversed(self._closed):
            if message.strip():
                return message
        return ""

    def begin(self, message_id: str | None, first_chunk: str) -> str:
        """Go on to a chunk with another id. Returns what is put in front of it.

        Only two ids that are both stated, and differ, show that a new message begins.
        """
        goes_on = self.is_open and (message_id is None or self._stated_id in (None, message_id))
        if not goes_on:
            self.close()
        self.open_id, self._stated_id = message_id, message_id or self._stated_id
        if goes_on:
            return ""
        if self._closed and not (self._closed[-1][1][-1].isspace() or first_chunk[0].isspace()):
            self._gap = _BLANK_LINE
        return self._gap

    def close(self) -> None:
        if not self.is_open and not self.pieces:
            return
        gap, message = self._take_open()
        if message:
            self._closed.append((gap, message))

    def discard(self) -> str:
        """Drop the open message. Returns what that takes off the end of `text`."""
        return "".join(self._take_open())

    def compact(self) -> None:
        if self.pieces:  # small strings cost several times their length
            self._joined.append("".join(self.pieces))
            self.size += len(self._joined[-1])
            self.pieces.clear()

    def _take_open(self) -> tuple[str, str]:
        self.compact()
        taken = self._gap, "".join(self._joined)
        self.open_id, self._gap, self._joined, self.pieces = _NONE_OPEN, "", [], []
        self._stated_id = None
        return taken
