"""A copy of the provider's conversation in a session's streams: one for each file, and an index.

The index is written in one batch with the bytes that it counts, so it says what a whole copy is.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import anyio
from pydantic import Field, NonNegativeInt, ValidationError

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.values import Value
from acp_bridge._store.protocol import Append, Batch, Drop, Store, write_one

_INDEX = "files"
_FILE = "file/"
_CHUNK_BYTES = 1024 * 1024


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
    files: dict[str, Entry] = Field(default_factory=dict)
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


def entries_of(files: Mapping[str, bytes]) -> dict[str, Entry]:
    return {name: Entry().plus(data) for name, data in files.items()}


async def read_index(store: Store, session_id: str) -> Index | None:
    if not (chunks := await store.read(session_id, _INDEX)):
        return None
    try:
        return Index.model_validate_json(chunks[-1].data)
    except ValidationError:  # it then stands for a copy that is not whole
        return Index(conversation="", files={"": Entry(1)})


async def read_copy(store: Store, session_id: str, index: Index) -> Copy:
    files = {}
    for name, entry in index.files.items():
        chunks = await store.read(session_id, _FILE + name, size=entry.size) if entry.size else []
        files[name] = b"".join(chunk.data for chunk in chunks)[: entry.size]
    return Copy(index, files)


def appending(name: str, data: bytes, at: int) -> list[Append | Drop]:
    """The changes that add to a file of this length. With 0, it is written anew."""
    parts = {n: data[n : n + _CHUNK_BYTES] for n in range(0, len(data), _CHUNK_BYTES)}
    appends = [Append(_FILE + name, part, len(part), at + n) for n, part in parts.items()]
    return [*appends] if at else [*dropping([name]), *appends]


def dropping(names: Iterable[str]) -> list[Append | Drop]:
    return [Drop(_FILE + name) for name in names]


def indexing(index: Index | None) -> Append | Drop:
    return Append(_INDEX, index.model_dump_json().encode(), keep=0) if index else Drop(_INDEX)


async def add_copy(store: Store, session_id: str, copy: Copy) -> None:
    """To a session that has just been created, so a cancel does not stop it."""
    files = [change for name, data in copy.files.items() for change in appending(name, data, 0)]
    try:
        with anyio.CancelScope(shield=True):
            await write_one(store, Batch(session_id, [*files, indexing(copy.index)], None))
    except BridgeError as error:
        message = (
            f"The session was saved without its conversation. {error.message} "
            "Import it again, with replace=True."
        )
        raise BridgeError(
            error.kind, message, retryable=error.retryable, remedy="replace_session"
        ) from error
