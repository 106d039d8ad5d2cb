"""The lines of one message differ only in their text. After the first, only that is parsed."""

from typing import Self

from pydantic import BaseModel
from pydantic_core import from_json

from acp_bridge.events import Text, Thought

_LONGEST_BYTES = 1024  # a longer line costs more to keep or to cut than a template saves

_set_fields = vars(BaseModel)["__dict__"].__set__
_set_stated = vars(BaseModel)["__pydantic_fields_set__"].__set__
_set_extra = vars(BaseModel)["__pydantic_extra__"].__set__
_set_private = vars(BaseModel)["__pydantic_private__"].__set__


class Template:
    """A line that has been parsed in full, with a gap where its text stood."""

    def __init__(self, before: bytes, after: bytes, chunk: Text | Thought) -> None:
        self._before, self._after, self._size = before, after, len(before) + len(after)
        self._kind, self._fields = type(chunk), vars(chunk).copy()
        self._stated = chunk.model_fields_set.copy()

    @classmethod
    def of(cls, line: bytes, chunk: Text | Thought) -> Self | None:
        """None if the line will not do, or has the text twice, so that its place is in doubt."""
        if chunk.meta is not None or chunk.model_extra:  # events would share a mutable value
            return None
        if len(line) > _LONGEST_BYTES or b"\\" in line:  # escaped text would not be found
            return None
        before, quoted, after = line.partition(b'"%b"' % chunk.text.encode())
        return cls(before, after, chunk) if line.rindex(quoted) == len(before) else None

    def fill(self, line: bytes) -> Text | Thought | None:
        """The line's event. None unless it is the same line with another string in the gap."""
        if (size := len(line)) > _LONGEST_BYTES:
            return None
        quoted = line.removeprefix(self._before).removesuffix(self._after)
        if size - len(quoted) != self._size:  # `startswith` and `endswith` are slower
            return None
        try:
            text = from_json(quoted)
        except ValueError:
            return None
        if type(text) is not str:
            return None
        # As `model_copy` does, in a fraction of its time.
        chunk, fields = object.__new__(self._kind), self._fields.copy()
        fields["text"] = text
        _set_fields(chunk, fields)
        _set_stated(chunk, self._stated.copy())
        _set_extra(chunk, {})
        _set_private(chunk, None)
        return chunk
