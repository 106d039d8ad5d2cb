"""The files in which a provider keeps a conversation, and laying a copy of them into a home."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from acp_bridge._model.types import Launch
from acp_bridge._providers.folders import replace_file
from acp_bridge._providers.homes import SET_ASIDE, checked, is_behind_link, remove, set_aside
from acp_bridge._util.secrets import masked_like

# A UUID. Another word could name a folder that is not a conversation's, such as `memory`.
_ID = re.compile(r"[0-9a-fA-F-]{36}")
# One name, on Windows too. It cannot be `..`, since it does not end in a dot.
_PART = re.compile(r"[^/\\:\x00-\x1f]{0,199}[^/\\:\x00-\x20.]")
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# An id as a whole JSON string. One amid other text stays, since a model's thoughts are signed.
_QUOTED_UUID = re.compile(rf'(?<="){_UUID}(?=\\*")'.encode())


class Found(NamedTuple):
    path: Path
    end: int | None = None
    """Where the conversation's part of the file ends, if the rest is another's."""


class ConversationFiles(ABC):
    """One conversation in one home. Its methods do I/O, so they run in a thread.

    A file's name is its path from `directory`, and so is the same on every machine.
    """

    def __init__(self, launch: Launch, conversation_id: str) -> None:
        self.launch, self.id = launch, conversation_id
        self._log: Path | None = None

    @property
    @abstractmethod
    def root(self) -> Path:
        """Where this home keeps all its conversations."""

    @abstractmethod
    def pattern(self) -> str:
        """Matches the names that may belong to the conversation: no settings, and no login."""

    @abstractmethod
    def search(self, since: float) -> Mapping[str, Found]:
        """Its files, wherever in the home. Side files last written before `since` may be missed."""

    def directory(self) -> Path:
        """Where the provider looks for the conversation, from the launch's working directory."""
        return self.root

    def allows(self, name: str) -> bool:
        is_plain = all(map(_PART.fullmatch, name.split("/"))) and not name.endswith(SET_ASIDE)
        return bool(is_plain and is_id(self.id) and re.fullmatch(self.pattern(), name))

    def find(self, since: float = 0) -> dict[str, Found]:
        found = self.search(since) if is_id(self.id) else {}
        return {name: file for name, file in found.items() if self.allows(name)}

    def log_among(self, names: Iterable[str]) -> str | None:
        """The file to which the conversation's own turns are added."""
        return min(filter(is_log, names), key=len, default=None)

    def begins_turn(self, line: bytes) -> bool:
        """False for a line that the agent may write late, after the next prompt is on its way."""
        return True

    def cited_as(self, name: str) -> str | None:
        """The word by which the turn that made a side file refers to it. None keeps the file."""
        return None

    def mark(self) -> str | None:
        """Where the conversation now ends. A mark also holds in each copy that has its place."""
        if not (self._log and self._log.exists()):
            found = self.find()
            name = self.log_among(found)
            self._log = found[name].path if name else None
        return str(self._log.stat().st_size) if self._log else None

    def cut(self, copy: Mapping[str, bytes], mark: str) -> dict[str, bytes] | None:
        """Without the turns that began after the mark. None if it has no such place. No I/O."""
        name = self.log_among(copy)
        if not (name and re.fullmatch(r"[0-9]{1,18}", mark) and 0 < int(mark) <= len(copy[name])):
            return None
        log = io.BytesIO(copy[name])
        log.seek(int(mark) - 1)
        log.readline()  # The mark may have been taken in the middle of a write.
        end = log.tell()
        for line in log:
            if self.begins_turn(line):
                break
            end += len(line)
        return self._without_uncited({**copy, name: copy[name][:end]})

    def _without_uncited(self, copy: Mapping[str, bytes]) -> dict[str, bytes]:
        words = {name: word.encode() for name in copy if (word := self.cited_as(name))}
        kept = [name for name in copy if name not in words]
        for citing in kept:  # It grows, since a sub-agent has side files of its own.
            for name in [name for name, word in words.items() if word in copy[citing]]:
                kept.append(name)
                del words[name]
        return {name: copy[name] for name in kept}

    def duplicate(self, mark: str | None) -> str | None:
        """The id of a new conversation in this home, with this one's turns up to the mark.

        None if that much of it is not here. Its own files are only read. The new one's running cost
        must begin at nothing.
        """
        whole = {name: read_file(name, file) for name, file in self.find().items()}
        copy = whole if mark is None else self.cut(whole, mark)
        if not (copy and self.log_among(copy)):
            return None
        new_id, renamed = self.renamed(self.as_duplicate(copy))
        new = type(self)(self.launch, new_id)
        try:
            new.lay(renamed)
        except OSError:
            for name in filter(new.allows, renamed):  # Nobody would know of a part that is left.
                remove(new.root, new.directory() / name)
            raise
        return new_id

    def as_duplicate(self, copy: Mapping[str, bytes]) -> Mapping[str, bytes]:
        """With what a duplicate must have otherwise. Each line of a log keeps its length."""
        return copy

    def follow_move(self) -> None:
        """Before a resume: bring it to where the agent looks from the launch's directory.

        It is moved and not copied, so that a move back cannot find an older part of it.
        """
        found = self.find()
        log = self.log_among(found)
        for name in sorted(found, key=lambda name: name == log):  # The log finds the others.
            path = self.directory() / name
            if not path.exists():
                checked(self.root, path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                found[name].path.rename(path)

    def drop_grants(self) -> None:
        """Before a resume: remove the standing grants that the agent would take from its log.

        The policy may have changed since. If it has not, the bridge gives them again itself.
        """
        return

    @abstractmethod
    def erase(self) -> None:
        """Delete all its text that is in this home, and nothing that another conversation has."""

    def remove_named(self, top: Path, *patterns: str) -> None:
        """Delete what the globs match. Each has the conversation's id in place of `{}`."""
        for pattern in patterns if is_id(self.id) else ():
            for path in list(top.glob(pattern.format(self.id))):
                remove(top, path)

    def renamed(self, copy: Mapping[str, bytes]) -> tuple[str, dict[str, bytes]]:
        """The same history under a new id, in files that no other conversation has. No I/O."""
        new_ids = self.new_ids(copy)

        def replace(found: re.Match[bytes]) -> bytes:
            old = found[0].decode()
            return new_ids.get(old, old).encode()

        files = {
            self.new_name(name, new_ids): _QUOTED_UUID.sub(replace, data)
            for name, data in copy.items()
        }
        return new_ids[self.id], files

    def new_ids(self, copy: Mapping[str, bytes]) -> dict[str, str]:
        return {old: self.new_id(old) for old in {self.id, *re.findall(_UUID, " ".join(copy))}}

    def new_id(self, old: str) -> str:
        """It keeps the start, which in some UUIDs is a time by which they are sorted."""
        return old[:-12] + os.urandom(6).hex()

    def new_name(self, name: str, new_ids: Mapping[str, str]) -> str:
        return re.sub(_UUID, lambda found: new_ids[found[0]], name)

    def lay(self, copy: Mapping[str, bytes]) -> tuple[dict[str, bytes], bool]:
        """Make each file here begin with its copy, and lose no line of a log that is here.

        Returns the copy as it reads here, where its keys may be in clear, and whether some file
        here goes on beyond it.
        """
        found, directory, laid, is_ahead = self.find(), self.directory(), {}, False
        for name, theirs in copy.items():
            path = directory / name
            if not self.allows(name) or is_behind_link(directory, directory / name):
                raise PermissionError(f"{path} is a link, or no place for a conversation's file")
            source = path if path.exists() or name not in found else found[name].path
            ours = source.read_bytes() if source.exists() else b""
            if masked_like(ours, theirs)[: len(theirs)] != theirs[: len(ours)]:
                if source == path and is_log(name):
                    set_aside(path)
                ours = b""
            if len(ours) < len(theirs) or not path.exists():
                ours += theirs[len(ours) :]
                replace_file(path, ours)
            laid[name] = ours[: len(theirs)]
            is_ahead |= len(ours) > len(theirs)
        return laid, is_ahead


def files_in(directory: Path, paths: Iterable[Path]) -> dict[str, Found]:
    """Those of the paths that are plain files. A link could lead to any of the user's."""
    named = {path.relative_to(directory).as_posix(): path for path in paths if path.is_file()}
    return {
        name: Found(path)
        for name, path in named.items()
        if not is_behind_link(directory, directory / name)
    }


def is_id(word: str) -> bool:
    return bool(_ID.fullmatch(word))


def is_log(name: str) -> bool:
    return name.endswith(".jsonl")


def read_file(name: str, file: Found) -> bytes:
    """Without the half line that a log may end in, which could hold half a key."""
    with file.path.open("rb") as opened:
        data = opened.read(file.end)
    return data[: data.rfind(b"\n") + 1] if is_log(name) else data


def newest(paths: Iterable[Path]) -> Path | None:
    return max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)
