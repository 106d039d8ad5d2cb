"""Listing a folder quickly: a stamp for each path, which differs once the path has changed."""

import os
import stat
import time
from collections.abc import Collection

from acp_bridge._checkpoints.git import ignored_under

UNSURE = 0
"""The stamp of a file so new that another write could leave its times as they are."""
_UNSURE_NANOSECONDS = 2 * 10**9
_CLOSED = 1  # The stamp of a directory that is not looked into.


class Scan:
    """What is in a folder now, apart from the `skipped` paths in it. It reads no file."""

    def __init__(self, root: bytes, largest: int, skipped: Collection[bytes]) -> None:
        self.stamps: dict[bytes, int] = {}
        self.ignored: set[bytes] = set()
        """The paths that are left out by rule, with all that is in them."""
        self.size = 0
        """The bytes of the files that a checkpoint would take."""
        self._root, self._largest, self._skipped = root, largest, skipped
        self._recent = time.time_ns() - _UNSURE_NANOSECONDS
        self._to_ignore = ignored_under(root)
        waiting = [b""]
        while waiting:
            waiting += self._list(waiting.pop())

    def _list(self, prefix: bytes) -> list[bytes]:
        """Note one directory's entries. Returns those to look into, each ending in a slash."""
        directory = os.path.join(self._root, prefix)
        try:
            entries = list(os.scandir(directory))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            if not prefix:
                raise
            self.stamps[prefix[:-1]] = _CLOSED
            self.ignored.add(prefix[:-1])
            return []
        if prefix and any(entry.name == b".git" for entry in entries):
            self._to_ignore |= {prefix + path for path in ignored_under(directory)}
        return [prefix + entry.name + b"/" for entry in entries if self._note(prefix, entry)]

    def _note(self, prefix: bytes, entry: os.DirEntry[bytes]) -> bool:
        """Whether it is a directory to look into."""
        path = prefix + entry.name
        if path in self._skipped:
            return False
        try:
            found = entry.stat(follow_symlinks=False)
        except (FileNotFoundError, PermissionError):
            return False
        is_ignored = path in self._to_ignore or entry.name.lower() == b".git"
        if is_ignored:
            self.ignored.add(path)
        if stat.S_ISDIR(found.st_mode):
            self.stamps[path] = _CLOSED if is_ignored else found.st_mode
            return not is_ignored
        if not is_ignored and found.st_size <= self._largest:
            self.size += found.st_size
            if found.st_ctime_ns > self._recent and found.st_mode & stat.S_IRUSR:
                self.stamps[path] = UNSURE
                return False
        facts = (found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino)
        self.stamps[path] = hash((*facts, is_ignored, self._largest))
        return False
