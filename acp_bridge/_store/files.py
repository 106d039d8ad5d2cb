"""A copy of the files in which a provider keeps its conversation.

An index is saved in one transaction with the bytes that it counts, so it says what a whole copy is.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self

from pydantic import FailFast, Field, NonNegativeInt

from acp_bridge._model.values import Value


class Entry(NamedTuple):
    size: NonNegativeInt = 0
    crc: int = 0

    def plus(self, data: bytes) -> Self:
        return type(self)(self.size + len(data), zlib.crc32(data, self.crc))


class Index(Value):
    conversation: str
    """The provider's id for it."""
    place: str = ""
    """A digest of the machine and home that last had it. Empty if it came in an archive."""
    files: Annotated[dict[str, Entry], FailFast()] = Field(default_factory=dict)
    """Empty if the bridge does not know this agent's files."""
    messages: NonNegativeInt = 0
    """The length of the transcript when they were saved."""
    ended: bool = False
    """Whether their process had ended, and so had written all that it would."""


@dataclass(frozen=True)
class Copy:
    index: Index
    files: Mapping[str, bytes]

    @property
    def is_whole(self) -> bool:
        return self.index.files == entries_of(self.files)


class Part(NamedTuple):
    start: int
    """Where in its file it begins. With 0, it takes the place of all that the file had."""
    data: bytes


@dataclass(frozen=True)
class FileChanges:
    index: Index | None
    """None if no copy is left. If it names no file, all are removed."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    """By the name of their file. An empty part at 0 removes the file."""


def entries_of(files: Mapping[str, bytes]) -> dict[str, Entry]:
    return {name: Entry().plus(data) for name, data in files.items()}
