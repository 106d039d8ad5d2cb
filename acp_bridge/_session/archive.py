"""A whole session as one ZIP file: `snapshot.json`, `contents.json` and the provider's `files/`.

An archive is only ever read into memory. Its names reach a disk by way of `ConversationFiles`.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, NamedTuple

from pydantic import FailFast, Field, NonNegativeInt, ValidationError

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.snapshot import Snapshot, read_record
from acp_bridge._model.types import Launch, Message
from acp_bridge._model.usage import Usage
from acp_bridge._model.values import MOST_JSON_VALUES, Value, explain, has_more_values
from acp_bridge._providers.bases import profile_of
from acp_bridge._session.history import past_turn
from acp_bridge._store.files import Copy, Index, entries_of
from acp_bridge._store.rows import HistoryRow, Transcript

_SNAPSHOT = "snapshot.json"
_SNAPSHOT_BYTES = 1024 * 1024
_CONTENTS = "contents.json"
_FILES = "files/"
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]  # PostgreSQL's text cannot hold NUL.


class Archive(NamedTuple):
    snapshot: Snapshot
    transcript: Transcript
    copy: Copy | None
    usage: Usage
    turns: Sequence[HistoryRow]

    def copy_for(self, provider: Provider) -> Copy | None:
        """The conversation under a new id, so that it shares no file with the exported one.

        Refuses a file that is no part of a conversation of this provider's.
        """
        kind = profile_of(provider).files
        if not (kind and self.copy and self.copy.files):
            return None
        files = kind(Launch((), {}, self.snapshot.cwd), self.copy.index.conversation)
        for name in self.copy.files:
            if not files.allows(name):
                raise _damaged(f"{quote(name)} is no file of this {provider.name} conversation.")
        conversation, renamed = files.renamed(self.copy.files)
        fields = {"conversation": conversation, "files": entries_of(renamed)}
        return Copy(self.copy.index.model_copy(update=fields), renamed)


class _Turn(Value):
    """A `HistoryRow`. Its JSON stays text, so that it counts as one value."""

    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    first_message: NonNegativeInt
    end_message: NonNegativeInt
    entry: bytes | None
    point: _Text | None
    end_point: _Text | None


class _Contents(Value):
    transcript: Annotated[list[Message], FailFast()]
    transcript_is_whole: bool
    conversation: Index | None
    usage: Usage = Field(default_factory=Usage)
    history: Annotated[tuple[_Turn, ...], FailFast()] = ()


def pack(archive: Archive, limit: int) -> bytes:
    snapshot, (messages, whole), copy, usage, turns = archive
    contents = _Contents(
        transcript=messages,
        transcript_is_whole=whole,
        conversation=copy.index.model_copy(update={"place": ""}) if copy else None,
        usage=usage,
        history=tuple(_Turn(**row._asdict()) for row in turns),
    )
    members = {
        name: json.dumps(value.model_dump(mode="json")).encode()
        for name, value in ((_SNAPSHOT, snapshot), (_CONTENTS, contents))
    }
    members |= {_FILES + name: data for name, data in copy.files.items()} if copy else {}
    _check_size(sum(map(len, members.values())), limit)
    _check_values(members[_CONTENTS])
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in members.items():
            file.writestr(name, data)
    return packed.getvalue()


def snapshot_in(data: bytes) -> Snapshot:
    """The record alone, which is quick to read."""
    with _opened(data) as file:
        if _SNAPSHOT not in file.namelist():
            raise _damaged(f"It has no {_SNAPSHOT}.")
        return read_record(_read(file, _SNAPSHOT, _SNAPSHOT_BYTES), "The archive's record")


def unpack(data: bytes, limit: int) -> Archive:
    snapshot = snapshot_in(data)
    with _opened(data) as file:
        sizes = {member.filename: member.file_size for member in file.infolist()}
        _check_size(max(len(data), sum(sizes.values())), limit)
        wanted = (name for name in sizes if name != _SNAPSHOT and not name.endswith("/"))
        members = {name: _read(file, name, sizes[name]) for name in wanted}
    if _CONTENTS not in members:
        raise _damaged(f"It has no {_CONTENTS}.")
    _check_values(members[_CONTENTS])
    try:
        # Left to itself `json` would also read UTF-16, in which the count of values is wrong.
        text = members.pop(_CONTENTS).decode("utf-8-sig")
        contents = _Contents.model_validate(json.loads(text))
    except ValidationError as error:
        raise _damaged(explain(error, _Contents)) from None
    except (ValueError, RecursionError):
        raise _damaged(f"Its {_CONTENTS} is not JSON.") from None
    index, copy = contents.conversation, None
    expected = {_FILES + name: name for name in index.files} if index else {}
    if name := min(members.keys() ^ expected.keys(), default=None):
        raise _damaged(f"{quote(name)} is {'no part of it' if name in members else 'missing'}.")
    if index:
        files = {name: members[member] for member, name in expected.items()}
        copy = Copy(index.model_copy(update={"place": ""}), files)
        if not copy.is_whole or index.conversation != snapshot.provider_session_id:
            raise _damaged("The conversation's files are not the ones that were exported.")
    transcript = Transcript(contents.transcript, contents.transcript_is_whole)
    return Archive(snapshot, transcript, copy, contents.usage, _checked_turns(contents))


def _checked_turns(contents: _Contents) -> list[HistoryRow]:
    rows = [HistoryRow(**dict(turn)) for turn in contents.history]
    bounds = [bound for row in rows for bound in (row.first_message, row.end_message)]
    bounds.append(len(contents.transcript))
    if bounds != sorted(bounds) or len({row.id for row in rows}) < len(rows):
        raise _damaged("Its history does not fit its transcript.")
    for row in rows:
        _check_values(row.entry or b"")
        try:
            past_turn(row)
        except BridgeError:
            raise _damaged(f"Turn {quote(row.id)} of its history cannot be read.") from None
    return rows


@contextmanager
def _opened(data: bytes) -> Iterator[zipfile.ZipFile]:
    if not isinstance(data, bytes | bytearray | memoryview):
        message = "An archive is the bytes that export() gave. For a file, use Path.read_bytes()."
        raise BridgeError("invalid_argument", message)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as file:
            yield file
    except (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError):
        raise _damaged("It is not a whole ZIP file: was it cut short, or saved as text?") from None


def _read(file: zipfile.ZipFile, name: str, size: int) -> bytes:
    """Only these methods, and only in a read with a size, unpack no more than is asked for."""
    if file.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise _damaged("It was compressed again, by a method other than deflate.")
    with file.open(name) as member:
        return member.read(size)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The archive holds more than {limit:,} bytes. Raise Limits.conversation_bytes."
        raise BridgeError("limit_exceeded", message, remedy="raise_limit")


def _check_values(contents: bytes) -> None:
    if has_more_values(contents, MOST_JSON_VALUES):
        message = (
            f"The archive's {_CONTENTS} has more than {MOST_JSON_VALUES:,} JSON values. "
            "Move a session with so long a transcript as a snapshot."
        )
        raise BridgeError("limit_exceeded", message)


def _damaged(problem: str) -> BridgeError:
    message = f"The archive is damaged. {problem} Export the session again."
    return BridgeError("record_damaged", message)
