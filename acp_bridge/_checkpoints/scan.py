"""Listing a folder quickly: a stamp for each path, which differs once the path has changed."""

import os
import stat
import time
from collections.abc import Collection

from acp_bridge._checkpoints.folder import inode_of
from acp_bridge._checkpoints.git import ignored_under

UNSURE = 0
"""The stamp of a file so new that another write could leave its times as they are."""
_UNSURE_NANOSECONDS = 2 * 10**9
_CLOSED = 1  # The stamp of a directory that is not looked into.
_OF_A_REPOSITORY = {b"HEAD", b"objects", b"refs"}


class Scan:
    """What is in a folder now, apart from the `skipped` paths in it. It reads no file."""

    def __init__(self, root: bytes, largest: int, skipped: Collection[bytes]) -> None:
        self.stamps: dict[bytes, int] = {}
        self.ignored: set[bytes] = set()
        """The paths that are left out by rule, with all that is in them."""
        self.inodes: dict[bytes, int] = {}
        self.size = 0
        """The bytes of the files that a checkpoint would take."""
        self._root, self._largest, self._skipped = root, largest, skipped
        self.began = time.time()
        self._recent = time.time_ns() - _UNSURE_NANOSECONDS
        if not os.path.lexists(root):  # A turn has removed it.
            return
        self._to_ignore = ignored_under(root)
        waiting = self._list(b"")
        while waiting:
            path = waiting.pop()
            try:
                waiting += self._list(path + b"/")
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                self._close(path)

    def _list(self, prefix: bytes) -> list[bytes]:
        """Note one directory's entries. Returns those to look into."""
        directory = os.path.join(self._root, prefix)
        entries = {entry.name: entry for entry in os.scandir(directory)}
        if prefix and entries.keys() >= _OF_A_REPOSITORY:  # It need not be named `.git`.
            self._close(prefix[:-1])
            return []
        if prefix and b".git" in entries:
            self._to_ignore |= {prefix + path for path in ignored_under(directory)}
        return [
            prefix + name for name, entry in entries.items() if self._note(prefix + name, entry)
        ]

    def _close(self, path: bytes) -> None:
        self.stamps[path] = _CLOSED
        self.ignored.add(path)

    def _note(self, path: bytes, entry: os.DirEntry[bytes]) -> bool:
        """Whether it is a directory to look into."""
        if path in self._skipped:
            return False
        try:
            found = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            return False
        is_ignored = path in self._to_ignore or entry.name.lower() == b".git"
        if is_ignored:
            self.ignored.add(path)
        if stat.S_ISDIR(found.st_mode):
            self.stamps[path] = _CLOSED if is_ignored else found.st_mode
            return not is_ignored
        self.inodes[path] = inode_of(found)
        if not is_ignored and found.st_size <= self._largest:
            self.size += found.st_size
            if found.st_ctime_ns > self._recent and found.st_mode & stat.S_IRUSR:
                self.stamps[path] = UNSURE
                return False
        facts = (found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino)
        self.stamps[path] = hash((*facts, is_ignored, self._largest))
        return False
