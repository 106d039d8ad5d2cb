"""Listing a folder quickly: a stamp for each path, which differs once the path has changed."""

import os
import stat
import time
from collections.abc import Collection

from acp_bridge._checkpoints.git import ignored_under

UNSURE = 0
"""The stamp of a file so new that another write could leave its times as they are."""
_UNSURE_NANOSECONDS = 2 * 10**9
_OF_A_REPOSITORY = {b"HEAD", b"objects", b"refs"}


class Scan:
    """What is in a folder now, apart from the `skipped` paths in it. It reads no file."""

    def __init__(self, root: bytes, largest: int, skipped: Collection[bytes]) -> None:
        self.stamps: dict[bytes, int] = {}
        self.ignored: set[bytes] = set()
        """The paths that are left out by rule, with all that is in them."""
        self.closed: set[bytes] = set()
        """Those of them that are directories."""
        self.size = 0
        """The bytes of the files that a checkpoint would take."""
        self._root, self._largest, self._skipped = root, largest, skipped
        self.began = time.time_ns()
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

    def _close(self, path: bytes, stamp: int = 1) -> None:
        self.stamps[path] = stamp
        self.ignored.add(path)
        self.closed.add(path)

    def _note(self, path: bytes, entry: os.DirEntry[bytes]) -> bool:
        """Whether it is a directory to look into."""
        if path in self._skipped:
            return False
        try:
            found = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            return False
        is_git, is_ignored = entry.name.lower() == b".git", path in self._to_ignore
        if stat.S_ISDIR(found.st_mode):
            if is_git or is_ignored:  # Git keeps changing its own directory.
                self._close(path, 1 if is_git else found.st_mtime_ns)
                return False
            self.stamps[path] = found.st_mode
            return True
        if is_git or is_ignored:
            is_ignored = True
            self.ignored.add(path)
        if not is_ignored and found.st_size <= self._largest:
            self.size += found.st_size
            if (
                found.st_ctime_ns > self.began - _UNSURE_NANOSECONDS
                and found.st_mode & stat.S_IRUSR
            ):
                self.stamps[path] = UNSURE
                return False
        facts = (found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino)
        self.stamps[path] = hash((*facts, is_ignored, self._largest))
        return False
